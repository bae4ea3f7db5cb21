"""A table's row: the winning runs of one setup, and a label that says how it differs from its neighbours."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dgcli.report.analysis.selection import Candidate, Selected
from dgcli.report.load.entries import Entry, Setup, canonical, grouped
from dgcli.report.statistics import Cell, Replicate, cell_of, mean_if_whole, trial_means

ByTarget = dict[str, dict[Replicate, float]]


@dataclass(eq=False)
class Row:
    setup: Setup
    entries: list[Entry]
    targets: tuple[str, ...]
    """The domains that a whole row has a cell for."""
    scores: ByTarget
    """The official metric, in percent."""
    draws: tuple[int, int]
    """The fewest and the most draws that one of its cells chose from."""
    picks: dict[tuple[str, Replicate], Candidate] = field(default_factory=dict)
    differs: dict[str, Any] = field(default_factory=dict)
    parts: list["Row"] = field(default_factory=list)
    """A single-source matrix is a row too: these are its rows by source, and its own cells average over them."""

    @cached_property
    def cells(self) -> dict[str, Cell]:
        return {target: cell_of(self.scores.get(target, {}).values()) for target in self.setup.data.columns}

    def cell(self, target: str) -> Cell:
        return self.cells.get(target, Cell(None))

    @property
    def average(self) -> float | None:
        return mean_if_whole(self.cells[target].mean for target in self.targets)

    @cached_property
    def by_trial(self) -> Cell:
        """The average with an error: over the targets within each whole trial, then over those trials."""
        return cell_of(trial_means(self.scores, self.targets).values())

    def metric(self, name: str) -> Cell:
        """One of the figures of a WILDS row, which has a single target."""
        return cell_of(100 * pick.test[name] for pick in self.picks.values() if name in pick.test)

    @property
    def label(self) -> str:
        return label_of(self.setup, self.differs)

    @property
    def warnings(self) -> list[str]:
        """Those of the runs that its figures come from."""
        picks = (pick for row in (self, *self.parts) for pick in row.picks.values())
        return list(dict.fromkeys(warning for pick in picks for warning in pick.entry.warnings))

    @property
    def single_source(self) -> bool:
        return len(self.setup.sources) == 1


def make_row(entries: list[Entry], selected: Selected) -> Row:
    setup, picks = entries[0].setup, selected.picks()
    targets = tuple(name for name in setup.data.columns if name not in setup.sources)
    scores: ByTarget = {target: {} for target in targets}
    for (target, replicate), pick in picks.items():
        scores[target][replicate] = 100 * pick.test[setup.data.metrics[0]]
    draws = [len(candidates) for candidates in selected.candidates.values()] or [0]
    return Row(setup, entries, targets, scores, (min(draws), max(draws)), picks)


def matrices_of(rows: Iterable[Row]) -> list[Row]:
    families = grouped((row for row in rows if row.single_source), lambda row: row.setup.key[:-1])
    return [_matrix(parts) for parts in families]


def _matrix(parts: list[Row]) -> Row:
    domains = parts[0].setup.data.domains
    parts = sorted(parts, key=lambda part: domains.index(part.setup.sources[0]))
    scores: ByTarget = {}
    for target in domains:
        if by_source := {part.setup.sources[0]: part.scores[target] for part in parts if target in part.targets}:
            scores[target] = trial_means(by_source, list(by_source))
    return Row(
        replace(parts[0].setup, sources=tuple(part.setup.sources[0] for part in parts)),
        [entry for part in parts for entry in part.entries],
        tuple(scores),
        scores,
        (min(part.draws[0] for part in parts), max(part.draws[1] for part in parts)),
        differs={name: value for name, value in parts[0].differs.items() if name != "sources"},
        parts=parts,
    )


def shown(value: Any) -> str:
    return value if isinstance(value, str) else canonical(value)


def assignments(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in values.items())


def label_of(setup: Setup, differs: dict[str, Any]) -> str:
    remarks = [assignments(differs), "transductive" if setup.transductive else ""]
    return f"{setup.method_label} ({', '.join(filter(None, remarks))})" if any(remarks) else setup.method_label


def label_rows(rows: Sequence[Row]) -> None:
    """Presets have a column of their own, so only the rows of one preset need telling apart."""
    for same_name in grouped(rows, lambda row: row.setup.data.name):
        copies = {row.setup.data for row in same_name}
        for group in grouped(same_name, lambda row: row.setup.preset):
            _label_settings(group)
        for row in same_name:
            data = row.setup.data
            if len(copies) > 1:
                told_by_variant = data.variant and sum(copy.variant == data.variant for copy in copies) == 1
                row.differs["data"] = data.variant if told_by_variant else data.fingerprint[:8] or "imported"
            if row.setup.sources:
                row.differs["sources"] = "+".join(row.setup.sources)
    for same_method in grouped(rows, lambda row: row.setup.algorithm):
        if len({canonical(row.setup.code) for row in same_method}) > 1:
            for row in (row for row in same_method if row.setup.code):
                row.differs["code"] = "+".join(digest[:8] for _, digest in sorted(row.setup.code.items()))


def _label_settings(rows: Sequence[Row]) -> None:
    """A row shows what its flags changed, and any setting in which it departs from the plainest rows."""
    plainness = {row: (len(row.setup.overrides), row.setup.algorithm != "erm") for row in rows}
    least = min(plainness.values())
    described = {row: row.setup.training | row.setup.overrides for row in rows}
    for name in sorted({name for values in described.values() for name in values}):
        states = {row: (name in row.setup.overrides, canonical(described[row].get(name))) for row in rows}
        if len(set(states.values())) == 1:
            continue
        usual = {states[row] for row in rows if plainness[row] == least and name not in row.setup.overrides}
        usual = usual or {state for state in states.values() if not state[0]}
        for row in rows:
            if name in described[row] and usual != {states[row]}:
                row.differs[name] = described[row][name]
