"""Which tables a report has, in the order that people read them."""

from dgcli.core.messages import counted
from dgcli.core.tables import Table, printable
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.selection import RULES
from dgcli.report.analysis.tables import Report
from dgcli.report.render.accuracy_tables import (
    accuracy_table,
    balanced_table,
    grid_table,
    matrix_tables,
    metrics_table,
    summary_table,
    versus_table,
)
from dgcli.report.render.answers import answer_sentences
from dgcli.report.render.published_tables import explanations_table, published_table
from dgcli.report.render.run_tables import problems_table, untargeted_table, winners_table
from dgcli.report.values import grouped


def headline(report: Report) -> str:
    """Returns a line that says how many runs the report covers, and by which rule."""
    finished = [entry for entry in report.runs if entry.status == "done"]
    where = ", ".join(map(str, report.folders))
    text = f"{counted(len(finished), 'finished run')} under {where}, selected by {RULES[report.selection]}."
    pair_runs = sum(entry.pair for entry in finished)
    if pair_runs:
        text += f" Pair runs, which serve only the leave-one-out rule: {pair_runs:,}."
    return printable(text)


def answer_lines(report: Report, *, fewest_rows: int = 1) -> list[str]:
    """Returns a line for each dataset that says which method is best, if it ranks at least so many rows."""
    return [" ".join(answer_sentences(answer)) for answer in report.answers if len(answer.ranking) >= fewest_rows]


def report_tables(report: Report, *, winners: bool = True, max_problems: int | None = None) -> list[Table]:
    """Returns every table of the report.

    Args:
        winners: Whether to list each cell's winning run.
        max_problems: How many runs to name for each kind of problem. By default, all.
    """
    tables = [summary_table(report)]
    for rows in report.rows_by_dataset.values():
        tables += dataset_tables(report, rows)
        if winners:
            tables.append(winners_table(report, rows))
    tables += [untargeted_table(report), problems_table(report, max_problems)]
    return [table for table in tables if table is not None]


def dataset_tables(report: Report, rows: list[Row]) -> list[Table]:
    """Returns the tables of results for the rows of one dataset."""
    data = rows[0].setup.data
    multi_source = [row for row in rows if not row.single_source]
    matrices = [matrix for matrix in report.matrices if matrix.setup.data.name == data.name]
    complete_matrices = [matrix for matrix in matrices if len(matrix.parts) == len(data.domains)]
    grids = [grid for grid in report.grids if grid.rows[0].setup.data.name == data.name]
    explanations = [scores for scores in report.explanations if scores.row.setup.data.name == data.name]

    tables: list[Table | None] = []
    for group in grouped(multi_source, lambda row: row.setup.data.by_metric):
        by_metric = group[0].setup.data.by_metric
        tables.append(metrics_table(report, group) if by_metric else accuracy_table(report, group))
    tables.append(balanced_table(report, [row for row in multi_source if not data.by_metric]))
    tables += [grid_table(report, grid) for grid in grids]
    if len(complete_matrices) > 1:
        tables.append(accuracy_table(report, complete_matrices, "by target, averaged over single sources, %"))
    for matrix in matrices:
        tables += matrix_tables(report, matrix)
    tables.append(versus_table(report, [*multi_source, *matrices]))
    tables.append(explanations_table(report, explanations))
    tables.append(published_table(report, [*rows, *complete_matrices]))
    return [table for table in tables if table is not None]
