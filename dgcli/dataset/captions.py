"""Captions: cleaning one, and reading a user's file of them."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.limits import CAPTION_CHARACTERS
from dgcli.core.progress import progress
from dgcli.core.text import read_text
from dgcli.dataset.columns import Reading, by_names
from dgcli.dataset.labels import CONTROL_CODES, whole_number
from dgcli.dataset.sheets import Sheet, read_sheets
from dgcli.dataset.tables import Sought, Table, find_table, texts_in
from dgcli.dataset.walk import walk

IsName = Callable[[str], bool]

_COLOUR_CODES = r"\x1b\[[0-9;]*m"
_NOISE = re.compile(_COLOUR_CODES + "|" + CONTROL_CODES.pattern + r"|\|{3,}|[\ufffd\ufeff\u200b\ud800-\udfff]")


class Entry(NamedTuple):
    name: str
    """An image or a class, as the file spells it."""
    texts: list[str]
    id: str = ""
    """The image's id, if the file has one as well, as COCO's do."""


class CaptionFile(NamedTuple):
    entries: list[Entry]
    names_classes: bool
    """Whether its header says so. Otherwise only the names can tell."""


def clean_caption(text: str, where: str = "A caption") -> str:
    """One line of text, without what would shift the lines and fields that caption scorers exchange."""
    if len(text) > CAPTION_CHARACTERS:
        raise UserError(
            f"{where} is {len(text):,} characters long, over the limit of {CAPTION_CHARACTERS:,} for a caption. "
            f"Shorten it; it starts with {text[:40]!r}."
        )
    return " ".join(unicodedata.normalize("NFC", _NOISE.sub(" ", text)).split())


def clean_captions(texts: list[str], where: str) -> list[str]:
    return [caption for text in texts if (caption := clean_caption(text, f"A caption in {where}"))]


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The captions of a text file that has one on each line."""
    return clean_captions(re.split("[\r\n]", read_text(path, encoding)), str(path))


def read_caption_file(path: Path, is_name: IsName, reading: Reading, *, prefer_classes: bool = False) -> CaptionFile:
    """Read a table, a JSON file or a folder of text files. `is_name` knows the images and classes."""
    if path.is_dir():
        return _from_folder(path, is_name, reading)
    if found := find_captions(read_sheets(path, reading.encoding), is_name, reading, prefer_classes=prefer_classes):
        return found
    raise UserError(
        f"Found no captions in {path}. It needs a column or key called caption, and one called path (for images) "
        "or label (for classes); --columns path=COLUMN,caption=COLUMN names others. It can also be JSON of the form "
        "{name: [captions]}, or COCO's."
    )


def find_captions(
    sheets: list[Sheet], is_name: IsName, reading: Reading, *, prefer_classes: bool = False
) -> CaptionFile | None:
    sought = Sought("caption", reading, is_name, ("path", "label", "id"))
    document = sheets[0].document
    if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
        return CaptionFile(list(_from_coco(sheets[0], sought)), False)
    tables = [table for sheet in sheets if (table := find_table(sheet, sought))]
    # In {image: [records]} the key names the image, whatever ids the records have.
    lists = [] if tables else sheets[0].inner()
    if len(lists) == len(document) and any(is_name(key) or re.search(r"^\d|\d{5}|_\d", key) for key in document):
        lists = []
    if tables := tables or [table for sheet in lists if (table := find_table(sheet, sought))]:
        files = [from_table(table, is_name, prefer_classes) for table in tables]
        return CaptionFile([entry for file in files for entry in file.entries], files[0].names_classes)
    roles = by_names([name for name in document if not is_name(name)], reading, sheets[0])
    if not document or "id" in roles or (roles and len(document) == 1):  # one record, and not {name: captions}
        return None
    texts = {name: texts_in(value, f"{sheets[0]}, {name!r}") for name, value in document.items()}
    return CaptionFile([Entry(name.strip(), clean_captions(texts[name], str(sheets[0]))) for name in texts], False)


def _from_folder(folder: Path, is_name: IsName, reading: Reading) -> CaptionFile:
    found = ["/".join((*parts, name)) for parts, files in walk(folder) for name in files if name[-4:].lower() == ".txt"]
    entries = []
    with progress("Reading captions", len(found)) as meter:
        for file in found:
            entries.append(Entry(file[:-4], read_lines(folder / file, reading.encoding) if is_name(file[:-4]) else []))
            meter.advance()
    return CaptionFile(entries, False)


def from_table(table: Table, is_name: IsName, prefer_classes: bool = False) -> CaptionFile:
    rows = list(table.rows)
    order = ["label", "path", "id"] if prefer_classes else ["path", "label", "id"]
    labels, ids = ({row.cells.get(column, "") for row in rows} for column in ("label", "id"))
    if not prefer_classes and len(ids) > len(labels) and all(map(is_name, ids)):
        order = ["path", "id"]
    key = next(column for column in order if column in table.columns)
    entries = []
    for row in rows:
        where = table.where(row.number)
        if not row.cells.get(key):
            raise UserError(f"{where}, has no {key}. Fill it in, or remove it.")
        entries.append(Entry(row.cells[key], clean_captions(row.captions, f"{where},"), row.cells.get("id", "")))
    return CaptionFile(entries, key == "label")


def _from_coco(sheet: Sheet, sought: Sought) -> Iterator[Entry]:
    """The annotations have the images' ids, and the list of images has their names."""
    images, notes = (sheet.document[key] for key in ("images", "annotations"))
    table = find_table(sheet._replace(content=notes), sought._replace(keys=("id",)))
    if table is None or not all(isinstance(image, dict) and "id" in image for image in images):
        raise UserError(
            f"{sheet} is not a COCO caption file: each image needs id and file_name, and each annotation image_id "
            "and caption."
        )
    names = {whole_number(str(image["id"])): image.get("file_name", image.get("filename")) for image in images}
    prefix = "image_id " if any(names.values()) else ""  # so that an id is not taken for another image's name
    for entry in from_table(table._replace(columns={"id"}), sought.is_name).entries:
        yield entry._replace(name=str(names.get(whole_number(entry.id)) or prefix + entry.id))
