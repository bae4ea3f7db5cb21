"""Finding a table's header and rows, however people and spreadsheets saved it."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.messages import first_few
from dgcli.dataset.columns import Meanings, Reading, Wanted, by_cells, by_names, is_set
from dgcli.dataset.image_names import names_image
from dgcli.dataset.labels import MISSING
from dgcli.dataset.sheets import Sheet

_DELIMITERS = ("\t", ",", ";", "|")
_TITLE_LINES = 50
_SAMPLE_ROWS = 100
_LABEL_WORDS = 4
_PADDING = " \t\r\n\xa0\ufeff\u200b\x1a"


class TableRow(NamedTuple):
    number: int
    cells: dict[str, str]
    captions: list[str]


class Table(NamedTuple):
    sheet: Sheet
    columns: set[str]
    ignored: list[str]
    rows: Iterator[TableRow]
    guessed: bool = False
    """Whether the cells had to show what a column holds."""
    has_header: bool = True

    def where(self, number: int) -> str:
        return f"{self.sheet}, {'line' if isinstance(self.sheet.content, str) else 'record'} {number}"


class Sought(NamedTuple):
    """The kind of table to look for."""

    wanted: Wanted
    reading: Reading
    is_name: Callable[[str], bool] = names_image
    """Knows the names of images or classes, which reveals a table without a header."""
    keys: tuple[str, ...] = ("path",)
    """One of these columns must say what each row is about, unless there are none."""

    def accepts(self, columns: Iterable[str]) -> bool:
        found = set(columns)
        return self.wanted in found and (not self.keys or not found.isdisjoint(self.keys))


def find_table(sheet: Sheet, sought: Sought) -> Table | None:
    if not isinstance(sheet.content, str):
        return _record_table(sheet, sought)
    lines = ((number, line) for number, line in enumerate(_lines(sheet)) if line.strip(_PADDING + ",;|"))
    top = list(islice(lines, _TITLE_LINES + _SAMPLE_ROWS))
    return _headed_table(sheet, top, sought) or _headless_table(sheet, top[:_TITLE_LINES], sought)


def texts_in(value: Any, where: str) -> list[str]:
    """A JSON value that should be one caption or a list of them."""
    items = value if isinstance(value, list) else [value]
    texts = [_caption_of(item, where) if isinstance(item, dict) else item for item in items]
    if any(text is not None and not isinstance(text, str) for text in texts):
        raise UserError(f"{where}: a caption must be text or a list of texts.")
    return [text for text in texts if text and text not in MISSING]


def _caption_of(record: dict[str, Any], where: str) -> Any:
    for key in ("caption", "raw"):
        if key in record:
            return record[key]
    positions = by_names(list(record), Reading(), where).get("caption")
    return list(record.values())[positions[0]] if positions else record


class _Layout:
    """One header and what its columns hold, for turning cells into rows."""

    def __init__(self, sheet: Sheet, header: Sequence[str], sought: Sought, sample: Sequence[Sequence[str]] = ()):
        self.sheet, self.header, self.reading = sheet, [name.strip(_PADDING) for name in header], sought.reading
        known = by_names(header, sought.reading, sheet)
        self.guesses = by_cells(header, sample, known, sought.wanted) if sample else {}
        self.meanings: Meanings = known | self.guesses
        self._announced = False

    def ignored(self) -> list[str]:
        used = {position for role, positions in self.meanings.items() if role != "id" for position in positions}
        return [name for position, name in enumerate(self.header) if name and position not in used]

    def row(self, number: int, values: Sequence[Any], where: str) -> TableRow:
        if not self._announced:
            self._announce()
        row = TableRow(number, {}, [])
        for role, positions in self.meanings.items():
            value = values[positions[0]]
            if role == "caption":
                row.captions.extend(text for position in positions for text in texts_in(values[position], where))
            elif role == "label" and len(positions) > 1:
                row.cells[role] = self._one_hot(positions, values, where)
            elif not isinstance(value, list | dict):
                row.cells[role] = ("null" if role == "label" else "") if value is None else str(value).strip()
            elif role != "id":
                raise UserError(f"{where}: its {role} must be one name or number.")
        return row

    def _announce(self) -> None:
        self._announced = True
        self.reading.note_use(self.header)
        for role, positions in self.guesses.items():
            names = first_few([self.header[position] for position in positions])
            say(f"Taking the {role} from {names} in {self.sheet}; --columns {role}=COLUMN chooses another column")

    def _one_hot(self, positions: list[int], values: Sequence[Any], where: str) -> str:
        flags = {self.header[position]: is_set(str(values[position] or "").strip()) for position in positions}
        marked = [name for name, flag in flags.items() if flag is not False]
        if len(marked) > 1 or None in flags.values():
            raise UserError(
                f"{where}, marks {first_few(marked)}, but one-hot labels are a single 1 among zeros: an image has one "
                "class. Correct the row, or name the class columns with --columns label=A+B+C."
            )
        return marked[0] if marked else "null"


def _record_table(sheet: Sheet, sought: Sought) -> Table | None:
    records: Sequence[Any] = _transposed(sheet.document, sheet, sought) or sheet.content
    if not records or not all(isinstance(record, dict) for record in records):
        return None
    samples: dict[tuple[str, ...], list[list[str]]] = {}
    for record in records:
        if len(sample := samples.setdefault(tuple(record), [])) < _SAMPLE_ROWS:
            sample.append([str(value) if isinstance(value, str | bool) else "" for value in record.values()])
    for guess in (False, True):
        layouts = {keys: _Layout(sheet, keys, sought, sample if guess else ()) for keys, sample in samples.items()}
        columns = {role for layout in layouts.values() for role in layout.meanings}
        if sought.accepts(columns):
            rows = (
                layouts[tuple(record)].row(number, list(record.values()), f"{sheet}, record {number}")
                for number, record in enumerate(records, 1)
                if record
            )
            ignored = sorted({name for layout in layouts.values() for name in layout.ignored()})
            return Table(sheet, columns, ignored, rows, guess)
        if sheet.document and len(records) == 1:  # one record is too little to guess from
            break
    return None


def _transposed(document: dict[str, Any], sheet: Sheet, sought: Sought) -> list[dict[str, Any]]:
    """The records of a JSON object that has a list or an object for each column, as pandas writes it."""
    columns = [dict(enumerate(column)) if isinstance(column, list) else column for column in document.values()]
    if not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return []
    if not sought.accepts(by_names(list(document), sought.reading, sheet)):
        return []
    return [{name: column[row] for name, column in zip(document, columns, strict=True)} for row in columns[0]]


def _headed_table(sheet: Sheet, top: list[tuple[int, str]], sought: Sought) -> Table | None:
    """Find the header, below any title, and with it the separator."""
    split = {delimiter: [_cells(line, delimiter) for _, line in top] for delimiter in _DELIMITERS}
    for guess in (False, True):
        for index, (skipped, _) in enumerate(top[:_TITLE_LINES]):
            options = []
            for delimiter, lines in split.items():
                header, below = lines[index], [cells for cells in lines[index + 1 :] if cells != lines[index]]
                if not guess:
                    options.append((delimiter, _Layout(sheet, header, sought)))
                elif 1 < len(header) <= max(map(len, below[:3] or [header])) and not any(map(sought.is_name, header)):
                    sample = [cells for cells in below if sum(map(bool, cells)) > 1] or [[]]
                    options.append((delimiter, _Layout(sheet, header, sought, sample)))
            if accepted := [option for option in options if sought.accepts(option[1].meanings)]:
                delimiter, layout = max(accepted, key=lambda option: len(option[1].meanings))
                rows = _rows(_records(sheet, delimiter, skipped + 1), layout, delimiter)
                return Table(sheet, set(layout.meanings), layout.ignored(), rows, guess)
    return None


def _headless_table(sheet: Sheet, top: list[tuple[int, str]], sought: Sought) -> Table | None:
    """Lines of a name and its caption or label, or of whatever --columns gives by number."""
    numbered = any(name.isdigit() for name in sought.reading.columns.values())
    for delimiters in (_DELIMITERS, (" ",)):
        lines = [(skipped, delimiter, _cells(line, delimiter)) for skipped, line in top for delimiter in delimiters]
        if numbered:  # a title has no image's name in it, but then neither has a row of ids
            lines.sort(key=lambda line: not any(map(names_image, line[2])))
        for skipped, delimiter, cells in lines:
            header = (
                [str(number) for number in range(1, len(cells) + 1)] if numbered else _roles(cells, delimiter, sought)
            )
            if delimiter == " " and not numbered and not (cells and is_file_id(cells[0])):
                continue
            if sought.accepts((layout := _Layout(sheet, header, sought)).meanings):
                above = [_cells(line, delimiter) for number, line in top if number < skipped][-1:]
                below = [_cells(line, delimiter) for number, line in top if number >= skipped]
                if above and not numbered and _is_header(above[0], below, sheet, sought):
                    return None
                rows = _rows(_records(sheet, delimiter, skipped), layout, delimiter, has_header=False)
                return Table(sheet, set(layout.meanings), [], rows, guessed=True, has_header=False)
    if sought.wanted == "label" and top and all(names_image(line.strip(_PADDING)) for _, line in top):
        paths = enumerate((line.strip(_PADDING) for line in _lines(sheet)), 1)
        rows = (TableRow(number, {"path": path}, []) for number, path in paths if path)
        return Table(sheet, {"path"}, [], rows, guessed=True, has_header=False)
    return None


def _is_header(above: list[str], rows: list[list[str]], sheet: Sheet, sought: Sought) -> bool:
    """Whether the line above the first row names columns that we cannot tell apart, and so is no title to skip."""
    width = sum(map(bool, above))
    if sought.wanted == "label":
        roles = by_names(above, sought.reading, sheet)
        return width > 1 and bool(roles) and not sought.accepts(roles)
    # Unquoted commas in captions give rows of unequal length.
    return width > 2 and width == sum(map(bool, rows[0])) and len({len(row) for row in rows}) == 1


def is_file_id(name: str) -> bool:
    """Whether this could not be the first word of a sentence."""
    return names_image(name) or (len(name) > 4 and bool(re.fullmatch(r"[\w/\\.-]*\d[\w.-]*", name)))


def _roles(cells: list[str], delimiter: str, sought: Sought) -> list[str]:
    """The header that a row of a table without one implies."""
    if len(cells) < 2 or not sought.is_name(cells[0]):
        return ["caption", "path"] if len(cells) == 2 and names_image(cells[1]) else []
    if sought.wanted == "label":
        return ["path", "label"] if 0 < len(cells[1].split()) <= _LABEL_WORDS and not any(cells[2:]) else []
    counts = delimiter != " " and any(cells[2:]) and cells[1] in ("0", "1")
    return ["path", "number", "caption"] if counts else ["path", "caption"]


def _lines(sheet: Sheet) -> Iterator[str]:
    return io.StringIO(str(sheet.content), newline="")


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":  # both a path and what follows it may hold spaces
        words = re.split("([ \t\xa0]+)", line.strip(_PADDING))
        end = next((i for i, word in enumerate(words) if names_image(word.strip('":'))), 0) + 1
        rest = "".join(words[end + 1 :])
        return ["".join(words[:end]).strip('":'), *(rest.split() if re.match(r"[-\d.]+\s", rest) else [rest])]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip(_PADDING) for cell in cells]


def _records(sheet: Sheet, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    def reader(quoting: Any) -> Any:
        lines = islice(io.StringIO(text, newline=""), skipped, None)
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)

    if delimiter == " ":
        yield from enumerate((_cells(line, " ") for line in islice(_lines(sheet), skipped, None)), skipped + 1)
        return
    # Spaces after a closing quotation mark are harmless; one that is never closed would swallow the rows below.
    text = re.sub(rf'(?<=") +(?={re.escape(delimiter)}|\r|\n|\Z)', "", str(sheet.content))
    # Many programs write tabs with no quoting at all, so that a caption may start with a quotation mark.
    unquoted = delimiter == "\t" and not _parses(reader(csv.QUOTE_MINIMAL))
    records, number = reader(csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL), skipped + 1
    try:
        for cells in records:
            yield number, cells
            number = skipped + records.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{sheet}, line {number}: {error}. A cell is far too long, or a quotation mark is not closed; "
            'write one inside a quoted cell as "".'
        ) from None


def _parses(records: Iterator[list[str]]) -> bool:
    try:
        return all(cells is not None for cells in records)
    except csv.Error:
        return False


def _rows(
    records: Iterator[tuple[int, list[str]]], layout: _Layout, delimiter: str, *, has_header: bool = True
) -> Iterator[TableRow]:
    width, origin = len(layout.header), str(layout.sheet)
    for number, raw in records:
        cells: list[Any] = [cell.strip(_PADDING) for cell in raw]
        filled, where = sum(map(bool, cells)), f"{origin}, line {number}"
        if not filled or cells == layout.header or (cells[0].startswith("#") and (filled == 1 or delimiter == " ")):
            continue
        if any(rest := cells[width:]):
            if width - 1 not in layout.meanings.get("caption", ()):
                raise UserError(
                    f"{where}, has {len(cells)} cells but the table has {width} columns. "
                    f"Put quotation marks around a cell that holds {delimiter!r}."
                )
            parts = list(filter(None, [cells[width - 1], *rest]))
            cells[width - 1] = parts if delimiter == "\t" and not has_header else f"{delimiter} ".join(parts)
        yield layout.row(number, cells + [""] * (width - len(cells)), where)
