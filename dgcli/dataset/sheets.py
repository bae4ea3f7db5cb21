"""Opens a file that holds a table: text, JSON, JSON Lines, Parquet or an Excel workbook."""

import csv
import io
import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.extras import require_extra
from dgcli.core.text import read_text

_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
_UNSUPPORTED_WORKBOOKS = (".xls", ".ods", ".numbers")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xml", ".parquet", *_JSON, *_WORKBOOKS, *_UNSUPPORTED_WORKBOOKS)

_JSON_START = re.compile(r'\s*((\[\s*)?\{\s*"|\[\s*[\["])')
_JSON_VALUE_START = re.compile(r"[^\s\ufeff\x1a,]")
_BYTES_PER_CELL = 20

FENCE = re.compile(r"^[ \t]*`{3,}\w*[ \t]*(?=\r|$)", re.MULTILINE)
"""The line that opens or closes a block of Markdown, which comes along when a file is copied from a page or a chat."""


class Sheet(NamedTuple):
    """The contents of a file, or of one part of it, before a table is looked for in them."""

    path: Path
    content: str | list[Any]
    """Text, or a list of JSON values."""
    name: str = ""
    """Which part of the file this is, if it has several."""

    def __str__(self) -> str:
        return f"{self.path} ({self.name})" if self.name else str(self.path)

    @property
    def document(self) -> dict[str, Any]:
        """The content if that is a single JSON object, and otherwise an empty one."""
        return self.content[0] if len(self.content) == 1 and isinstance(self.content[0], dict) else {}

    def inner(self) -> list["Sheet"]:
        """Returns a sheet for each list in `document`, such as `annotations`, or `train` and `test`."""
        return [Sheet(self.path, value, key) for key, value in self.document.items() if isinstance(value, list)]


def read_sheets(path: Path, encoding: str | None) -> list[Sheet]:
    """Reads a file as one sheet, or a workbook as one for each visible worksheet. There is always at least one."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_WORKBOOKS:
        raise UserError(f"{path} is a kind of spreadsheet that dgcli cannot read. Save it as .xlsx or as CSV UTF-8.")
    if suffix == ".parquet":
        require_extra("parquet", f"Reading {path}")
    if suffix in (".parquet", *_WORKBOOKS):
        try:
            return [Sheet(path, _read_parquet(path))] if suffix == ".parquet" else _read_workbook(path)
        except Exception as error:  # both libraries raise many kinds on a damaged file
            raise UserError(f"Cannot read {path} as a {suffix} file ({error}). Save or download it again.") from None
    text = read_text(path, encoding)
    unfenced = FENCE.sub("", text) if "```" in text else text
    is_json = suffix in _JSON or _JSON_START.match(unfenced)
    return [Sheet(path, _parse_json(unfenced, path) if is_json else text)]


def expanded_size(path: Path) -> int:
    """Returns about how many bytes of text a file stands for, without reading it. Images inside it do not count."""
    suffix = path.suffix.lower()
    try:
        if suffix in _WORKBOOKS:
            with zipfile.ZipFile(path) as archive:
                return sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        if suffix == ".parquet":
            return _expanded_parquet_size(path)
        return path.stat().st_size
    except Exception:  # a damaged file, which `read_sheets` refuses at once
        return 0


def _expanded_parquet_size(path: Path) -> int:
    import pyarrow.parquet

    with path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
    images = image_columns(parquet.schema_arrow)
    if any(name.lower() in ("image", "img") for name in images):
        return 0  # the file is the dataset
    size = 0
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema.split(".")[0] not in images:
                size += max(column.total_uncompressed_size, _BYTES_PER_CELL * column.num_values)
    return size


def _parse_json(text: str, path: Path) -> list[Any]:
    """Returns the values of a JSON or JSON Lines file. Numbers stay as they were typed, since here they are names."""

    def object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if content.setdefault(key, value) != value:
                raise UserError(f"{path} gives the key {key!r} twice in one object. Keep one, or use a list.")
        return content

    decoder = json.JSONDecoder(
        strict=False, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=object_without_conflicts
    )
    values = []
    position = 0
    try:
        while start := _JSON_VALUE_START.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Fix that line.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table or a caption file.") from None
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _to_text(value: Any) -> Any:
    """Returns a number or other scalar as a person would type it. None, lists and objects stay as they are."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if value is None or isinstance(value, list | dict) else str(value)


def _read_workbook(path: Path) -> list[Sheet]:
    import openpyxl

    sheets = []
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # openpyxl warns of unknown styles
        for worksheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            text = _worksheet_text(worksheet)
            if text and worksheet.sheet_state == "visible":
                sheets.append(Sheet(path, text, worksheet.title))
    if len(sheets) > 1:
        return sheets
    return [Sheet(path, sheets[0].content if sheets else "")]


def _worksheet_text(worksheet: Any) -> str:
    """Returns a worksheet as tab-separated text, with a line for each row and without its empty columns."""
    worksheet.reset_dimensions()  # other programs store wrong ones
    rows = []
    filled_columns: set[int] = set()
    for values in worksheet.values:
        row = [re.sub("[\r\n]", " ", _to_text(value) or "") for value in values]
        rows.append(row)
        filled_columns.update(column for column, cell in enumerate(row) if cell)
    if not filled_columns:
        return ""
    columns = sorted(filled_columns)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t")
    for row in rows:
        writer.writerow([row[column] for column in columns if column < len(row)])
    return text.getvalue()


def image_columns(schema: Any) -> list[str]:
    """Returns the columns of a Parquet file that hold images, as bytes or as Hugging Face's `{bytes, path}`."""
    return [column.name for column in schema if "binary" in str(column.type)]


def _read_parquet(path: Path) -> list[Any]:
    """Returns the records of a Parquet file, with names for class numbers and paths for embedded images."""
    import pyarrow.parquet

    with path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        schema = parquet.schema_arrow
        images = image_columns(schema)
        columns = [f"{name}.path" if name in images else name for name in schema.names]  # the bytes stay unread
        records = parquet.read(columns, use_threads=False).to_pylist()
    classes = _class_names(schema)
    for number, record in enumerate(records, 1):
        for name in images:
            image = record.get(name) or {}
            record[name] = image.get("path") or f"{number}.jpg"
        for name, value in record.items():
            is_class_number = name in classes and isinstance(value, int)
            record[name] = classes[name].get(value) if is_class_number else _to_text(value)
    return records


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Returns the class names that Hugging Face stores in a Parquet schema, by column and number."""
    metadata = schema.metadata or {}
    info = json.loads(metadata.get(b"huggingface", "{}")).get("info", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in info.get("features", {}).items()
        if isinstance(feature, dict) and "names" in feature
    }
