"""Building a `Report`: everything that a report says, before it takes any format."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.names import as_names, choose
from dgcli.core.paths import StrPath, as_paths, runs_dir
from dgcli.report.analysis.answers import Answer, find_answers
from dgcli.report.analysis.baselines import Comparison, compare
from dgcli.report.analysis.chosen_rows import choose_rows
from dgcli.report.analysis.explanations import ExplanationScores, explanation_scores
from dgcli.report.analysis.grids import Grid, find_grids
from dgcli.report.analysis.problems import PROBLEM_KINDS, find_problems
from dgcli.report.analysis.published import Published, published_for
from dgcli.report.analysis.rows import Row, label_rows, make_row, single_source_matrices
from dgcli.report.analysis.selection import group_into_rows, rule_named, select
from dgcli.report.analysis.summary import Summary, summarise
from dgcli.report.load.entries import METRICS, Entry, Problem
from dgcli.report.load.reading import FoundRuns, read_folders
from dgcli.report.values import grouped


@dataclass
class Report:
    """The results of the runs under some folders, by one selection rule. `render_report` formats it."""

    folders: list[Path]
    selection: str
    metric: str | None
    """The one that the user asked for. By default, each dataset has its official one."""
    answers: list[Answer]
    entries: list[Entry]
    rows: list[Row]
    matrices: list[Row]
    """The single-source rows, joined over their sources."""
    versus_erm: Comparison
    versus: Comparison
    """Against the chosen baseline, which is ERM by default."""
    published: dict[Row, list[Published]]
    summary: list[Summary]
    grids: list[Grid]
    explanations: list[ExplanationScores]
    problems: list[Problem]

    @property
    def runs(self) -> list[Entry]:
        """One entry for each run. `entries` has a second for the averaged weights of the SWAD code base."""
        return [entry for entry in self.entries if entry.run or not entry.averaged]

    @property
    def untargeted(self) -> list[Entry]:
        """The finished runs that trained on every domain, and so have no test score."""
        return [entry for entry in self.entries if not entry.targets and entry.status == "done"]

    @property
    def rows_by_dataset(self) -> dict[str, list[Row]]:
        return {rows[0].setup.data.name: rows for rows in grouped(self.rows, lambda row: row.setup.data.name)}


def build_report(
    folders: StrPath | Iterable[StrPath] = (),
    selection: str = "training-domain",
    baseline: str | None = None,
    *,
    metric: str | None = None,
    rows: str | Iterable[str] = (),
) -> Report:
    """Selects among the runs under `folders`, and works out every table.

    Args:
        folders: Folders of dgcli's or DomainBed's runs. By default, the runs folder.
        selection: `training-domain`, `leave-one-out` or `oracle`.
        baseline: The method's name or row's label that rows are tested against. By default, ERM.
        metric: `accuracy`, `balanced-accuracy`, `macro-f1` or `auroc`. It does not change which runs are selected.
        rows: The labels or methods to show, in order. `LABEL=NAME` renames a row.

    Raises:
        UserError: If no run can be read, or the rule, baseline, metric or a row is unknown.
    """
    rule = rule_named(selection)
    if metric is not None:
        metric = choose(metric, [name.replace("_", "-") for name in METRICS], "--metric").replace("-", "_")
    paths = as_paths(folders) or [runs_dir()]
    found = read_folders(paths, rule)
    if not found.entries:
        raise UserError(_why_empty(paths, found))
    all_rows, problems = _build_rows(found.entries, rule)
    problems += find_problems(found, all_rows)
    if metric:
        all_rows = _in_metric(all_rows, metric, problems)
    names = choose_rows(all_rows, as_names(rows)) if rows else dict.fromkeys(all_rows)
    for row, name in names.items():
        row.name = name
    shown = list(names)
    all_matrices = single_source_matrices(all_rows)
    matrices = [matrix for matrix in all_matrices if any(part in names for part in matrix.parts)]
    compared = {*shown, *matrices}
    versus_erm = compare(None, all_rows, all_matrices, shown=compared)
    published = {row: published_for(row, rule) for row in (*shown, *matrices)}
    explanations = explanation_scores(shown, published, problems)
    return Report(
        folders=paths,
        selection=rule,
        metric=metric,
        answers=find_answers(shown, all_rows, baseline, as_selected=metric is None),
        entries=found.entries,
        rows=shown,
        matrices=matrices,
        versus_erm=versus_erm,
        versus=versus_erm if baseline is None else compare(baseline, all_rows, all_matrices, shown=compared),
        published=published,
        summary=summarise(shown, versus_erm.baselines),
        grids=list(find_grids(shown)),
        explanations=explanations,
        problems=sorted(problems, key=lambda problem: PROBLEM_KINDS.index(problem.kind)),
    )


def _in_metric(rows: list[Row], metric: str, problems: list[Problem]) -> list[Row]:
    """Returns the rows in that metric, and adds a problem for each selected run that lacks it."""
    cause = "It needs two classes, both in the target, and a run of dgcli 0.3 or later."
    if metric != "auroc":
        cause = "Only dgcli's own runs record it, under the training-domain rule."
    for row in rows:
        lacking = [pick.entry for pick in row.picks.values() if metric not in pick.test]
        problems += [Problem("unrecorded", str(entry.path), f"It has no {metric}. {cause}") for entry in lacking]
    converted = [row.in_metric(metric) for row in rows]
    if not any(row.has_scores for row in converted):
        raise UserError(f"No finished run has a {metric} on a target. {cause} Choose another --metric.")
    return converted


def _build_rows(entries: list[Entry], rule: str) -> tuple[list[Row], list[Problem]]:
    rows = []
    problems = []
    for group in group_into_rows(entries):
        selection = select(group, rule)
        problems += selection.problems
        if not all(entry.pair for entry in group):
            rows.append(make_row(group, selection))
    label_rows(rows)
    return sorted(rows, key=_sort_key), problems


def _sort_key(row: Row) -> tuple:
    """Orders rows by dataset, preset and method, with ERM first."""
    setup = row.setup
    return setup.data.name, setup.preset, setup.algorithm != "erm", setup.algorithm, row.label


def _why_empty(paths: list[Path], found: FoundRuns) -> str:
    where = ", ".join(map(str, paths))
    if found.problems:
        first = found.problems[0]
        return f"No run under {where} can be read ({len(found.problems)} tried). {first.run}: {first.message}"
    return f"There are no runs under {where}. Run `dgcli train` or `dgcli sweep`, or name another folder."
