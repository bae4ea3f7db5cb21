"""The text of a report's titles, cells and notes, which all of its tables share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from dgcli.core.tables import Table
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.tables import Report
from dgcli.report.statistics import Cell
from dgcli.report.values import unique

EMPTY = "-"
METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "auroc": "AUROC",
    "worst_region_accuracy": "Worst-region accuracy",
}


def metric_in_words(metric: str) -> str:
    """Returns a metric's name for the middle of a sentence."""
    title = METRIC_TITLES[metric]
    return title if title.isupper() else title[0].lower() + title[1:]


def rounded(value: Any) -> Any:
    """Rounds a float to three significant digits, and returns anything else as it is."""
    return float(f"{value:.3g}") if isinstance(value, float) else value


def table_title(report: Report, row: Row, subject: str) -> str:
    """Returns the title of a table about the row's dataset. It always says if the oracle rule selected."""
    title = f"{row.setup.data.name}: {subject}"
    return f"{title} (oracle selection)" if report.selection == "oracle" else title


def format_number(value: float | None) -> str:
    return EMPTY if value is None else f"{value:.1f}"


def format_signed(value: float | None) -> str:
    return EMPTY if value is None else f"{value:+z.1f}"


def format_cell(cell: Cell) -> str:
    """Formats a cell as `60.0 ± 7.1`, or without an error as `60.0`."""
    mean = format_number(cell.mean)
    return mean if cell.se is None else f"{mean} ± {format_number(cell.se)}"


def format_cells(cells: Sequence[Cell]) -> tuple[list[str], str]:
    """Returns the texts of a row's cells, and of its n. A cell with fewer trials than the others has its own n."""
    most_trials = max((cell.n for cell in cells), default=0)
    texts = []
    for cell in cells:
        own_count = f" (n={cell.n})" if 0 < cell.n < most_trials else ""
        texts.append(format_cell(cell) + own_count)
    return texts, str(most_trials)


def qualified_label(row: Row) -> str:
    """Returns a row's label for a table that has both ordinary rows and single-source matrices."""
    return f"{row.label}, single-source" if row.parts else row.label


def mark_warnings(label: str, warnings: Sequence[str]) -> str:
    """Returns the label, marked if there are warnings. `warning_notes` explains the mark."""
    return f"{label} [!]" if warnings else label


def row_warning_notes(rows: Iterable[Row]) -> list[str]:
    return warning_notes((qualified_label(row), row.warnings) for row in rows)


def warning_notes(labelled_warnings: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
    """Returns one note for each distinct warning, with the labels of the rows that have it."""
    labels_by_warning = defaultdict(list)
    for label, warnings in labelled_warnings:
        for warning in warnings:
            labels_by_warning[warning].append(label)
    return [f"Warning [!] for {'; '.join(unique(labels))}: {warning}" for warning, labels in labels_by_warning.items()]


def warning_notes_of(table: Table) -> list[str]:
    """Returns those of a table's notes that `warning_notes` wrote."""
    return [note for note in table.notes if note.startswith("Warning [!]")]
