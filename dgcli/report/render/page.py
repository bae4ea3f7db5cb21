"""A report as one HTML page that needs no other file and no network."""

import base64
import hashlib
from dataclasses import replace

from dgcli.core.csv_text import csv_text
from dgcli.core.progress import progress
from dgcli.core.tables import Table, printable, to_markdown
from dgcli.report.analysis.tables import Report
from dgcli.report.render.accuracy_tables import summary_table
from dgcli.report.render.answers import answer_sentences, ranking_table
from dgcli.report.render.booktabs import table_as_booktabs
from dgcli.report.render.cells import METRIC_TITLES
from dgcli.report.render.layout import dataset_tables, headline
from dgcli.report.render.run_tables import problems_table, untargeted_table, winners_table

_MAX_PROBLEMS_PER_KIND = 50
_MAX_ROWS = 400
_COPY = "navigator.clipboard.writeText(this.value).then(() => this.classList.add('copied'))"
"""The page's only code. Its content security policy allows no other."""


def render_html(report: Report) -> str:
    """Returns the page, with a section of tables and plots for each dataset."""
    # These take a second to import, which the other formats need not wait for.
    from dgcli.core.pages import render_page
    from dgcli.report.render.cell_runs import runs_by_cell
    from dgcli.report.render.pictures import choose_pictures

    datasets = report.rows_by_dataset
    sections = []
    with progress("Drawing", len(datasets)) as meter:
        for name, rows in datasets.items():
            section = {
                "name": printable(name),
                "tables": [_truncate(table) for table in dataset_tables(report, rows)],
                "winners": _truncate(winners_table(report, rows)),
                "cells": runs_by_cell(rows),
                "pictures": choose_pictures(rows, report.versus),
            }
            sections.append(section)
            meter.advance()
    return render_page(
        "dgcli.report.render",
        "report.html.j2",
        report=report,
        title=METRIC_TITLES[report.metric or "accuracy"],
        headline=headline(report),
        answers=[(answer_sentences(answer), ranking_table(answer)) for answer in report.answers],
        copies=_copies,
        copy_code=_COPY,
        copy_hash=base64.b64encode(hashlib.sha256(_COPY.encode()).digest()).decode(),
        summary=_truncate(summary_table(report)),
        sections=sections,
        untargeted=_truncate(untargeted_table(report)),
        problems=_truncate(problems_table(report, _MAX_PROBLEMS_PER_KIND)),
    )


def _copies(table: Table) -> dict[str, str]:
    """Returns the texts that the table's buttons copy."""
    csv = csv_text([table.header, *table.rows])
    return {"Markdown": to_markdown(table), "LaTeX": table_as_booktabs(table), "CSV": csv}


def _truncate(table: Table | None) -> Table | None:
    if table is None or len(table.rows) <= _MAX_ROWS:
        return table
    note = f"The first {_MAX_ROWS} of {len(table.rows):,} lines; `dgcli report --details` prints them all."
    return replace(table, rows=table.rows[:_MAX_ROWS], notes=[*table.notes, note])
