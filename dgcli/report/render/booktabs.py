"""The tables of results as LaTeX floats with no preamble, sized for a two-column paper."""

import itertools
import re
from collections.abc import Iterator, Sequence

from dgcli.core.errors import UserError
from dgcli.report.analysis.tables import Report
from dgcli.report.render.latex_text import latex_text
from dgcli.report.render.layout import sheets_of
from dgcli.report.render.sheet import EMPTY, Sheet

_RESULTS = ("summary", "accuracy", "versus", "map", "explanations")
# In points: a column and the text of article's twocolumn, which is narrower than the conferences' styles.
_COLUMN, _TEXT = 229, 469
_PADDING = 4
# A float cannot break, so a larger table continues in another.
_MOST_LINES, _MOST_FIGURES = 40, 10


def render_booktabs(report: Report) -> str:
    sheets = [sheet for sheet in sheets_of(report, winners=False) if sheet.kind in _RESULTS]
    if not sheets:
        raise UserError("There is no table of results: no run has a target. Train with --target, or name other runs.")
    floats = [text for sheet in sheets for text in _floats(sheet)]
    packages = "booktabs,graphicx" if any(r"\resizebox" in text for text in floats) else "booktabs"
    return "\n\n".join([rf"% The preamble needs \usepackage{{{packages}}}", *floats]) + "\n"


def _floats(sheet: Sheet) -> Iterator[str]:
    constant = _constant_columns(sheet)
    shared = ", ".join(f"{sheet.header[column]}: {sheet.lines[0][column]}" for column in constant)
    names = [column for column in range(sheet.labels) if column not in constant]
    figures = [column for column in range(sheet.labels, len(sheet.header)) if column not in constant]
    # What a reader must know goes in the caption, and the rest in comments for the author.
    printed = [note for place, note in enumerate(sheet.notes) if not place or note.startswith("Warning")]
    caption = " ".join([f"{sheet.title}.", *[f"{shared}."] * bool(shared), *printed])
    comments = [f"% {latex_text(note)}" for note in sheet.notes if note not in printed]
    parts = itertools.product(_chunks(range(len(sheet.lines)), _MOST_LINES), _chunks(figures, _MOST_FIGURES))
    for part, (places, columns) in enumerate(parts):
        text = f"{sheet.title}, continued." if part else caption
        yield "\n".join([*comments * (not part), *_float(sheet, text, places, names, columns)])


def _constant_columns(sheet: Sheet) -> list[int]:
    """The preset, targets and n go in the caption where all lines share them."""
    counts = [column for column, name in enumerate(sheet.header) if name == "n" and column >= sheet.labels]
    candidates = [*range(1, sheet.labels), *counts[-1:]]
    return [column for column in candidates if len({line[column] for line in sheet.lines} - {""}) == 1]


def _chunks(items: Sequence[int], size: int) -> list[Sequence[int]]:
    return [items[start : start + size] for start in range(0, len(items) or 1, size)]


def _float(sheet: Sheet, caption: str, places: Sequence[int], names: list[int], figures: Sequence[int]) -> list[str]:
    columns, best = [*names, *figures], sheet.best_cells()
    texts = [sheet.header, *(sheet.lines[place] for place in places)]
    width = sum(max(_width(line[column]) for line in texts) + 2 * _PADDING for column in columns) - 2 * _PADDING
    body = [
        [_name(sheet.lines[place][column]) for column in names]
        + [_figure(sheet.lines[place][column], (place, column) in best) for column in figures]
        for place in places
    ]
    tabular = [
        rf"\begin{{tabular}}{{@{{}}{'l' * len(names)}{'r' * len(figures)}@{{}}}}",
        r"\toprule",
        " & ".join(latex_text(sheet.header[column]) for column in columns) + r" \\",
        r"\midrule",
        *(" & ".join(cells) + r" \\" for cells in body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if width > _TEXT:
        tabular = [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%", *tabular, "}"]
        tabular[-2] += "%"
    environment = "table" if width <= _COLUMN else "table*"
    return [
        rf"\begin{{{environment}}}[t]",
        rf"\caption{{{latex_text(caption)}}}",
        rf"\smallskip\centering\small\setlength{{\tabcolsep}}{{{_PADDING}pt}}",
        *tabular,
        rf"\end{{{environment}}}",
    ]


def _name(text: str) -> str:
    return r"\quad " * text.startswith(" ") + latex_text(text.lstrip())


def _figure(text: str, best: bool) -> str:
    if text == EMPTY:
        return "--"
    mean, *rest = text.split(" ", 1)
    error = rest[0] if rest and rest[0].startswith(("±", "(n=")) else ""
    shown = re.sub(r"[-+](?=\d)", r"$\g<0>$", latex_text(mean if error else text))
    shown = rf"\textbf{{{shown}}}" if best else shown
    return shown + (rf"\,{{\scriptsize{latex_text(error.replace('± ', '±'))}}}" if error else "")


def _width(text: str) -> float:
    """An upper estimate in points, for 9-point Computer Modern. Errors are set smaller."""
    mean, sign, error = text.partition(" ± ")
    letters = sum(_letter_width(letter) for letter in mean)
    return letters + (8 + 4 * len(error) if sign else 0)


def _letter_width(letter: str) -> float:
    if not letter.isascii():
        return 45  # as [U+4E2D]
    if letter in " .,fijlrst":
        return 3.1 if letter in " .,ijl" else 3.7
    return 9.6 if letter in "MW" else 7.7 if letter.isupper() or letter in "mw+-=<>%&#@" else 5.2
