"""A report as aligned text for a terminal, and as Markdown."""

import io

from rich.console import Console
from rich.text import Text

from dgcli.core.tables import escape_markdown, to_markdown, to_terminal
from dgcli.report.analysis.tables import Report
from dgcli.report.render.layout import answer_lines, headline, report_tables

_MAX_PROBLEMS_PER_KIND = 8


def print_report(report: Report, console: Console, *, details: bool = False) -> None:
    """Prints the report's tables. Lines are never folded, so that a number stays whole and a command can be copied."""
    max_problems = None if details else _MAX_PROBLEMS_PER_KIND
    for table in report_tables(report, winners=details, max_problems=max_problems):
        title_style = "bold red" if table.kind == "problems" else "bold"
        console.print(to_terminal(table, console, title_style=title_style), soft_wrap=True)
    for line in answer_lines(report, fewest_rows=2):  # last, since a terminal shows the end
        text = line if console.encoding.startswith("utf") else line.replace(" ± ", "+/-")
        console.print(Text(text, "bold"), soft_wrap=True)


def render_terminal(report: Report, *, details: bool = False) -> str:
    """Returns what `print_report` prints, without colours."""
    text = io.StringIO()
    print_report(report, Console(file=text, color_system=None), details=details)
    return text.getvalue()


def render_markdown(report: Report) -> str:
    """Returns a Markdown document with every table of the report."""
    tables = [to_markdown(table) for table in report_tables(report)]
    return (
        "\n\n".join(["# dgcli report", *map(escape_markdown, [headline(report), *answer_lines(report)]), *tables])
        + "\n"
    )
