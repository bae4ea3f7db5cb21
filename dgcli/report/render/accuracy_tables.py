"""The tables of accuracy: the summary, accuracy by target, the comparison with the baseline, and heat maps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dgcli.core.tables import Matrix, Table
from dgcli.report.analysis.baselines import Comparison, baseline_for, difference_map
from dgcli.report.analysis.grids import Grid
from dgcli.report.analysis.rows import Row, label_of
from dgcli.report.analysis.selection import RULES
from dgcli.report.analysis.tables import Report
from dgcli.report.render.cells import (
    EMPTY,
    METRIC_TITLES,
    format_cell,
    format_cells,
    format_number,
    format_signed,
    mark_warnings,
    metric_in_words,
    qualified_label,
    row_warning_notes,
    table_title,
    warning_notes,
)
from dgcli.report.statistics import ALPHA, Difference
from dgcli.report.values import format_settings, format_value, grouped, unique

_SETTINGS_ALWAYS_NOTED = ("backbone", "frozen", "steps")
_MAP_BASELINES = ("erm", "sd")  # those of the GVRT paper's Figure S2


def summary_table(report: Report) -> Table | None:
    """Returns the table of each method over all datasets, if there are several datasets."""
    datasets = list(report.summary[0].cells) if report.summary else []
    if len(datasets) < 2:
        return None
    lines = []
    for method in report.summary:
        label = mark_warnings(method.label, method.warnings)
        cells, n = format_cells(list(method.cells.values()))
        average = format_number(method.average)
        lines.append([label, method.preset, *cells, average, n, str(method.top5), _format_score(method.score)])
    notes = [
        f"Averaged over all targets within each trial; selected by {RULES[report.selection]}.",
        "Top5 counts the datasets where a method is among the five best of its preset. Score adds 1 for each dataset "
        "where its error bar lies above ERM's, and takes 1 for each where it lies below.",
        *warning_notes((method.label, method.warnings) for method in report.summary),
    ]
    header = ["Algorithm", "Preset", *datasets, "Average", "n", "Top5", "Score"]
    return Table(
        header,
        lines,
        kind="summary",
        title=f"{METRIC_TITLES[report.metric or 'accuracy']} by dataset, %",
        notes=notes,
        label_columns=2,
        ranked_columns=range(2, len(header) - 3),
    )


def _format_score(score: int | None) -> str:
    if score is None:
        return EMPTY
    return f"{score:+d}" if score else "0"


def accuracy_table(report: Report, rows: Sequence[Row], subject: str = "by target domain, %") -> Table:
    """Returns the table with a column for each target that any of the rows has held out."""
    domains = unique(domain for row in rows for domain in row.targets)
    tried = {target for row in rows for target in row.tried_targets}
    targets = [domain for domain in domains if domain in tried]
    untried = [domain for domain in domains if domain not in tried]
    summaries = ["Average", "Worst"] if report.metric else ["Average"]
    if all(row.average is None for row in rows):
        summaries = []
    lines = []
    for row in rows:
        cells, n = format_cells([row.cell(target) for target in targets])
        cells += [format_cell(row.average_cell), format_cell(row.worst)][: len(summaries)]
        lines.append([mark_warnings(row.label, row.warnings), row.setup.preset, *cells, n])
    notes = _protocol_notes(report, rows)
    if untried:
        notes.append(f"No run has held out {', '.join(untried)} yet, so there is no average. --target chooses one.")
    title = table_title(report, rows[0], f"{metric_in_words(rows[0].metric_name)} {subject}")
    anchors = [[row.anchor(target) for target in targets] for row in rows]
    return _results_table(title, [*targets, *summaries], lines, notes, anchors)


def balanced_table(report: Report, rows: Sequence[Row]) -> Table | None:
    """Returns the table of balanced accuracy, for the rows whose runs were selected by it."""
    balanced = [row.in_metric("balanced_accuracy") for row in rows if row.is_balanced]
    if report.metric or not balanced:
        return None
    table = accuracy_table(report, balanced)
    return replace(
        table, notes=["The mean of the classes' recalls, which selected these runs.", *row_warning_notes(balanced)]
    )


def metrics_table(report: Report, rows: Sequence[Row]) -> Table:
    """Returns the table of a WILDS dataset, with a column for each metric."""
    metrics = rows[0].metric_names
    lines = []
    for row in rows:
        cells, n = format_cells([row.metric(name) for name in metrics])
        lines.append([mark_warnings(row.label, row.warnings), row.setup.preset, *cells, n])
    title = table_title(report, rows[0], "WILDS test split, %")
    columns = [METRIC_TITLES[name] for name in metrics]
    anchors = [[row.anchor(row.targets[0])] * len(metrics) for row in rows]
    return _results_table(title, columns, lines, _protocol_notes(report, rows), anchors)


def _results_table(
    title: str, columns: list[str], lines: list[list[str]], notes: list[str], anchors: list[list[str]]
) -> Table:
    header = ["Algorithm", "Preset", *columns, "n"]
    ranked = range(2, 2 + len(columns))
    return Table(
        header,
        lines,
        kind="accuracy",
        title=title,
        notes=notes,
        label_columns=2,
        ranked_columns=ranked,
        anchors=anchors,
    )


def _protocol_notes(report: Report, rows: Sequence[Row]) -> list[str]:
    """Returns notes on what the rows share, which their labels leave out, and on their warnings."""
    notes = [f"{_describe_errors(rows)}; selected by {RULES[report.selection]}."]
    notes += _settings_notes(rows)
    notes += _model_search_notes(rows)
    notes += [f"Data: {variant}." for variant in unique(row.setup.data.variant for row in rows) if variant]
    replicates = [replicate for row in rows for _, replicate in row.picks]
    if any(seed_index > 0 for _, seed_index in replicates):
        notes.append("Runs that differ only in their seed count as further trials.")
    if any(row.setup.transductive for row in rows):
        notes.append("A transductive method looks at other test images when it predicts.")
    if any(row.setup.saw_target for row in rows):
        notes.append("A row that saw the target learnt from the test images, without their labels.")
    return notes + row_warning_notes(rows)


def _describe_errors(rows: Sequence[Row]) -> str:
    most_trials = max(cell.n for row in rows for cell in row.cells.values())
    if most_trials == 0:
        return "No result yet"
    if most_trials == 1:
        return "One trial, so no standard error"
    return "Mean ± standard error over n trials"


def _settings_notes(rows: Sequence[Row]) -> Iterator[str]:
    """Yields, for each preset, the main settings and the overrides that no label shows."""
    for same_preset in grouped(rows, lambda row: row.setup.preset):
        noted = {}
        for row in same_preset:
            # If the model search may fine-tune, it chooses all of them.
            is_searched = row.setup.settings.get("model_search") and not row.setup.settings["frozen"]
            for name, value in (row.setup.settings | row.setup.overrides).items():
                noteworthy = name in row.setup.overrides or (name in _SETTINGS_ALWAYS_NOTED and not is_searched)
                if noteworthy and name not in row.differs:
                    noted[name] = value
        if noted:
            yield f"{same_preset[0].setup.preset}: {format_settings(noted)}."


def _model_search_notes(rows: Sequence[Row]) -> Iterator[str]:
    entries = [entry for row in rows for entry in row.entries]
    searched = [entry for entry in entries if entry.searched_backbone and not entry.pair]
    for same_choice in grouped(searched, lambda entry: entry.searched_backbone):
        targets = unique(target for entry in same_choice for target in entry.targets)
        methods = unique(entry.setup.method_label for entry in same_choice)
        choices = {entry.searched_backbone for entry in searched if entry.targets and entry.targets[0] in targets}
        is_shared = len(choices) <= 1
        only = "" if is_shared else f", under {', '.join(methods)} only"
        yield f"The model search chose {same_choice[0].searched_backbone} for {', '.join(targets)}{only}."


def versus_table(report: Report, rows: Sequence[Row]) -> Table | None:
    """Returns the table of each row's difference from the baseline, if any row shares a target with its baseline."""
    versus = report.versus
    differences = {}
    lines = []
    for row in rows:
        difference = versus.differences.get(row)
        if difference and difference.targets:
            differences[row] = difference
            lines.append(_versus_line(row, versus.baselines[row], difference))
    if not lines:
        return None
    in_metric = f" in {metric_in_words(rows[0].metric_name)}" if report.metric or rows[0].is_balanced else ""
    return Table(
        ["Algorithm", "Preset", "Targets", "Difference", "95% interval", "n", "p", "Verdict"],
        lines,
        kind="versus",
        title=table_title(report, rows[0], f"difference from {versus.name}{in_metric}, points"),
        notes=_versus_notes(versus, rows, differences),
        label_columns=3,
    )


def _versus_line(row: Row, baseline: Row, difference: Difference) -> list[str]:
    interval = f"{format_signed(difference.low)} to {format_signed(difference.high)}"
    return [
        mark_warnings(qualified_label(row), row.warnings + baseline.warnings),
        row.setup.preset,
        "all" if difference.targets == row.targets else ", ".join(difference.targets),
        format_signed(difference.mean),
        EMPTY if difference.low is None else interval,
        str(difference.n),
        _format_p(difference.p_adjusted),
        difference.verdict,
    ]


def _format_p(p: float | None) -> str:
    if p is None:
        return EMPTY
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _versus_notes(versus: Comparison, rows: Sequence[Row], differences: dict[Row, Difference]) -> list[str]:
    tests = [difference for difference in differences.values() if difference.p is not None]
    method = f"Paired t-test over trials against {versus.name}, at the {ALPHA:.0%} level."
    if len(tests) > 1:
        method += f" p and the verdict have Holm's correction for {len(tests)} comparisons; the intervals do not."
    notes = [method]
    if any(test.low is None for test in tests):
        notes.append("Where every trial gave the same difference there is no interval, and p is the sign test's.")
    compared = {*versus.baselines, *versus.baselines.values()}
    others = [row for row in rows if versus.name not in (row.setup.method_label, row.label)]
    without_baseline = [row.label for row in others if row not in compared]
    if without_baseline:
        notes.append(f"No {versus.name} row shares the settings of: {'; '.join(without_baseline)}.")
    if any(row.setup.saw_target for row in rows):
        notes.append("A row that saw the target learnt from the test images, without their labels.")
    return notes + row_warning_notes([*differences, *(versus.baselines[row] for row in differences)])


def matrix_tables(report: Report, matrix: Row) -> Iterator[Table]:
    """Yields the heat map of a single-source matrix, and a map of its difference from each baseline."""
    yield _matrix_table(report, matrix)
    baselines = []
    if matrix.setup.algorithm != "erm":
        baselines = [baseline_for(matrix, report.matrices, algorithm) for algorithm in _MAP_BASELINES]
    for baseline in unique([*baselines, report.versus.baselines.get(matrix)]):
        if baseline is not None:
            yield _difference_table(report, matrix, baseline)


def _matrix_table(report: Report, matrix: Row) -> Table:
    def line(label: str, row: Row) -> list[str]:
        cells, n = format_cells([row.cell(target) for target in matrix.targets])
        return [label, *cells, format_number(row.average), n]

    lines = [line(mark_warnings(part.setup.sources[0], part.warnings), part) for part in matrix.parts]
    if len(matrix.parts) > 1:
        lines.append(line(mark_warnings("Average", matrix.warnings), matrix))
    means = matrix.means_by_source
    return Table(
        ["Source", *matrix.targets, "Average", "n"],
        lines,
        kind="map",
        title=table_title(
            report,
            matrix,
            f"{matrix.label}, preset {matrix.setup.preset}, single-source {metric_in_words(matrix.metric_name)}, %",
        ),
        notes=["Columns are targets.", *_protocol_notes(report, matrix.parts)],
        label_columns=1,
        values=means,
        shades=_shades_by_range(means),
    )


def _difference_table(report: Report, matrix: Row, baseline: Row) -> Table:
    differences = difference_map(matrix, baseline)
    parts = [part for part in (*matrix.parts, *baseline.parts) if part.setup.sources[0] in matrix.setup.sources]
    lines = []
    for source, values in zip(matrix.setup.sources, differences, strict=True):
        warnings = [warning for part in parts if part.setup.sources == (source,) for warning in part.warnings]
        lines.append([mark_warnings(source, warnings), *map(format_signed, values)])
    subject = f"{matrix.label} minus {baseline.label}, preset {matrix.setup.preset}, points"
    return Table(
        ["Source", *matrix.targets],
        lines,
        kind="map",
        title=table_title(report, matrix, subject),
        notes=["Columns are targets. Paired by trial.", *row_warning_notes(parts)],
        label_columns=1,
        values=differences,
        shades=_shades_by_sign(differences),
    )


def grid_table(report: Report, grid: Grid) -> Table:
    """Returns the heat map of a grid over two settings."""
    first = grid.rows[0]
    down_name, across_name = grid.names
    down_values, across_values = grid.axes
    label = label_of(first.setup, {name: value for name, value in first.differs.items() if name not in grid.names})
    subject = f"{label}, preset {first.setup.preset}, by {down_name} and {across_name}, %"
    lines = []
    for value, means, warnings in zip(down_values, grid.means, grid.warnings, strict=True):
        lines.append([format_value(value), *map(mark_warnings, map(format_number, means), warnings)])
    return Table(
        [down_name, *(f"{across_name}={format_value(value)}" for value in across_values)],
        lines,
        kind="map",
        title=table_title(report, first, subject),
        notes=[f"Mean over {', '.join(grid.targets)}.", *row_warning_notes(grid.rows)],
        label_columns=1,
        values=grid.means,
        shades=_shades_by_range(grid.means),
    )


def _shades_by_range(values: Matrix) -> Matrix:
    """Scales values so that the lowest is 0 and the highest 1."""
    known = _known_values(values)
    return _rescale(values, origin=min(known), unit=max(known) - min(known))


def _shades_by_sign(values: Matrix) -> Matrix:
    """Scales values so that zero stays, and the one furthest from it is -1 or 1."""
    return _rescale(values, origin=0, unit=max(map(abs, _known_values(values))))


def _known_values(values: Matrix) -> list[float]:
    return [value for line in values for value in line if value is not None] or [0]


def _rescale(values: Matrix, origin: float, unit: float) -> Matrix:
    return [[None if value is None else (value - origin) / (unit or 1) for value in line] for line in values]
