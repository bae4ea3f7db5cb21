"""A report as one HTML page that needs no other file, no script and no network."""

from dataclasses import replace

from dgcli.core.progress import progress
from dgcli.report.analysis.tables import Report
from dgcli.report.load.entries import grouped
from dgcli.report.render.layout import headline, sheets_of
from dgcli.report.render.sheet import Sheet, plain

_PROBLEMS_OF_A_KIND = 50
_LINES = 400


def render_html(report: Report) -> str:
    # These take a second to import, which the other formats need not wait for.
    import jinja2

    from dgcli.report.render.pictures import pictures_of

    datasets = grouped(report.rows, lambda row: row.setup.data.name)
    pictures = {}
    with progress("Drawing", len(datasets)) as meter:
        for rows in datasets:
            pictures[rows[0].setup.data.name] = pictures_of(rows)
            meter.advance()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dgcli.report.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["plain"] = plain
    sheets = [_capped(sheet) for sheet in sheets_of(report, problems=_PROBLEMS_OF_A_KIND)]
    template = environment.get_template("report.html.j2")
    return template.render(report=report, headline=headline(report), sheets=sheets, pictures=pictures)


def _capped(sheet: Sheet) -> Sheet:
    if len(sheet.lines) <= _LINES:
        return sheet
    note = f"The first {_LINES} of {len(sheet.lines):,} lines; `dgcli report --details` prints them all."
    return replace(sheet, lines=sheet.lines[:_LINES], notes=[*sheet.notes, note])
