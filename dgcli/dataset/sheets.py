"""Opening a file that holds a table: text, JSON, JSON Lines, Parquet or an Excel workbook."""

import csv
import io
import json
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.text import read_text

_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".ods", ".numbers")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", *_JSON, *_WORKBOOKS, *_OTHER_WORKBOOKS)


class Sheet(NamedTuple):
    path: Path
    content: str | list[Any]
    """Lines of text, or JSON values."""
    name: str = ""
    """Which part of the file this is, if it has several."""

    def __str__(self) -> str:
        return f"{self.path} ({self.name})" if self.name else str(self.path)

    @property
    def document(self) -> dict[str, Any]:
        """The content, if that is one JSON object."""
        return self.content[0] if len(self.content) == 1 and isinstance(self.content[0], dict) else {}

    def inner(self) -> list["Sheet"]:
        """The lists in one JSON object, such as those under `annotations`, or `train` and `test`."""
        return [Sheet(self.path, value, key) for key, value in self.document.items() if isinstance(value, list)]


def read_sheets(path: Path, encoding: str | None) -> list[Sheet]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_WORKBOOKS:
        raise UserError(f"{path} is a kind of spreadsheet that dgcli cannot read. Save it as .xlsx or as CSV UTF-8.")
    if suffix in (".parquet", *_WORKBOOKS):
        try:
            return [Sheet(path, _parquet_records(path))] if suffix == ".parquet" else _worksheets(path)
        except Exception as error:  # both libraries raise many kinds on a damaged file
            raise UserError(f"Cannot read {path} as a {suffix} file ({error}). Save or download it again.") from None
    text = read_text(path, encoding)
    is_json = suffix in _JSON or re.match(r'\s*((\[\s*)?\{\s*"|\[\s*[\["])', text)
    return [Sheet(path, _json_values(text, path) if is_json else text)]


def _json_values(text: str, path: Path) -> list[Any]:
    """The values of a JSON or JSON Lines file. Numbers stay as they were typed, since here they are names."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if content.setdefault(key, value) != value:
                raise UserError(f"{path} gives the key {key!r} twice in one object. Keep one, or use a list.")
        return content

    decoder = json.JSONDecoder(
        strict=False, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=without_repeats
    )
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


def _as_typed(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if value is None or isinstance(value, list | dict) else str(value)


def _worksheets(path: Path) -> list[Sheet]:
    """Each visible worksheet, as text with a line for each row."""
    import openpyxl

    sheets = []
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it does not know
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # other programs store wrong ones
            rows = [[re.sub("[\r\n]", " ", _as_typed(value) or "") for value in row] for row in sheet.values]
            filled = sorted({position for row in rows for position, cell in enumerate(row) if cell})
            text = io.StringIO()
            csv.writer(text, delimiter="\t").writerows([row[i] for i in filled if i < len(row)] for row in rows)
            if filled and sheet.sheet_state == "visible":
                sheets.append(Sheet(path, text.getvalue(), sheet.title))
    return sheets if len(sheets) > 1 else [Sheet(path, sheets[0].content if sheets else "")]


def image_columns(schema: Any) -> list[str]:
    """The columns of a Parquet file that hold images, as bytes or as Hugging Face's `{bytes, path}`."""
    return [column.name for column in schema if "binary" in str(column.type)]


def _parquet_records(path: Path) -> list[Any]:
    """Hugging Face's class numbers become their names. Embedded images stay unread, and stand as their paths."""
    import pyarrow.parquet

    with path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        schema = parquet.schema_arrow
        images = image_columns(schema)
        wanted = [f"{name}.path" if name in images else name for name in schema.names]
        records = parquet.read(wanted, use_threads=False).to_pylist()
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {key: dict(enumerate(f["names"])) for key, f in features.items() if isinstance(f, dict) and "names" in f}
    for number, record in enumerate(records, 1):
        for name in images:
            record[name] = (record.get(name) or {}).get("path") or f"{number}.jpg"
        for name, value in record.items():
            record[name] = classes[name].get(value) if name in classes and isinstance(value, int) else _as_typed(value)
    return records
