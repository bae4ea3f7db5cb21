"""Reads the rows of a table of images, and checks each by itself."""

import sys
from dataclasses import dataclass, replace

from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.messages import first_few
from dgcli.core.progress import progress
from dgcli.dataset.captions import clean_captions
from dgcli.dataset.labels import MISSING, check_class_limit, normalized, split_named, tidy
from dgcli.dataset.tables import Table, TableRow


@dataclass(slots=True)
class Row:
    """One row of a table. A value that it lacks is an empty string."""

    table: Table
    number: int
    file: str
    label: str
    domain: str
    split: str
    group: str
    captions: list[str]

    @property
    def location(self) -> str:
        return self.table.where(self.number)

    def folder_name(self, levels_up: int = 1) -> str:
        """Returns the name of the image's folder, or of one above it. It is empty if the path is too short."""
        return tidy(f"//{self.file}".rsplit("/", levels_up + 1)[1])


def read_rows(table: Table, defaults: dict[str, str], skip_bad: bool) -> list[Row]:
    if table.tool:
        say(f"Reading {table.sheet} in the {table.tool} format")
    if table.ignored:
        say(f"Not using the columns {first_few(table.ignored, 10)} of {table.sheet}; --columns can give them a role")
    rows = []
    with progress("Reading the table", None) as meter:
        for table_row in table.rows:
            row = _parse_row(table_row, table, defaults, skip_bad)
            rows.append(row)
            rows += [replace(row, label=tidy(label), captions=[]) for label in table_row.other_labels]
            meter.advance()
    if not rows:
        raise UserError(f"{table.sheet} has a header but no rows. Add one row for each image.")
    labels = {row.label for row in rows} - MISSING
    check_class_limit(len(set(map(normalized, labels))), table.sheet)
    return rows


def _parse_row(row: TableRow, table: Table, defaults: dict[str, str], skip_bad: bool) -> Row:
    """Checks and tidies a row's cells. `defaults` has the domain and the split for a table without those columns."""
    where = table.where(row.number)
    cells = defaults | row.cells
    split = split_named(cells["split"]) if cells["split"] else ""
    for column in ("path", "domain", "split"):
        if column in table.columns and not cells.get(column):
            raise UserError(f"{where}, has no {column}. Fill it in, or remove the row.")
    needs_label = "label" in table.columns and not skip_bad and split != "test"
    if needs_label and not cells.get("label"):
        raise UserError(f"{where}, has no label. Fill it in, remove the row, or add --skip-bad.")
    if "\0" in cells["path"]:
        raise UserError(f"{where}: {cells['path']!r} cannot be a path.")
    if split is None:
        raise UserError(
            f"{where}: the split {cells['split']!r} is none of train, validation and test. Use one of them, or "
            "ignore the column with --columns split=."
        )
    # Interning saves memory, since many rows share each name.
    return Row(
        table=table,
        number=row.number,
        file=cells["path"],
        label=sys.intern(tidy(cells.get("label", ""))),
        domain=sys.intern(tidy(cells["domain"])),
        split=split,
        group=sys.intern(tidy(cells.get("group", ""))),
        captions=clean_captions(row.captions, f"{where},"),
    )


def locations(first: Row, second: Row) -> str:
    """Names two rows in a message, as in `labels.csv, lines 2 and 3`."""
    if first.table is not second.table:
        return f"{first.location} and {second.location}"
    if first.number == second.number:
        return first.location
    table_and_unit = first.location.removesuffix(f" {first.number}")
    return f"{table_and_unit}s {first.number} and {second.number}"
