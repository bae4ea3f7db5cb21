"""A report as Markdown and as LaTeX."""

import re
from collections.abc import Iterable, Iterator

from dgcli.report.analysis.tables import Report
from dgcli.report.render.latex_text import latex_text
from dgcli.report.render.layout import headline, sheets_of
from dgcli.report.render.sheet import Sheet, plain

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&$~#]")

_PREAMBLE = r"""\documentclass{article}
\usepackage[a4paper,landscape,margin=15mm]{geometry}
\usepackage{array,booktabs,longtable}
\setlength{\parindent}{0pt}
\setlength{\LTleft}{0pt}
\begin{document}
\small\raggedright"""


def render_markdown(report: Report) -> str:
    parts = ["# dgcli report", _markdown(plain(headline(report)))]
    for sheet in sheets_of(report):
        rule = [":--" if side == "l" else "--:" for side in _sides(sheet)]
        lines = [map(_markdown, sheet.header), rule, *(map(_markdown, line) for line in sheet.lines)]
        parts += [f"## {_markdown(sheet.title)}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
        parts += map(_markdown, sheet.notes)
    return "\n\n".join(parts) + "\n"


def _markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)


def _sides(sheet: Sheet) -> list[str]:
    figures = len(sheet.header) - sheet.labels - sheet.prose
    return ["l"] * sheet.labels + ["r"] * figures + ["l"] * sheet.prose


def render_latex(report: Report) -> str:
    """A whole document for pdflatex, with every table of the report."""
    tables = (line for sheet in sheets_of(report) for line in _latex_table(sheet))
    return "\n".join([_PREAMBLE, latex_text(plain(headline(report))), *tables, r"\end{document}"]) + "\n"


def _latex_table(sheet: Sheet) -> Iterator[str]:
    sides = _sides(sheet)
    if sheet.prose:
        sides[-1] = rf">{{\raggedright\arraybackslash}}p{{{0.4 if len(sides) > 2 else 0.85}\linewidth}}"
    yield from ("", rf"\subsection*{{{latex_text(sheet.title)}}}", rf"\begin{{longtable}}{{{''.join(sides)}}}")
    yield from (r"\toprule", _latex_line(sheet.header), r"\midrule", r"\endhead")
    yield from map(_latex_line, sheet.lines)
    yield from (r"\bottomrule", r"\end{longtable}")
    yield from (rf"{latex_text(note)}\par" for note in sheet.notes)


def _latex_line(cells: Iterable[str]) -> str:
    return " & ".join(map(latex_text, cells)) + r" \\"
