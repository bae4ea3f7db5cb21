"""A report as aligned text."""

import io
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console

from dgcli.report.analysis.tables import Report
from dgcli.report.render.layout import sheets_of
from dgcli.report.render.sheet import Sheet

_PROBLEMS_OF_A_KIND = 8


def print_report(report: Report, console: Console, *, details: bool = False) -> None:
    """Lines are never folded, so that a figure stays whole and a command can be copied."""
    for sheet in sheets_of(report, winners=details, problems=None if details else _PROBLEMS_OF_A_KIND):
        for text, style in _styled(sheet):
            if not console.encoding.startswith("utf"):
                text = text.replace(" ± ", "+/-")
            console.print(text, style=style, soft_wrap=True, markup=False, emoji=False, highlight=False)


def render_terminal(report: Report, *, details: bool = False) -> str:
    text = io.StringIO()
    print_report(report, Console(file=text, color_system=None), details=details)
    return text.getvalue()


def _styled(sheet: Sheet) -> Iterator[tuple[str, str | None]]:
    widths = [max(map(cell_len, column)) for column in zip(sheet.header, *sheet.lines, strict=True)]
    if sheet.prose:
        widths[-1] = cell_len(sheet.header[-1])
    yield sheet.title, "bold red" if sheet.kind == "problems" else "bold"
    yield _aligned(sheet, sheet.header, widths), None
    yield "  ".join("-" * width for width in widths), "dim"
    yield "\n".join(_aligned(sheet, line, widths) for line in sheet.lines), None
    yield "".join(f"{note}\n" for note in sheet.notes), "dim"


def _aligned(sheet: Sheet, cells: list[str], widths: list[int]) -> str:
    padded = []
    for column, (text, width) in enumerate(zip(cells, widths, strict=True)):
        gap = " " * (width - cell_len(text))
        left = column < sheet.labels or (sheet.prose and column == len(cells) - 1)
        padded.append(text + gap if left else gap + text)
    return "  ".join(padded).rstrip()
