"""`build_report`: everything that a report says, before it takes any format."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.paths import StrPath, as_paths, runs_dir
from dgcli.report.analysis.baselines import Comparison, against, against_erm
from dgcli.report.analysis.comparisons import Grid, Summary, grids_of, summarise
from dgcli.report.analysis.explanations import Explained, explanations_of
from dgcli.report.analysis.problems import KINDS, problems_of
from dgcli.report.analysis.published import Published, published_for
from dgcli.report.analysis.rows import Row, label_rows, make_row, matrices_of
from dgcli.report.analysis.selection import by_row, rule_named, select
from dgcli.report.load.entries import Entry, Problem
from dgcli.report.load.reading import Found, read_folders


@dataclass
class Report:
    folders: list[Path]
    selection: str
    entries: list[Entry]
    rows: list[Row]
    matrices: list[Row]
    versus_erm: Comparison
    versus: Comparison
    """Against the chosen baseline, which is ERM by default."""
    published: dict[Row, list[Published]]
    summary: list[Summary]
    grids: list[Grid]
    explanations: list[Explained]
    problems: list[Problem]

    @property
    def runs(self) -> list[Entry]:
        """One entry for each run. The SWAD code base gives a second, for the average."""
        return [entry for entry in self.entries if entry.run or not entry.averaged]

    @property
    def untargeted(self) -> list[Entry]:
        """Models trained on every domain, which have no test score."""
        return [entry for entry in self.entries if not entry.targets and entry.status == "done"]


def build_report(
    folders: StrPath | Iterable[StrPath] = (), selection: str = "training-domain", baseline: str | None = None
) -> Report:
    """Select among the runs under `folders`, by default the runs folder, and work out every table.

    Rows are tested against `baseline`, a method's name or a row's label. By default it is ERM.
    """
    rule = rule_named(selection)
    paths = as_paths(folders) or [runs_dir()]
    found = read_folders(paths, rule)
    if not found.entries:
        raise _nothing_to_report(paths, found)
    rows, problems = _rows(found.entries, rule)
    matrices = matrices_of(rows)
    erm = against_erm(rows, matrices)
    versus = erm if baseline is None else against(baseline, rows, matrices)
    published = {row: published_for(row, rule) for row in (*rows, *matrices)}
    explanations = explanations_of(rows, problems)
    problems += problems_of(found, rows)
    problems.sort(key=lambda problem: KINDS.index(problem.kind))
    summary, grids = summarise(rows, erm.baselines), list(grids_of(rows))
    return Report(
        paths, rule, found.entries, rows, matrices, erm, versus, published, summary, grids, explanations, problems
    )


def _rows(entries: list[Entry], rule: str) -> tuple[list[Row], list[Problem]]:
    rows, problems = [], []
    for group in by_row(entries):
        selected = select(group, rule)
        problems += selected.problems
        if not all(entry.pair for entry in group):
            rows.append(make_row(group, selected))
    label_rows(rows)
    return sorted(rows, key=_place), problems


def _place(row: Row) -> tuple:
    setup = row.setup
    return setup.data.name, setup.preset, setup.algorithm != "erm", setup.algorithm, row.label


def _nothing_to_report(paths: list[Path], found: Found) -> UserError:
    where = ", ".join(map(str, paths))
    if found.problems:
        first = found.problems[0]
        return UserError(
            f"No run under {where} can be read ({len(found.problems)} tried). {first.run}: {first.message}"
        )
    return UserError(f"There are no runs under {where}. Run `dgcli train` or `dgcli sweep`, or name another folder.")
