"""Tables as CSV, in which users' text stays text."""

import csv
import io
from collections.abc import Iterable


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_no_formula, row) for row in rows)
    return text.getvalue()


def _no_formula(value: object) -> object:
    """A spreadsheet reads a cell that starts with an apostrophe as text."""
    if not isinstance(value, str):
        return value
    value = value.replace("\r", " ")
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
