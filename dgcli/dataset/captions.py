"""Captions: cleaning one, and reading a user's file of them."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.limits import CAPTION_CHARACTERS
from dgcli.core.text import read_text
from dgcli.dataset.labels import CONTROL_CODES
from dgcli.dataset.tables import Table, delimited_table, headless_table, is_json, json_table, json_values, texts_in

_COLOUR_CODES = r"\x1b\[[0-9;]*m"
_NOISE = re.compile(_COLOUR_CODES + "|" + CONTROL_CODES.pattern + r"|\|{3,}|[\ufffd\ufeff\u200b\ud800-\udfff]")


class Entry(NamedTuple):
    name: str
    """An image or a class, as the file spells it."""
    texts: list[str]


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


def read_lines(path: Path) -> list[str]:
    """The captions of a text file that has one on each line."""
    return clean_captions(re.split("[\r\n]", read_text(path)), str(path))


def read_caption_file(path: Path, is_name: Callable[[str], bool], *, prefer_classes: bool = False) -> CaptionFile:
    """Read a table or JSON file. `is_name` knows the images and classes, which reveals a table without a header."""
    text = read_text(path)
    if not is_json(text, path):
        table = delimited_table(text, path, _has_captions) or headless_table(text, path, is_name)
    elif len(values := json_values(text, path)) == 1 and isinstance(values[0], dict):
        return _from_document(values[0], path, prefer_classes)
    else:
        table = json_table(values, path, _has_captions)
    if table is None:
        raise UserError(
            f"Found no captions in {path}. It needs a column or key called caption, and one called path (for images) "
            "or label (for classes); or it can be JSON of the form {name: [captions]}, or COCO's."
        )
    return _from_table(table, path, prefer_classes)


def _has_captions(columns: set[str]) -> bool:
    return "caption" in columns and bool(columns & {"path", "label"})


def _from_table(table: Table, path: Path, prefer_classes: bool) -> CaptionFile:
    key = "label" if "path" not in table.columns or (prefer_classes and "label" in table.columns) else "path"
    entries = []
    for row in table.rows:
        where = f"{path}, {table.unit} {row.number}"
        if not row.cells.get(key):
            raise UserError(f"{where}, has no {key}. Fill it in, or remove it.")
        entries.append(Entry(row.cells[key], clean_captions(row.captions, f"{where},")))
    return CaptionFile(entries, key == "label")


def _from_document(document: dict[str, Any], path: Path, prefer_classes: bool) -> CaptionFile:
    if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
        return CaptionFile(list(_from_coco(document, path)), False)
    # One record, or a list of them under a key such as "annotations".
    for records in ([document], *(value for value in document.values() if isinstance(value, list))):
        if table := json_table(records, path, _has_captions):
            return _from_table(table, path, prefer_classes)
    entries = [Entry(name, clean_captions(texts_in(v, f"{path}, {name!r}"), str(path))) for name, v in document.items()]
    return CaptionFile(entries, False)


def _from_coco(document: dict[str, Any], path: Path) -> Iterator[Entry]:
    try:
        names = {image["id"]: str(image["file_name"]) for image in document["images"]}
        for note in document["annotations"]:
            if note["image_id"] not in names:
                raise UserError(f"{path} has a caption for the image_id {note['image_id']}, which its images lack.")
            yield Entry(names[note["image_id"]], clean_captions(texts_in(note["caption"], str(path)), str(path)))
    except (KeyError, TypeError):
        raise UserError(
            f"{path} is not a COCO caption file: each image needs id and file_name, and each annotation image_id "
            "and caption."
        ) from None
