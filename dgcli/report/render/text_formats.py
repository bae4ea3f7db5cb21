"""A report as Markdown and as LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from dgcli.report.analysis.tables import Report
from dgcli.report.render.layout import headline, sheets_of
from dgcli.report.render.sheet import Sheet, plain

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&$~#]")

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    # At the start of a line, these would be read as options of the line break before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "æ": r"\ae{}",
    "ł": r"\l{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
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
    """A whole document for pdflatex. Each table is a plain booktabs table that can be copied into a paper."""
    tables = (line for sheet in sheets_of(report) for line in _latex_table(sheet))
    return "\n".join([_PREAMBLE, _latex(plain(headline(report))), *tables, r"\end{document}"]) + "\n"


def _latex_table(sheet: Sheet) -> Iterator[str]:
    sides = _sides(sheet)
    if sheet.prose:
        sides[-1] = rf">{{\raggedright\arraybackslash}}p{{{0.4 if len(sides) > 2 else 0.85}\linewidth}}"
    yield from ("", rf"\subsection*{{{_latex(sheet.title)}}}", rf"\begin{{longtable}}{{{''.join(sides)}}}")
    yield from (r"\toprule", _latex_line(sheet.header), r"\midrule", r"\endhead")
    yield from map(_latex_line, sheet.lines)
    yield from (r"\bottomrule", r"\end{longtable}")
    yield from (rf"{_latex(note)}\par" for note in sheet.notes)


def _latex_line(cells: Iterable[str]) -> str:
    return " & ".join(map(_latex, cells)) + r" \\"


def _latex(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", escaped)  # or a flag's two hyphens would become a dash


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex's base fonts have no such letter
