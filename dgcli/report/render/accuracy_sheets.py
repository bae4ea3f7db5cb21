"""The tables of one dataset: accuracy by target, single-source matrices, grids and the comparison with the baseline."""

from collections.abc import Iterator, Sequence

from dgcli.report.analysis.baselines import baseline_for
from dgcli.report.analysis.comparisons import Grid
from dgcli.report.analysis.rows import Row, assignments, label_of, shown
from dgcli.report.analysis.selection import RULES
from dgcli.report.analysis.tables import Report
from dgcli.report.load.entries import grouped
from dgcli.report.render.sheet import EMPTY, METRICS, Sheet, figure, marked, warning_notes, with_counts
from dgcli.report.statistics import ALPHA, paired_difference

_HEADLINE_SETTINGS = ("backbone", "frozen", "steps")
_MAP_BASELINES = ("erm", "sd")  # those of the GVRT paper's Figure S2

Figures = list[list[float | None]]


def titled(report: Report, row: Row, subject: str) -> str:
    oracle = " (oracle selection)" if report.selection == "oracle" else ""
    return f"{row.setup.data.name}: {subject}{oracle}"


def accuracy_sheet(report: Report, rows: Sequence[Row], subject: str = "accuracy by target domain, %") -> Sheet:
    domains = list(dict.fromkeys(domain for row in rows for domain in row.targets))
    tried = {target for row in rows for entry in row.entries if not entry.pair for target in entry.targets}
    columns = [domain for domain in domains if domain in tried]
    averaged = any(row.average is not None for row in rows)
    lines = []
    for row in rows:
        cells, n = with_counts([row.cell(domain) for domain in columns])
        lines.append([marked(row.label, row.warnings), row.setup.preset, *cells, *[figure(row.average)] * averaged, n])
    notes = protocol_notes(report, rows)
    if untried := [domain for domain in domains if domain not in tried]:
        notes.append(f"No run has held out {', '.join(untried)} yet, so there is no average. --target chooses one.")
    header = ["Algorithm", "Preset", *columns, *["Average"] * averaged, "n"]
    return Sheet("accuracy", titled(report, rows[0], subject), header, lines, notes)


def metrics_sheet(report: Report, rows: Sequence[Row]) -> Sheet:
    metrics = rows[0].setup.data.metrics
    lines = []
    for row in rows:
        cells, n = with_counts([row.metric(name) for name in metrics])
        lines.append([marked(row.label, row.warnings), row.setup.preset, *cells, n])
    header = ["Algorithm", "Preset", *(METRICS[name] for name in metrics), "n"]
    return Sheet(
        "accuracy", titled(report, rows[0], "WILDS test split, %"), header, lines, protocol_notes(report, rows)
    )


def protocol_notes(report: Report, rows: Sequence[Row]) -> list[str]:
    """What the rows share, and so what their labels leave out."""
    notes = [f"{_spread(rows)}; selected by {RULES[report.selection]}."]
    for group in grouped(rows, lambda row: row.setup.preset):
        unlabelled = {
            name: value
            for row in group
            for name, value in (row.setup.settings | row.setup.overrides).items()
            if name not in row.differs and (name in _HEADLINE_SETTINGS or name in row.setup.overrides)
        }
        if unlabelled:
            notes.append(f"{group[0].setup.preset}: {assignments(unlabelled)}.")
    piloted = [entry for row in rows for entry in row.entries if entry.pilot_choice and not entry.pair]
    for entries in grouped(piloted, lambda entry: entry.pilot_choice):
        targets = dict.fromkeys(target for entry in entries for target in entry.targets)
        notes.append(f"The pilot chose {entries[0].pilot_choice} for {', '.join(targets)}.")
    notes += [f"Data: {variant}." for variant in dict.fromkeys(row.setup.data.variant for row in rows) if variant]
    if any(place for row in rows for _, (_, place) in row.picks):
        notes.append("Runs that differ only in their seed count as further trials.")
    if any(row.setup.transductive for row in rows):
        notes.append("A transductive method looks at other test images when it predicts.")
    return notes + warning_notes((row.label, row.warnings) for row in rows)


def _spread(rows: Sequence[Row]) -> str:
    most = max(cell.n for row in rows for cell in row.cells.values())
    return ("No result yet", "One trial, so no standard error", "Mean ± standard error over n trials")[min(most, 2)]


def versus_sheets(report: Report, rows: Sequence[Row]) -> Iterator[Sheet]:
    name, baselines, differences = report.versus
    gaps = {row: differences[row] for row in rows if row in differences and differences[row].targets}
    lines = []
    for row, gap in gaps.items():
        interval = EMPTY if gap.low is None else f"{figure(gap.low, True)} to {figure(gap.high, True)}"
        targets = "all" if gap.targets == row.targets else ", ".join(gap.targets)
        label = f"{row.label}, single-source" if row.parts else row.label
        label = marked(label, row.warnings + baselines[row].warnings)
        test = [str(gap.n), _p_value(gap.p_adjusted), gap.verdict]
        lines.append([label, row.setup.preset, targets, figure(gap.mean, True), interval, *test])
    if not lines:
        return
    tests = sum(gap.p is not None for gap in gaps.values())
    notes = [f"Paired t-test over trials against {name}, at the {ALPHA:.0%} level."]
    if tests > 1:
        notes[0] += f" p and the verdict have Holm's correction for {tests} comparisons; the intervals do not."
    if any(gap.p is not None and gap.low is None for gap in gaps.values()):
        notes.append("Where every trial gave the same difference there is no interval, and p is the sign test's.")
    compared = {*baselines, *baselines.values()}
    if alone := [row.label for row in rows if row not in compared and name not in (row.setup.method_label, row.label)]:
        notes.append(f"No {name} row shares the settings of: {'; '.join(alone)}.")
    header = ["Algorithm", "Preset", "Targets", "Difference", "95% interval", "n", "p", "Verdict"]
    yield Sheet("versus", titled(report, rows[0], f"difference from {name}, points"), header, lines, notes, labels=3)


def _p_value(p: float | None) -> str:
    return EMPTY if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def matrix_sheets(report: Report, matrix: Row) -> Iterator[Sheet]:
    subject = f"{matrix.label}, preset {matrix.setup.preset}, single-source accuracy, %"
    yield _matrix_sheet(report, matrix, titled(report, matrix, subject))
    usual = _MAP_BASELINES if matrix.setup.algorithm != "erm" else ()
    baselines = [*(baseline_for(matrix, report.matrices, name) for name in usual), report.versus.baselines.get(matrix)]
    for baseline in dict.fromkeys(filter(None, baselines)):
        subject = f"{matrix.label} minus {baseline.label}, preset {matrix.setup.preset}, points"
        gaps = difference_map(matrix, baseline)
        lines = [
            [source, *(figure(gap, True) for gap in line)]
            for source, line in zip(matrix.setup.sources, gaps, strict=True)
        ]
        header, notes = ["Source", *matrix.targets], ["Columns are targets. Paired by trial."]
        yield Sheet("map", titled(report, matrix, subject), header, lines, notes, 1, shades=_signed(gaps), values=gaps)


def difference_map(matrix: Row, baseline: Row) -> Figures:
    return [
        [paired_difference({to: ours.scores.get(to, {})}, theirs.scores).mean for to in matrix.targets]
        for ours, theirs in zip(matrix.parts, baseline.parts, strict=True)
    ]


def _matrix_sheet(report: Report, matrix: Row, title: str) -> Sheet:
    lines, means = [], []
    for row in (*matrix.parts, matrix) if len(matrix.parts) > 1 else matrix.parts:
        cells, n = with_counts([row.cell(target) for target in matrix.targets])
        source = "Average" if row.parts else marked(row.setup.sources[0], row.warnings)
        lines.append([source, *cells, figure(row.average), n])
        means.append([None if row.parts else row.cell(target).mean for target in matrix.targets])
    notes = ["Columns are targets.", *protocol_notes(report, matrix.parts)]
    header = ["Source", *matrix.targets, "Average", "n"]
    return Sheet("map", title, header, lines, notes, 1, shades=_ranged(means), values=means[: len(matrix.parts)])


def grid_sheet(report: Report, grid: Grid) -> Sheet:
    first, (down, across) = grid.rows[0], grid.names
    label = label_of(first.setup, {name: value for name, value in first.differs.items() if name not in grid.names})
    title = titled(report, first, f"{label}, preset {first.setup.preset}, by {down} and {across}, %")
    header = [down, *(f"{across}={shown(value)}" for value in grid.axes[1])]
    lines = [[shown(value), *map(figure, line)] for value, line in zip(grid.axes[0], grid.means, strict=True)]
    notes = [f"Mean over {', '.join(grid.targets)}."]
    return Sheet("map", title, header, lines, notes, labels=1, shades=_ranged(grid.means), values=grid.means)


def _known(figures: Figures) -> list[float]:
    return [value for line in figures for value in line if value is not None] or [0]


def _ranged(figures: Figures) -> Figures:
    low, high = min(_known(figures)), max(_known(figures))
    return [[None if value is None else (value - low) / (high - low or 1) for value in line] for line in figures]


def _signed(figures: Figures) -> Figures:
    largest = max(map(abs, _known(figures))) or 1
    return [[None if value is None else value / largest for value in line] for line in figures]
