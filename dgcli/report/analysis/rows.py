"""The rows of a report: the winning runs of one setup, and a label that says how it differs from its neighbours."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dgcli.core.files import digest_of
from dgcli.report.analysis.selection import Candidate, CellKey, Selection
from dgcli.report.load.entries import Entry, Setup
from dgcli.report.statistics import Cell, Replicate, mean_and_error, mean_if_complete, trial_means
from dgcli.report.values import canonical, format_settings, grouped, unique

_ScoresByTarget = dict[str, dict[Replicate, float]]


@dataclass(eq=False)
class Row:
    """The runs that share a setup, and their selected test scores."""

    setup: Setup
    entries: list[Entry]
    targets: tuple[str, ...]
    """The domains that a complete row has a cell for."""
    scores: _ScoresByTarget
    """In percent."""
    metric_name: str
    fewest_draws: int
    most_draws: int
    """With `fewest_draws`, the range of how many draws its cells chose from."""
    picks: dict[CellKey, Candidate] = field(default_factory=dict)
    differs: dict[str, Any] = field(default_factory=dict)
    """The values that set it apart from its neighbours, which its label shows."""
    parts: list["Row"] = field(default_factory=list)
    """A single-source matrix is a row too: these are its rows by source, and its own cells average over them."""
    name: str | None = None
    """The user's own label."""

    @cached_property
    def cells(self) -> dict[str, Cell]:
        return {target: mean_and_error(self.scores.get(target, {}).values()) for target in self.setup.data.columns}

    def cell(self, target: str) -> Cell:
        """Returns the cell of a target, which is empty if the row has no such target."""
        return self.cells.get(target, Cell(None))

    @property
    def metric_names(self) -> list[str]:
        """The columns of a WILDS row: its own metric, and the protocol's others."""
        return unique([self.metric_name, *self.setup.data.metrics])

    def metric(self, name: str) -> Cell:
        """Returns the cell of one metric of a WILDS row, which has a single target."""
        return mean_and_error(100 * pick.test[name] for pick in self.picks.values() if name in pick.test)

    @property
    def average(self) -> float | None:
        """The mean of its cells, if every target has one."""
        return mean_if_complete(self.cells[target].mean for target in self.targets)

    @property
    def average_cell(self) -> Cell:
        """The average, with the error of `by_trial` if every trial is complete."""
        trials = max(self.cells[target].n for target in self.targets)
        return Cell(self.average, self.by_trial.se if self.by_trial.n == trials else None)

    @property
    def worst(self) -> Cell:
        """The cell of the target with the lowest mean, if every target has one."""
        if self.average is None:
            return Cell(None)
        return min((self.cells[target] for target in self.targets), key=lambda cell: cell.mean or 0)

    @cached_property
    def by_trial(self) -> Cell:
        """The average with an error: over the targets within each complete trial, then over those trials."""
        return mean_and_error(trial_means(self.scores, self.targets).values())

    @property
    def means_by_source(self) -> list[list[float | None]]:
        """For a single-source matrix, the mean of each source and target."""
        return [[part.cell(target).mean for target in self.targets] for part in self.parts]

    @cached_property
    def tried_targets(self) -> set[str]:
        """The domains that any of its runs holds out, finished or not. Pair runs do not count."""
        entries = [entry for entry in self.entries if not entry.pair]
        return {target for entry in entries for target in entry.targets}

    @property
    def has_scores(self) -> bool:
        return any(self.scores.values())

    @property
    def scored_targets(self) -> tuple[str, ...]:
        return tuple(target for target in self.targets if self.scores[target])

    @property
    def is_balanced(self) -> bool:
        """Whether balanced accuracy selected all its runs, and is known for them."""
        picks = self.picks.values()
        return bool(picks) and all(pick.entry.is_balanced and "balanced_accuracy" in pick.test for pick in picks)

    def in_metric(self, name: str) -> "Row":
        """Returns the row with the same runs' scores in another metric, without the runs that lack it."""
        picks = {cell: pick for cell, pick in self.picks.items() if name in pick.test}
        scores: _ScoresByTarget = {target: {} for target in self.targets}
        for (target, replicate), pick in picks.items():
            scores[target][replicate] = 100 * pick.test[name]
        return replace(self, scores=scores, metric_name=name, picks=picks)

    def anchor(self, target: str) -> str:
        """Returns a name for one of its cells, by which a page links to that cell's runs."""
        return f"cell-{digest_of([repr(self.setup.key), target])[:12]}"

    @property
    def winners(self) -> list[Entry]:
        """The runs that its scores come from."""
        return unique(pick.entry for pick in self.picks.values())

    @property
    def warnings(self) -> list[str]:
        """The warnings of the runs that its scores come from."""
        winners = [entry for row in (self, *self.parts) for entry in row.winners]
        return unique(warning for entry in winners for warning in entry.warnings)

    @property
    def label(self) -> str:
        return label_of(self.setup, self.differs, self.name)

    @property
    def single_source(self) -> bool:
        return len(self.setup.sources) == 1


def make_row(entries: list[Entry], selection: Selection) -> Row:
    """Builds the row of runs that share a setup, from the outcome of selecting among them."""
    setup = entries[0].setup
    metric = setup.data.metrics[0]
    targets = tuple(name for name in setup.data.columns if name not in setup.sources)
    draws = [len(candidates) for candidates in selection.candidates.values()] or [0]
    row = Row(setup, entries, targets, {}, metric, min(draws), max(draws), picks=selection.picks())
    return row.in_metric(metric)


def single_source_matrices(rows: Iterable[Row]) -> list[Row]:
    """Joins the single-source rows that differ only in their source into one row each."""
    single_source = [row for row in rows if row.single_source]
    families = grouped(single_source, lambda row: row.setup.key._replace(sources=()))
    return [_make_matrix(parts) for parts in families]


def _make_matrix(parts: list[Row]) -> Row:
    domains = parts[0].setup.data.domains
    parts = sorted(parts, key=lambda part: domains.index(part.setup.sources[0]))
    scores: _ScoresByTarget = {}
    for target in domains:
        by_source = {part.setup.sources[0]: part.scores[target] for part in parts if target in part.targets}
        if by_source:
            scores[target] = trial_means(by_source, list(by_source))
    return Row(
        setup=replace(parts[0].setup, sources=tuple(part.setup.sources[0] for part in parts)),
        entries=[entry for part in parts for entry in part.entries],
        targets=tuple(scores),
        scores=scores,
        metric_name=parts[0].metric_name,
        fewest_draws=min(part.fewest_draws for part in parts),
        most_draws=max(part.most_draws for part in parts),
        differs={name: value for name, value in parts[0].differs.items() if name != "sources"},
        parts=parts,
    )


def label_of(setup: Setup, differs: dict[str, Any], name: str | None = None) -> str:
    """Returns a label such as `ERM` or `ARM (steps=100, transductive)`. A `name` replaces all but the caveats."""
    differs = {key: value for key, value in differs.items() if key == "backbone" or key not in setup.own_recipe}
    remarks = []
    if differs and not name:
        remarks.append(format_settings(differs))
    if setup.transductive:
        remarks.append("transductive")
    if setup.saw_target:
        remarks.append("saw the target")
    name = name or setup.method_label
    return f"{name} ({', '.join(remarks)})" if remarks else name


def label_rows(rows: Sequence[Row]) -> None:
    """Fills each row's `differs` with what tells it apart from the others."""
    for same_dataset in grouped(rows, lambda row: row.setup.data.name):
        # Presets have a column of their own, so only the rows of one preset need telling apart.
        for same_preset in grouped(same_dataset, lambda row: row.setup.preset):
            _label_settings(same_preset)
        _label_data(same_dataset)
    for row in rows:
        if row.setup.sources:
            row.differs["sources"] = "+".join(row.setup.sources)
    for same_method in grouped(rows, lambda row: row.setup.algorithm):
        _label_code(same_method)


def _label_settings(rows: Sequence[Row]) -> None:
    """Labels a row with what its flags changed, and with any setting in which it departs from the plainest rows."""
    complexity = {row: (len(row.setup.overrides), row.setup.algorithm != "erm") for row in rows}
    lowest = min(complexity.values())
    settings = {row: row.setup.training | row.setup.overrides for row in rows}
    for name in sorted({name for values in settings.values() for name in values}):
        values = {row: canonical(settings[row].get(name)) for row in rows}
        not_overridden = [row for row in rows if name not in row.setup.overrides]
        if len(set(values.values())) == 1 and len(not_overridden) in (0, len(rows)):
            continue  # all rows agree, and for the same reason
        plainest = [row for row in not_overridden if complexity[row] == lowest] or not_overridden
        usual_values = {values[row] for row in plainest}
        for row in rows:
            is_usual = name not in row.setup.overrides and usual_values == {values[row]}
            if name in settings[row] and not is_usual:
                row.differs[name] = settings[row][name]


def _label_data(rows: Sequence[Row]) -> None:
    """Labels each row with its copy of the dataset, if there are several."""
    copies = {row.setup.data for row in rows}
    if len(copies) == 1:
        return
    variants = [copy.variant for copy in copies]
    for row in rows:
        data = row.setup.data
        if data.variant and variants.count(data.variant) == 1:
            row.differs["data"] = data.variant
        else:
            row.differs["data"] = data.fingerprint[:8] or "imported"


def _label_code(rows: Sequence[Row]) -> None:
    """Labels the rows of an edited method with digests of its code, if there are several versions."""
    if len({canonical(row.setup.code) for row in rows}) == 1:
        return
    for row in rows:
        if row.setup.code:
            row.differs["code"] = "+".join(digest[:8] for _, digest in sorted(row.setup.code.items()))
