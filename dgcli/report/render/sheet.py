"""A table as text, which every format for people then dresses in its own way."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dgcli.report.statistics import Cell

EMPTY = "-"
METRICS = {"accuracy": "Accuracy", "macro_f1": "Macro F1", "worst_region_accuracy": "Worst-region accuracy"}

# Control characters, line separators and the lone surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def plain(text: str) -> str:
    """One line that cannot steer a terminal or break an SVG file."""
    return _UNPRINTABLE.sub(lambda found: " " if found[0].isspace() else ascii(found[0])[1:-1], text)


@dataclass
class Sheet:
    kind: str
    title: str
    header: list[str]
    lines: list[list[str]]
    notes: list[str] = field(default_factory=list)
    labels: int = 2
    """How many columns on the left hold names, not figures."""
    prose: bool = False
    """Whether the last column holds long text."""
    shades: list[list[float | None]] | None = None
    """For a heat map: from -1 to 1 for each cell right of the labels."""
    values: list[list[float | None]] | None = None
    """The unrounded figures behind the shades."""
    dataset: str | None = None

    def __post_init__(self) -> None:
        self.title = plain(self.title)
        self.header, self.notes = list(map(plain, self.header)), list(map(plain, self.notes))
        self.lines = [list(map(plain, line)) for line in self.lines]

    def best_cells(self) -> set[tuple[int, int]]:
        """The line and column of the highest printed mean in each column of accuracies."""
        if self.kind not in ("accuracy", "summary") or len(self.lines) < 2:
            return set()
        best = set()
        count_column = len(self.header) - (3 if self.kind == "summary" else 1)
        for column in range(self.labels, count_column):
            texts = {place: line[column] for place, line in enumerate(self.lines) if line[column][0].isdigit()}
            means = {place: float(text.split()[0]) for place, text in texts.items()}
            highest = max(means.values(), default=None)
            best |= {(place, column) for place, value in means.items() if value == highest}
        return best


def marked(label: str, warnings: Sequence[str]) -> str:
    return f"{label} [!]" if warnings else label


def warning_notes(lines: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
    """Each warning once, with the labels of the lines that have it."""
    labels: dict[str, dict[str, None]] = {}
    for label, warnings in lines:
        for warning in warnings:
            labels.setdefault(warning, {})[label] = None
    return [f"Warning [!] for {'; '.join(having)}: {warning}" for warning, having in labels.items()]


def figure(value: float | None, signed: bool = False) -> str:
    return EMPTY if value is None else f"{value:+z.1f}" if signed else f"{value:.1f}"


def with_error(cell: Cell) -> str:
    return figure(cell.mean) if cell.se is None else f"{figure(cell.mean)} ± {figure(cell.se)}"


def with_counts(cells: Sequence[Cell]) -> tuple[list[str], str]:
    """The cells of a line and their n. One that rests on fewer trials than its neighbours says so."""
    most = max((cell.n for cell in cells), default=0)
    return [with_error(cell) + (f" (n={cell.n})" if 0 < cell.n < most else "") for cell in cells], str(most)
