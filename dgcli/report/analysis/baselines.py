"""Choosing the row that each row is compared with, and testing the differences."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from dgcli.algorithms.hparams import Common, fields_of
from dgcli.core.errors import UserError
from dgcli.core.names import choose, find
from dgcli.models.backbone_names import backbone_parts
from dgcli.report.analysis.rows import Row
from dgcli.report.statistics import Difference, holm, paired_difference
from dgcli.report.values import grouped, unique

_FindBaseline = Callable[[Row, Sequence[Row]], Row | None]
"""Chooses a row's baseline among its peers."""


class Comparison(NamedTuple):
    """The rows and single-source matrices of a report against one baseline. Rows that have none are left out."""

    name: str
    baselines: dict[Row, Row]
    differences: dict[Row, Difference]


def compare(
    name: str | None, rows: Sequence[Row], matrices: Sequence[Row], *, shown: Collection[Row], required: bool = True
) -> Comparison:
    """Tests each of the `shown` rows and matrices against its baseline, which need not be shown.

    Args:
        name: A method, whose rows each serve those that were trained alike, or the label of one row. None is ERM.
        required: Whether a name that no row has is an error.
    """
    name, find_baseline = _baseline_named(name, [row for row in (*rows, *matrices) if row.has_scores], required)
    baselines = {}
    for peers in (rows, matrices):
        for row in peers:
            baseline = find_baseline(row, peers) if row in shown else None
            if baseline is not None and baseline is not row:
                baselines[row] = baseline
    # The lines of one dataset's table are one family of tests. The parts of its matrices, in JSON, are another.
    differences: dict[Row, Difference] = {}
    for family in grouped(baselines, lambda row: (row.setup.data.name, row.single_source and not row.parts)):
        tests = [paired_difference(row.scores, baselines[row].scores) for row in family]
        differences.update(zip(family, holm(tests), strict=True))
    return Comparison(name, baselines, differences)


def _baseline_named(name: str | None, scored: list[Row], required: bool) -> tuple[str, _FindBaseline]:
    method_labels = {row.setup.algorithm: row.setup.method_label for row in scored}
    method = find(name or "", method_labels)
    if name is None or method == "erm":
        return "ERM", baseline_for
    if method is not None:
        return method_labels[method], partial(_plainest_row_of, method)
    labels = unique([*method_labels, *(row.label for row in scored if not find(row.label, method_labels))])
    label = choose(name, labels, "--baseline") if required else find(name, labels) or name
    return label, partial(_row_with_label, label)


def baseline_for(row: Row, rows: Sequence[Row], algorithm: str = "erm") -> Row | None:
    """Returns the row of `algorithm` that was trained like `row`, apart from hyper-parameters that only `row` has."""
    ours = row.setup
    if ours.algorithm == algorithm:
        return None
    for other in _rows_of_same_task(row, rows):
        theirs = other.setup
        if theirs.algorithm != algorithm:
            continue
        their_names = other.entries[0].hparams.keys() | theirs.training.keys() | theirs.overrides.keys()
        same_code = theirs.code.items() <= ours.code.items()
        if same_code and ours.is_trained_like(theirs) and _same_overrides(row, other, their_names):
            return other
    return None


def _same_overrides(row: Row, other: Row, names: Collection[str]) -> bool:
    """Returns whether two rows agree on each of these names that either overrides. It may be the other's default."""

    def has(row: Row, name: str, value: Any) -> bool:
        if name in row.setup.overrides:
            return row.setup.overrides[name] == value
        if name in row.setup.set_by_method and name in row.setup.settings:
            return row.setup.settings[name] == value
        return all(entry.hparams.get(name) == value for entry in row.entries)

    stated = row.setup.overrides | other.setup.overrides
    return all(has(row, name, value) and has(other, name, value) for name, value in stated.items() if name in names)


def _rows_of_same_task(row: Row, rows: Sequence[Row]) -> list[Row]:
    """Returns the rows with scores that have the same data and sources as `row`."""
    task = (row.setup.data, row.setup.sources)
    return [other for other in rows if (other.setup.data, other.setup.sources) == task and other.has_scores]


def _row_with_label(label: str, row: Row, rows: Sequence[Row]) -> Row | None:
    """Returns the row with this label. If several presets have one, it is that of the preset of `row`."""
    matches = [other for other in _rows_of_same_task(row, rows) if other.label == label]
    if len(matches) > 1:
        matches = [other for other in matches if other.setup.preset == row.setup.preset]
    return matches[0] if matches else None


def _plainest_row_of(method: str, row: Row, rows: Sequence[Row]) -> Row | None:
    """Returns, of the rows of `method` that were trained like `row`, the one with the fewest overrides and edits."""
    peers = _rows_of_same_task(row, rows)
    common_hparams = set(fields_of(Common))
    for peer in peers:
        if peer.setup.algorithm == "erm":  # a fork of DomainBed may give every method more than dgcli does
            common_hparams.update(peer.entries[0].hparams)
    of_method = [peer for peer in peers if peer.setup.algorithm == method]
    alike = [peer for peer in of_method if peer.setup.is_trained_like(row.setup)]
    alike = [peer for peer in alike if _local_weights(peer) == _local_weights(row)]
    alike = [peer for peer in alike if _same_overrides(row, peer, common_hparams)]
    if not alike:
        return None
    changes = {peer: len(peer.setup.overrides) + len(peer.setup.code) for peer in alike}
    plainest = [peer for peer in alike if changes[peer] == min(changes.values())]
    if len(plainest) > 1:
        labels = ", ".join(repr(peer.label) for peer in plainest)
        raise UserError(f"--baseline {method} could mean several rows. Give one of their labels: {labels}.")
    return plainest[0]


def _local_weights(row: Row) -> list[str]:
    """Returns the digests of those parts of a row's backbone that are files."""
    parts = backbone_parts(str(row.setup.settings.get("backbone", "")))
    return [row.setup.code[part] for part in parts if part in row.setup.code]


def difference_map(matrix: Row, baseline: Row) -> list[list[float | None]]:
    """Returns one single-source matrix minus another, by source and target, paired by trial."""
    lines = []
    for ours, theirs in zip(matrix.parts, baseline.parts, strict=True):
        columns = [{target: ours.scores.get(target, {})} for target in matrix.targets]
        lines.append([paired_difference(column, theirs.scores).mean for column in columns])
    return lines
