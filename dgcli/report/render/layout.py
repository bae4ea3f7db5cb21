"""A report as a sequence of sheets, in the order that people read them."""

from collections.abc import Iterator, Sequence

from dgcli.core.messages import counted
from dgcli.report.analysis.explanations import Explained
from dgcli.report.analysis.published import Published
from dgcli.report.analysis.rows import Row, assignments
from dgcli.report.analysis.selection import RULES
from dgcli.report.analysis.tables import Report
from dgcli.report.load.entries import grouped
from dgcli.report.render.accuracy_sheets import (
    accuracy_sheet,
    grid_sheet,
    matrix_sheets,
    metrics_sheet,
    titled,
    versus_sheets,
)
from dgcli.report.render.sheet import EMPTY, METRICS, Sheet, figure, marked, warning_notes, with_counts, with_error
from dgcli.report.statistics import Cell

_SHOWN_SCORES = ("BLEU-4", "METEOR", "CIDEr-D", "ROUGE-L")


def sheets_of(report: Report, *, winners: bool = True, problems: int | None = None) -> list[Sheet]:
    """`winners` adds each cell's settings and command; `problems` caps how many runs of each kind are named."""
    sheets = list(_summary(report))
    for rows in grouped(report.rows, lambda row: row.setup.data.name):
        for sheet in _dataset(report, rows, winners):
            sheet.dataset = rows[0].setup.data.name
            sheets.append(sheet)
    return [*sheets, *_untargeted(report), *_problems(report, problems)]


def headline(report: Report) -> str:
    done = [entry for entry in report.runs if entry.status == "done"]
    where = ", ".join(map(str, report.folders))
    text = f"{counted(len(done), 'finished run')} under {where}, selected by {RULES[report.selection]}."
    if pairs := sum(entry.pair for entry in done):
        text += f" Pair runs, which serve only the leave-one-out rule: {pairs:,}."
    return text


def _dataset(report: Report, rows: list[Row], winners: bool) -> Iterator[Sheet]:
    data = rows[0].setup.data
    usual = [row for row in rows if not row.single_source]
    matrices = [matrix for matrix in report.matrices if matrix.setup.data.name == data.name]
    for same in grouped(usual, lambda row: row.setup.data.by_metric):
        yield (metrics_sheet if same[0].setup.data.by_metric else accuracy_sheet)(report, same)
    yield from (grid_sheet(report, grid) for grid in report.grids if grid.rows[0].setup.data.name == data.name)
    if len(pooled := [matrix for matrix in matrices if len(matrix.parts) == len(data.domains)]) > 1:
        yield accuracy_sheet(report, pooled, "accuracy by target, averaged over single sources, %")
    for matrix in matrices:
        yield from matrix_sheets(report, matrix)
    yield from versus_sheets(report, [*usual, *matrices])
    yield from _explanations(report, [one for one in report.explanations if one.row.setup.data.name == data.name])
    yield from _published(report, [*rows, *pooled])
    if winners and any(row.picks for row in rows):
        yield _winners(report, rows)


def _summary(report: Report) -> Iterator[Sheet]:
    datasets = list(report.summary[0].cells) if report.summary else []
    if len(datasets) < 2:
        return
    lines = []
    for one in report.summary:
        cells, n = with_counts(list(one.cells.values()))
        score = EMPTY if one.score is None else f"{one.score:+d}" if one.score else "0"
        lines.append(
            [marked(one.label, one.warnings), one.preset, *cells, figure(one.average), n, str(one.top5), score]
        )
    notes = [
        f"Averaged over all targets within each trial; selected by {RULES[report.selection]}.",
        "Top5 counts the datasets where a method is among the five best of its preset. Score adds 1 for each dataset "
        "where its error bar lies above ERM's, and takes 1 for each where it lies below.",
        *warning_notes((one.label, one.warnings) for one in report.summary),
    ]
    header = ["Algorithm", "Preset", *datasets, "Average", "n", "Top5", "Score"]
    yield Sheet("summary", "Accuracy by dataset, %", header, lines, notes)


class _Reasons:
    """Numbers each reason once, because most rows of a table share theirs."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def verdict(self, reasons: Sequence[str]) -> str:
        numbers = sorted(self._numbers.setdefault(reason, len(self._numbers) + 1) for reason in reasons)
        return f"no ({', '.join(map(str, numbers))})" if numbers else "yes"

    def notes(self) -> list[str]:
        listed = "; ".join(f"({number}) {reason}" for reason, number in self._numbers.items())
        return [f"Not comparable: {listed}."] if listed else []


def _published(report: Report, rows: Sequence[Row]) -> Iterator[Sheet]:
    pairs = [(row, report.published[row][0]) for row in rows if report.published[row]]
    if not pairs:
        return
    data = pairs[0][0].setup.data
    by_metric = data.by_metric
    columns = (
        data.metrics if by_metric else [name for name in data.domains if any(row.cell(name).n for row, _ in pairs)]
    )
    reasons, lines = _Reasons(), []
    for row, paper in pairs:
        ours = [with_error(row.metric(name) if by_metric else row.cell(name)) for name in columns]
        theirs = [with_error(paper.cells.get(name, Cell(None))) for name in columns]
        if not by_metric:
            ours.append(figure(row.average))
            theirs.append(figure(paper.average.mean))
        label = f"{row.label}, single-source" if row.parts else row.label
        lines.append([label, f"ours, {row.setup.preset}", *ours, ""])
        lines.append(["", paper.source, *theirs, reasons.verdict(paper.reasons)])
    names = [METRICS[name] for name in columns] if by_metric else [*columns, "Average"]
    notes = reasons.notes() + ["Published WILDS errors are standard deviations; ours are standard errors."] * by_metric
    if any(paper.table == "S1" for _, paper in pairs):
        notes.append("Table S1's VREx has no line here: with one source its penalty is zero, so it is ERM.")
    header = ["Algorithm", "From", *names, "Comparable"]
    yield Sheet("published", titled(report, rows[0], "beside the published figures, %"), header, lines, notes)


def explanation_paper(report: Report, one: Explained) -> Published | None:
    paper = next((paper for paper in report.published[one.row][:1] if paper.explanation), None)
    if paper is None:
        return None
    reasons = list(paper.reasons)
    if one.limit or one.runs < len(one.row.picks):
        reasons.append("not every test image of every winning run was explained")
    if not one.greedy:
        reasons.append("the published sentences are the generator's, decoded greedily")
    return paper._replace(reasons=reasons)


def _explanations(report: Report, explained: list[Explained]) -> Iterator[Sheet]:
    if not explained:
        return
    reasons, lines = _Reasons(), []
    for one in explained:
        targets = "all" if set(one.targets) == set(one.row.targets) else ", ".join(one.targets)
        scope = f"{targets} ({one.limit:,} images)" if one.limit else targets
        shares = [figure(None if share is None else 100 * share) for share in one.shares.values()]
        lines.append([one.label, one.row.setup.preset, scope, *_scores(one.scores), *shares[:2], str(one.runs)])
        checks = {
            "class baseline": one.class_baseline,
            "swapped": one.swapped,
            "most frequent caption": one.constant_baseline,
        }
        lines += [[f"  {name}", "", "", *_scores(scores), EMPTY, EMPTY, ""] for name, scores in checks.items()]
        lines.append(["  reference captions", "", "", *_scores({}), EMPTY, shares[2], ""])
        if paper := explanation_paper(report, one):
            source = f"  GVRT paper, Table 4; comparable: {reasons.verdict(paper.reasons)}"
            lines.append([source, "", "", *_scores(paper.explanation or {}), EMPTY, EMPTY, ""])
    notes = ["Distinct: share of different sentences. Class: accuracy from the sentence alone. Means over n runs."]
    notes.append(
        "Class baseline: one caption for each predicted class. Swapped: another image's sentence in that class."
    )
    if any(one.swapped["CIDEr-D"] is None for one in explained):
        notes.append("Where those two are missing, run `dgcli explain` again.")
    if any(one.scores["METEOR"] is None for one in explained):
        notes.append("METEOR needs Java when `dgcli explain` runs.")
    if report.selection != "training-domain":
        notes.append("A run explains with the model that training-domain validation kept.")
    header = ["Sentences", "Preset", "Targets", *_SHOWN_SCORES, "Distinct", "Class", "n"]
    title = titled(report, explained[0].row, "explanation scores")
    yield Sheet("explanations", title, header, lines, notes + reasons.notes(), labels=3)


def _scores(scores: dict) -> list[str]:
    return [figure(scores.get(name)) for name in _SHOWN_SCORES]


def _winners(report: Report, rows: Sequence[Row]) -> Sheet:
    lines = []
    for row in rows:
        for (target, (trial, _)), pick in row.picks.items():
            entry, test = pick.entry, 100 * pick.test[row.setup.data.metrics[0]]
            figures = [str(trial), str(entry.draw), EMPTY if pick.step is None else str(pick.step)]
            hparams = {name: float(f"{v:.3g}") if isinstance(v, float) else v for name, v in entry.hparams.items()}
            how = f"{entry.path}: {assignments(hparams)}; {entry.command}"
            lines.append([row.label, row.setup.preset, target, *figures, figure(100 * pick.score), figure(test), how])
    header = ["Algorithm", "Preset", "Target", "Trial", "Draw", "Step", "Selected on", "Test", "Run, settings; command"]
    return Sheet("winners", titled(report, rows[0], "the winning runs"), header, lines, labels=3, prose=True)


def _untargeted(report: Report) -> Iterator[Sheet]:
    lines = [
        [one.setup.data.name, one.setup.method_label, one.setup.preset, figure(100 * one.validation), str(one.path)]
        for one in report.untargeted
    ]
    if lines:
        header = ["Dataset", "Algorithm", "Preset", "Validation", "Run"]
        notes = warning_notes((str(one.path), one.warnings) for one in report.untargeted)
        yield Sheet("untargeted", "Trained on every domain, so not tested", header, lines, notes, labels=3, prose=True)


def _problems(report: Report, most: int | None) -> Iterator[Sheet]:
    lines, notes = [], []
    for same in grouped(report.problems, lambda problem: problem.kind):
        lines += [[problem.kind, f"{problem.run}: {problem.message}"] for problem in same[:most]]
        if most is not None and len(same) > most:
            notes.append(f"And {len(same) - most:,} more {same[0].kind}; `dgcli report --details` names them all.")
    if lines:
        yield Sheet("problems", "Runs that need attention", ["Problem", "Run"], lines, notes, labels=1, prose=True)
