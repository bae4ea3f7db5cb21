"""Tables of text, and their form in a terminal and in Markdown. Users' text is never read as markup."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

Matrix = list[list[float | None]]

_COLUMN_GAP = "  "
# Control characters, line separators and the lone surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&$~#]")


def printable(text: str) -> str:
    """Returns `text` as one line that cannot steer a terminal or break an SVG file."""
    return _UNPRINTABLE.sub(_escape_character, text)


def printable_lines(text: str) -> str:
    """Like `printable`, but keeps the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def _escape_character(match: re.Match[str]) -> str:
    character = match[0]
    return " " if character.isspace() else ascii(character).strip("'")


@dataclass
class Table:
    """A table whose cells are already text, ready for any format. All of its text is made printable."""

    header: list[str]
    rows: list[list[str]]
    _: KW_ONLY
    label_columns: int
    """How many columns on the left hold names. They are aligned left, and the numbers after them right."""
    title: str = ""
    notes: list[str] = field(default_factory=list)
    kind: str = ""
    """What the table shows, such as `accuracy`. It is the table's CSS class in HTML."""
    ends_in_prose: bool = False
    """Whether the last column holds long text."""
    ranked_columns: Sequence[int] = ()
    """The columns whose highest number stands out, in the formats that can show that."""
    values: Matrix | None = None
    """For a heat map, the unrounded numbers of its shaded cells, which start right of the labels."""
    shades: Matrix | None = None
    """For a heat map, a shade from -1 to 1 for each of `values`."""
    anchors: Sequence[Sequence[str]] = ()
    """Where on a page each cell leads to, starting right of the labels."""

    def __post_init__(self) -> None:
        self.title = printable(self.title)
        self.header = [printable(name) for name in self.header]
        self.rows = [[printable(cell) for cell in row] for row in self.rows]
        self.notes = [printable(note) for note in self.notes]

    def aligns_left(self, column: int) -> bool:
        return column < self.label_columns or (self.ends_in_prose and column == len(self.header) - 1)

    def best_cells(self) -> set[tuple[int, int]]:
        """Returns the row and column of the highest printed number in each ranked column, ties included."""
        if len(self.rows) < 2:
            return set()
        best = set()
        for column in self.ranked_columns:
            cells = [row[column] for row in self.rows]
            numbers = {index: float(cell.split()[0]) for index, cell in enumerate(cells) if cell[0].isdigit()}
            highest = max(numbers.values(), default=None)
            best |= {(index, column) for index, number in numbers.items() if number == highest}
        return best


def to_terminal(table: Table, console: Console, *, wrap: bool = False, title_style: str = "bold") -> Text:
    """Returns the table as aligned lines, each with its newline. Print them with `soft_wrap=True`.

    With `wrap`, long cells are folded to fit the terminal. They never are in a pipe, where that would break `grep`.
    """
    widths = [max(map(cell_len, column)) for column in zip_longest(table.header, *table.rows, fillvalue="")]
    if table.ends_in_prose:
        widths[-1] = cell_len(table.header[-1])
    wrap = wrap and console.is_terminal
    if wrap:
        widths = _shrink(widths, console.width - len(_COLUMN_GAP) * (len(widths) - 1))

    def lines_of(rows: list[list[str]]) -> Iterator[str]:
        for row in rows:
            for cells in _fold(row, widths, console) if wrap else [row]:
                yield _align(table, cells, widths)

    rule = _COLUMN_GAP.join("-" * width for width in widths)
    sections = [
        ([table.title] if table.title else [], title_style),
        (lines_of([table.header]), ""),
        ([rule], "dim"),
        (lines_of(table.rows), ""),
        (table.notes, "dim"),
    ]
    text = Text()
    for lines, style in sections:
        section = "".join(f"{line}\n" for line in lines)
        if not console.encoding.startswith("utf"):
            section = section.replace(" ± ", "+/-")  # equally wide, so the columns stay aligned
        text.append(section, style)
    return text


def _shrink(widths: list[int], available: int) -> list[int]:
    """Narrows the widest columns until all fit."""
    widths = list(widths)
    while sum(widths) > available and max(widths) > 1:
        widths[widths.index(max(widths))] -= 1
    return widths


def _fold(row: list[str], widths: list[int], console: Console) -> Iterator[Sequence[str]]:
    """Splits a row into as many lines as its longest cell needs."""
    folded_cells = []
    for cell, width in zip(row, widths, strict=False):
        lines = Text(cell).wrap(console, width, overflow="fold")
        folded_cells.append([line.plain.rstrip() for line in lines])
    return zip_longest(*folded_cells, fillvalue="")


def _align(table: Table, cells: Sequence[str], widths: list[int]) -> str:
    padded = []
    for column, cell in enumerate(cells):
        padding = " " * (widths[column] - cell_len(cell))
        padded.append(cell + padding if table.aligns_left(column) else padding + cell)
    return _COLUMN_GAP.join(padded).rstrip()


def to_markdown(table: Table) -> str:
    """Returns the table as Markdown: its title as a second-level heading, its cells, and a paragraph for each note."""
    alignments = [":--" if table.aligns_left(column) else "--:" for column in range(len(table.header))]
    rows = [table.header, alignments, *table.rows]
    grid = "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    heading = [f"## {escape_markdown(table.title)}"] if table.title else []
    return "\n\n".join([*heading, grid, *map(escape_markdown, table.notes)])


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)
