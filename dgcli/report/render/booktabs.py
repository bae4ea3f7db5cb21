"""The tables of results as LaTeX floats with no preamble, sized for a two-column paper."""

import itertools
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dgcli.core.errors import UserError
from dgcli.core.tables import Table
from dgcli.report.analysis.tables import Report
from dgcli.report.render.cells import EMPTY, warning_notes_of
from dgcli.report.render.latex import escape_latex, latex_row
from dgcli.report.render.layout import report_tables
from dgcli.report.values import unique

_KINDS_FOR_A_PAPER = ("summary", "accuracy", "versus", "map", "explanations")
_LABEL = re.compile(r"[A-Za-z0-9:._-]+")

# Widths are in points. These are of article's twocolumn, which is narrower than the conferences' styles.
_COLUMN_WIDTH = 229
_TEXT_WIDTH = 469
_CELL_PADDING = 4
# Upper estimates for 9-point Computer Modern.
_CHARACTER_WIDTHS = {
    **dict.fromkeys(" .,ijl", 3.1),
    **dict.fromkeys("frst", 3.7),
    **dict.fromkeys(string.ascii_uppercase + "mw+-=<>%&#@", 7.7),
    **dict.fromkeys("MW", 9.6),
}
_OTHER_ASCII_WIDTH = 5.2
_NON_ASCII_WIDTH = 45  # as [U+4E2D]

# A float cannot break, so a larger table continues in another.
_MAX_ROWS = 40
_MAX_NUMBER_COLUMNS = 10


def render_booktabs(report: Report, caption: str | None = None, label: str | None = None) -> str:
    """Returns the report's tables of results as floats to paste into a paper.

    Args:
        caption: Plain text, in place of the first table's title.
        label: The first float's `\\label`. The others get it with `-2`, `-3` and so on.
    """
    if label is not None and not _LABEL.fullmatch(label):
        raise UserError(f"--label {label!r} may hold only letters, digits and : . _ -, as in tab:results.")
    tables = [table for table in report_tables(report, winners=False) if table.kind in _KINDS_FOR_A_PAPER]
    if not tables:
        raise UserError("There is no table of results: no run has a target. Train with --target, or name other runs.")
    if caption:
        tables[0] = replace(tables[0], title=caption.strip().removesuffix("."))
    further_labels = (label and f"{label}-{number}" for number in itertools.count(2))
    labels = itertools.chain([label], further_labels)
    floats = [text for table in tables for text in _to_floats(table, labels)]
    packages = "booktabs,graphicx" if any(r"\resizebox" in text for text in floats) else "booktabs"
    return "\n\n".join([rf"% The preamble needs \usepackage{{{packages}}}", *floats]) + "\n"


def table_as_booktabs(table: Table) -> str:
    """Returns one table's floats."""
    return "\n\n".join(_to_floats(table, itertools.repeat(None)))


def _to_floats(table: Table, labels: Iterator[str | None]) -> Iterator[str]:
    """Yields as many floats as the table needs. Each repeats the label columns."""
    constant_columns = _constant_columns(table)
    columns = [column for column in range(len(table.header)) if column not in constant_columns]
    label_columns = [column for column in columns if column < table.label_columns]
    number_columns = [column for column in columns if column >= table.label_columns]

    # What a reader must know goes in the caption, and the rest in comments for the author.
    caption_notes = unique(table.notes[:1] + warning_notes_of(table))
    comments = [f"% {escape_latex(note)}" for note in table.notes if note not in caption_notes]
    sentences = [f"{table.title}."]
    if constant_columns:
        constants = [f"{table.header[column]}: {table.rows[0][column]}" for column in constant_columns]
        sentences.append(", ".join(constants) + ".")
    caption = " ".join(sentences + caption_notes)

    row_chunks = _chunks(range(len(table.rows)), _MAX_ROWS)
    column_chunks = _chunks(number_columns, _MAX_NUMBER_COLUMNS)
    for rows, chunk in itertools.product(row_chunks, column_chunks):
        yield "\n".join(comments + _float_lines(table, caption, next(labels), rows, [*label_columns, *chunk]))
        comments = []
        caption = " ".join([f"{table.title}, continued.", *warning_notes_of(table)])


def _constant_columns(table: Table) -> list[int]:
    """Returns those of the columns for preset, targets and n in which all rows agree. They go in the caption."""
    candidates = list(range(1, table.label_columns))
    named_n = [column for column in range(table.label_columns, len(table.header)) if table.header[column] == "n"]
    candidates += named_n[-1:]  # an earlier one is a domain of that name
    return [column for column in candidates if len({row[column] for row in table.rows} - {""}) == 1]


def _chunks(items: Sequence[int], size: int) -> list[Sequence[int]]:
    """Splits the items into chunks of at most `size`. Without items there is one empty chunk."""
    return [items[start : start + size] for start in range(0, len(items), size)] or [items]


def _float_lines(table: Table, caption: str, label: str | None, rows: Sequence[int], columns: list[int]) -> list[str]:
    """Returns the lines of a float that holds these rows and columns of the table."""
    texts = [table.header, *(table.rows[row] for row in rows)]
    column_widths = [max(_estimate_width(cells[column]) for cells in texts) for column in columns]
    width = sum(column_width + 2 * _CELL_PADDING for column_width in column_widths) - 2 * _CELL_PADDING
    tabular = _tabular_lines(table, rows, columns)
    if width > _TEXT_WIDTH:
        tabular[-1] += "%"
        tabular = [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%", *tabular, "}"]
    environment = "table" if width <= _COLUMN_WIDTH else "table*"
    return [
        rf"\begin{{{environment}}}[t]",
        rf"\caption{{{escape_latex(caption)}}}",
        *([rf"\label{{{label}}}"] if label else []),
        rf"\smallskip\centering\small\setlength{{\tabcolsep}}{{{_CELL_PADDING}pt}}",
        *tabular,
        rf"\end{{{environment}}}",
    ]


def _tabular_lines(table: Table, rows: Sequence[int], columns: list[int]) -> list[str]:
    best_cells = table.best_cells()

    def cell(row: int, column: int) -> str:
        text = table.rows[row][column]
        if column < table.label_columns:
            return _label_cell(text)
        return _number_cell(text, bold=(row, column) in best_cells)

    alignments = "".join("l" if table.aligns_left(column) else "r" for column in columns)
    return [
        rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}",
        r"\toprule",
        latex_row(escape_latex(table.header[column]) for column in columns),
        r"\midrule",
        *(latex_row(cell(row, column) for column in columns) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]


def _label_cell(text: str) -> str:
    indent = r"\quad " if text.startswith(" ") else ""
    return indent + escape_latex(text.lstrip())


def _number_cell(text: str, *, bold: bool) -> str:
    """Sets a number with a proper sign, and its error or count in a smaller size."""
    if text == EMPTY:
        return "--"
    number, _, error = text.partition(" ")
    if not error.startswith(("±", "(n=")):
        number = text
        error = ""
    latex = re.sub(r"[-+](?=\d)", r"$\g<0>$", escape_latex(number))
    if bold:
        latex = rf"\textbf{{{latex}}}"
    if error:
        latex += rf"\,{{\scriptsize{escape_latex(error.replace('± ', '±'))}}}"
    return latex


def _estimate_width(text: str) -> float:
    number, sign, error = text.partition(" ± ")
    width = sum(map(_character_width, number))
    if sign:
        width += 8 + 4 * len(error)  # errors are set smaller
    return width


def _character_width(character: str) -> float:
    return _CHARACTER_WIDTHS.get(character, _OTHER_ASCII_WIDTH) if character.isascii() else _NON_ASCII_WIDTH
