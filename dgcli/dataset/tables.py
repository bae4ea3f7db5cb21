"""Reading CSV, TSV, JSON and JSON Lines as people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.names import fold

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json")

# Where a table has two names for one column, the earlier wins.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file",
             "imagefile", "imagename", "image", "img", "imageid"),
    "label": ("label", "class", "classname", "labelname", "category", "labels"),
    "domain": ("domain", "domainname", "env", "environment"),
    "caption": ("caption", "captions", "text", "texts", "sentence", "sentences", "description", "definition"),
    "split": ("split", "subset", "partition", "set"),
    "group": ("group", "groupid"),
}  # fmt: skip
_DELIMITERS = ("\t", ",", ";", "|")
_TITLE_LINES = 50

Accept = Callable[[set[str]], bool]
"""Whether a header with these columns is the one sought."""


class TableRow(NamedTuple):
    number: int
    cells: dict[str, str]
    captions: list[str]


class Table(NamedTuple):
    columns: set[str]
    ignored: list[str]
    unit: str
    """What `TableRow.number` counts: `line` or `record`."""
    rows: Iterator[TableRow]


def _meanings(header: list[str], path: Path) -> dict[str, list[int]]:
    """The positions of the columns we know. Only captions can take several, as in caption1, caption2."""
    names = [fold("".join(name.split()).strip("#\"'\ufeff\u200b")) for name in header]
    found = {}
    for column, aliases in _COLUMNS.items():
        plain = [name.rstrip("0123456789") for name in names] if column == "caption" else names
        if alias := next((alias for alias in aliases if alias in plain), None):
            positions = [position for position, name in enumerate(plain) if name == alias]
            found[column] = sorted(positions, key=lambda position: (len(names[position]), names[position]))
            if column != "caption" and len(found[column]) > 1 and len(found) > 1:
                raise UserError(f"{path} has two columns called {alias!r}. Remove or rename one.")
    if len(found) > 1 and len(found.get("path", ())) > 1:
        raise UserError(f"{path} has two columns of paths with the same name. Remove or rename one.")
    return found


def _ignored(header: list[str], meanings: dict[str, list[int]]) -> list[str]:
    used = {position for positions in meanings.values() for position in positions}
    return [name.strip() for position, name in enumerate(header) if position not in used and name.strip()]


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def json_values(text: str, path: Path) -> list[Any]:
    """The values of a JSON or JSON Lines file. Numbers stay as they were typed, since here they are names."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if content.setdefault(key, value) != value:
                raise UserError(f"{path} gives the key {key!r} twice in one object. Keep one, or use a list.")
        return content

    decoder = json.JSONDecoder(strict=False, parse_int=str, parse_float=str, object_pairs_hook=without_repeats)
    start = re.compile(r"[^\s\ufeff\x1a,]")
    values, position = [], 0
    try:
        while found := start.search(text, position):
            value, position = decoder.raw_decode(text, found.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Fix that line.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table or a caption file.") from None
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def texts_in(value: Any, where: str) -> list[str]:
    """A JSON value that should be one caption or a list of them."""
    items = value if isinstance(value, list) else [value]
    texts = [item.get("caption", item.get("raw", item)) if isinstance(item, dict) else item for item in items]
    if any(text is not None and not isinstance(text, str) for text in texts):
        raise UserError(f"{where}: a caption must be text or a list of texts.")
    return [text for text in texts if text]


def json_table(records: list[Any], path: Path, accept: Accept) -> Table | None:
    if not records or not all(isinstance(record, dict) for record in records):
        return None
    layouts = {keys: _meanings(list(keys), path) for keys in {tuple(record) for record in records}}
    columns = {column for meanings in layouts.values() for column in meanings}
    if not accept(columns):
        return None

    def rows() -> Iterator[TableRow]:
        for number, record in enumerate(records, 1):
            values, row, where = list(record.values()), TableRow(number, {}, []), f"{path}, record {number}"
            for column, positions in layouts[tuple(record)].items():
                value = values[positions[0]]
                if column == "caption":
                    row.captions.extend(text for position in positions for text in texts_in(values[position], where))
                elif isinstance(value, list | dict | float):
                    raise UserError(f"{where}: its {column} must be one name or number.")
                else:
                    row.cells[column] = "" if value is None else str(value).strip()
            if record:
                yield row

    ignored = sorted({name for keys, meanings in layouts.items() for name in _ignored(list(keys), meanings)})
    return Table(columns, ignored, "record", rows())


def delimited_table(text: str, path: Path, accept: Accept) -> Table | None:
    """Find the header, below any title, and with it the separator."""
    for skipped, line in islice(_filled_lines(text), _TITLE_LINES):
        options = [(delimiter, _cells(line, delimiter)) for delimiter in _DELIMITERS]
        delimiter, header = max(options, key=lambda option: len(_meanings(option[1], path)))
        meanings = _meanings(header, path)
        if accept(set(meanings)):
            rows = _rows(_records(text, path, delimiter, skipped + 1), path, header, meanings, delimiter)
            return Table(set(meanings), _ignored(header, meanings), "line", rows)
    return None


def headless_table(text: str, path: Path, is_name: Callable[[str], bool]) -> Table | None:
    """Lines of a name and a caption, without a header."""
    for skipped, line in islice(_filled_lines(text), _TITLE_LINES):
        for delimiter in _DELIMITERS:
            if len(cells := _cells(line, delimiter)) > 1 and is_name(cells[0].strip()):
                records = _records(text, path, delimiter, skipped)
                rows = _rows(records, path, ["path", "caption"], {"path": [0], "caption": [1]}, delimiter)
                return Table({"path", "caption"}, [], "line", rows)
    return None


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(io.StringIO(text, newline="")) if line.strip())


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _records(text: str, path: Path, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    def reader(quoting: Any) -> Any:
        lines = islice(io.StringIO(text, newline=""), skipped, None)
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)

    # Spaces after a closing quotation mark are harmless; one that is never closed would swallow the rows below.
    text = re.sub(rf'(?<=") +(?={re.escape(delimiter)}|\r|\n|\Z)', "", text)
    # Many programs write tabs with no quoting at all, so that a caption may start with a quotation mark.
    unquoted = delimiter == "\t" and not _parses(reader(csv.QUOTE_MINIMAL))
    records, number = reader(csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL), skipped + 1
    try:
        for cells in records:
            yield number, cells
            number = skipped + records.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}. A cell is far too long, or a quotation mark is not closed; "
            'write one inside a quoted cell as "".'
        ) from None


def _parses(records: Iterator[list[str]]) -> bool:
    try:
        return all(cells is not None for cells in records)
    except csv.Error:
        return False


def _rows(
    records: Iterator[tuple[int, list[str]]],
    path: Path,
    header: list[str],
    meanings: dict[str, list[int]],
    delimiter: str,
) -> Iterator[TableRow]:
    width, titles = len(header), [name.strip() for name in header]
    single = {column: positions[0] for column, positions in meanings.items() if column != "caption"}
    for number, raw in records:
        cells = [cell.strip(" \t\r\n\xa0\ufeff\u200b\x1a") for cell in raw]
        filled = sum(map(bool, cells))
        if not filled or cells == titles or (filled == 1 and cells[0].startswith("#")):
            continue
        if any(cells[width:]):
            if width - 1 not in meanings.get("caption", ()):
                raise UserError(
                    f"{path}, line {number}, has {len(cells)} cells but the header has {width}. "
                    f"Put quotation marks around a cell that holds {delimiter!r}."
                )
            cells[width - 1] = f"{delimiter} ".join(filter(None, cells[width - 1 :]))
        cells += [""] * (width - len(cells))
        captions = [cells[position] for position in meanings.get("caption", ()) if cells[position]]
        yield TableRow(number, {column: cells[position] for column, position in single.items()}, captions)
