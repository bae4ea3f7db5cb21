"""Which row each row is compared with, and the tests of those differences."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dgcli.algorithms.hparams import Common, fields_of
from dgcli.core.errors import UserError
from dgcli.core.names import choose, find
from dgcli.models.backbone_names import backbone_parts
from dgcli.report.analysis.rows import Row
from dgcli.report.load.entries import grouped
from dgcli.report.statistics import Difference, holm, paired_difference


class Comparison(NamedTuple):
    """The rows and single-source matrices of a report against one baseline."""

    name: str
    baselines: dict[Row, Row]
    differences: dict[Row, Difference]


def against_erm(rows: Sequence[Row], matrices: Sequence[Row]) -> Comparison:
    pairs = {row: erm for peers in (rows, matrices) for row in peers if (erm := baseline_for(row, peers))}
    return _tested("ERM", pairs)


def against(name: str, rows: Sequence[Row], matrices: Sequence[Row]) -> Comparison:
    """`name` is a method, whose rows serve those that were trained alike, or the label of one row."""
    scored = [row for row in (*rows, *matrices) if any(row.scores.values())]
    methods = {row.setup.algorithm: row.setup.method_label for row in scored}
    if (method := find(name, methods)) is None:
        labels = [row.label for row in scored if not find(row.label, methods)]
        label = choose(name, dict.fromkeys([*methods, *labels]), "--baseline")
        found = {row: _labelled(label, row, peers) for peers in (rows, matrices) for row in peers}
    elif method == "erm":
        return against_erm(rows, matrices)
    else:
        label = methods[method]
        found = {row: _plainest(method, row, peers) for peers in (rows, matrices) for row in peers}
    return _tested(label, {row: other for row, other in found.items() if other and other is not row})


def baseline_for(row: Row, rows: Sequence[Row], algorithm: str = "erm") -> Row | None:
    """The row of `algorithm` that was trained like `row`, but for the hyper-parameters that only `row` has."""
    ours = row.setup
    if ours.algorithm == algorithm:
        return None
    for other in _same_task(row, rows):
        theirs = other.setup
        if theirs.algorithm != algorithm or theirs.preset != ours.preset:
            continue
        known = other.entries[0].hparams.keys() | theirs.training.keys() | theirs.overrides.keys()
        overrides = {name: value for name, value in ours.overrides.items() if name in known}
        same_code = theirs.code.items() <= ours.code.items()
        if same_code and ours.training == theirs.training and overrides == theirs.overrides:
            return other
    return None


def _same_task(row: Row, rows: Sequence[Row]) -> list[Row]:
    task = row.setup.data, row.setup.sources
    return [other for other in rows if (other.setup.data, other.setup.sources) == task and any(other.scores.values())]


def _labelled(label: str, row: Row, rows: Sequence[Row]) -> Row | None:
    found = [other for other in _same_task(row, rows) if other.label == label]
    return next((other for other in found if len(found) == 1 or other.setup.preset == row.setup.preset), None)


def _plainest(method: str, row: Row, rows: Sequence[Row]) -> Row | None:
    """Of the rows of `method` that were trained like `row`, the one that its ablations and edits depart from."""
    peers = _same_task(row, rows)
    # A fork of DomainBed may give every method more hyper-parameters than dgcli does.
    common = set(fields_of(Common)).union(*(one.entries[0].hparams for one in peers if one.setup.algorithm == "erm"))
    ours = _training(row, common)
    alike = [other for other in peers if other.setup.algorithm == method and _training(other, common) == ours]
    departures = {other: len(other.setup.overrides) + len(other.setup.code) for other in alike}
    plainest = [other for other in alike if departures[other] == min(departures.values())]
    if len(plainest) > 1:
        labels = ", ".join(repr(other.label) for other in plainest)
        raise UserError(f"--baseline {method} could mean several rows. Give one of their labels: {labels}.")
    return plainest[0] if plainest else None


def _training(row: Row, common: set[str]) -> tuple[Any, ...]:
    """What a row shares with the other methods that were trained like it."""
    setup = row.setup
    overrides = {name: value for name, value in setup.overrides.items() if name in common}
    local_weights = [setup.code.get(part) for part in backbone_parts(str(setup.settings.get("backbone", "")))]
    return setup.preset, setup.training, overrides, local_weights


def _tested(name: str, baselines: Mapping[Row, Row]) -> Comparison:
    """The lines of one dataset's table are one family of tests. The parts of its matrices, in JSON, are another."""
    differences: dict[Row, Difference] = {}
    for family in grouped(baselines, lambda row: (row.setup.data.name, row.single_source and not row.parts)):
        tests = [paired_difference(row.scores, baselines[row].scores) for row in family]
        differences.update(zip(family, holm(tests), strict=True))
    return Comparison(name, dict(baselines), differences)
