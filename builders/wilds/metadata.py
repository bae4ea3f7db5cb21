"""Reading a metadata table, with errors that name the line."""

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.text import read_text

_REMEDY = "Restore the file from the WILDS archive; a spreadsheet changes it when saving."


@dataclass(frozen=True, slots=True)
class WildsImage:
    path: Path
    line: int
    cells: dict[str, str]

    def wrong(self, column: str, expected: str) -> UserError:
        return UserError(
            f"{self.path}, line {self.line}: {column} is {self.cells[column]!r}, not {expected}. {_REMEDY}"
        )

    def number(self, column: str, below: int = 10**9) -> int:
        text = self.cells[column].removesuffix(".0")
        if not (text.isdecimal() and len(text) < 10 and int(text) < below):
            raise self.wrong(column, f"a whole number from 0 to {below - 1:,}")
        return int(text)

    def one_of(self, column: str, choices: Collection[str]) -> str:
        if self.cells[column] not in choices:
            raise self.wrong(column, f"one of {', '.join(choices)}")
        return self.cells[column]

    def name(self, column: str) -> str:
        """Text that becomes part of a file's name, and so must not lead to another folder."""
        text = self.cells[column]
        if not text.strip(".") or not text.isprintable() or "/" in text or "\\" in text:
            raise self.wrong(column, "part of a file name")
        return text


def read_rows(path: Path, *columns: str) -> Iterator[WildsImage]:
    text = read_text(path)
    separator = max(",;\t", key=text[:4096].lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    try:
        lines = (cells for cells in reader if any(map(str.strip, cells)))
        header = [name.strip().lower() for name in next(lines, [])]
        if missing := [name for name in columns if name not in header]:
            raise UserError(
                f"{path} has no column {missing[0]!r} in its first line, {','.join(header)[:80]!r}. {_REMEDY}"
            )
        positions = {name: header.index(name) for name in columns}
        for cells in lines:
            if len(cells) != len(header):
                raise UserError(f"{path}, line {reader.line_num}, has {len(cells)} cells, not {len(header)}. {_REMEDY}")
            yield WildsImage(path, reader.line_num, {name: cells[at].strip() for name, at in positions.items()})
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}, is not CSV ({error}). {_REMEDY}") from None
