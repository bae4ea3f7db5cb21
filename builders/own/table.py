"""A table of path and label, and optionally domain, caption, split and group."""

import os
import posixpath
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from builders.index.scan import Listing
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.messages import first_few
from dgcli.core.progress import progress
from dgcli.core.text import read_text
from dgcli.dataset.captions import clean_captions
from dgcli.dataset.labels import ONLY_DOMAIN, check_class_limit, composed, split_named, tidy, unify
from dgcli.dataset.manifest import Samples
from dgcli.dataset.tables import Table, TableRow, delimited_table, is_json, json_table, json_values

_PROBES = 100


class Found(NamedTuple):
    root: Path
    listing: Listing
    captions: dict[int, list[str]]
    table: Path | None = None


@dataclass(slots=True)
class _Image:
    number: int
    label: str
    domain: str
    split: str
    group: str
    captions: list[str]


def read_table(path: Path) -> Found:
    """The images of a table, in the order that the same images in folders would have."""
    table = open_table(path)
    if table.ignored:
        say(f"Not using the columns {first_few(table.ignored, 10)} of {path}")
    rows = table.rows
    first = list(islice(rows, _PROBES))
    if not first:
        raise UserError(f"{path} has a header but no rows. Add one row for each image.")
    files = _Files(path, [row.cells.get("path", "") for row in first])
    images: dict[str, _Image] = {}
    with progress("Reading the table", None) as meter:
        for part in (first, rows):
            for row in part:
                image = _parse(row, table, path)
                _add(images, files.find(row.cells["path"]), image, f"{path}, {table.unit}s")
                meter.advance()
    _check_groups(images, f"{path}, {table.unit}s")
    return _number(images, table.columns, path)


def open_table(path: Path) -> Table:
    def accept(columns: set[str]) -> bool:
        return {"path", "label"} <= columns

    text = read_text(path)
    if is_json(text, path):
        table = json_table(json_values(text, path), path, accept)
    else:
        table = delimited_table(text, path, accept)
    if table is None:
        raise UserError(
            f"Found no columns called path and label in {path}, which starts with {text.strip()[:60]!r}. A table "
            "needs a header that names those two, and may add domain, caption, split and group."
        )
    return table


def _parse(row: TableRow, table: Table, path: Path) -> _Image:
    where, cells = f"{path}, {table.unit} {row.number}", row.cells
    for column in ("path", "label", "domain", "split"):
        if column in table.columns and not cells.get(column):
            raise UserError(f"{where}, has no {column}. Fill it in, or remove the row.")
    if "\0" in cells["path"]:
        raise UserError(f"{where}: {cells['path']!r} cannot be a path.")
    split = split_named(cells["split"]) if "split" in cells else ""
    if split is None:
        raise UserError(
            f"{where}: the split {cells['split']!r} is none of train, validation and test. Use one of them."
        )
    names = (cells["label"], cells.get("domain", ONLY_DOMAIN), split, cells.get("group", ""))
    label, domain, split, group = (sys.intern(tidy(name)) for name in names)
    return _Image(row.number, label, domain, split, group.casefold(), clean_captions(row.captions, f"{where},"))


def _add(images: dict[str, _Image], file: str, image: _Image, where: str) -> None:
    """An image may have several rows, one for each caption."""
    earlier = images.setdefault(file, image)
    if earlier is image:
        return
    for column in ("label", "domain", "split", "group"):
        if (old := getattr(earlier, column)) != (new := getattr(image, column)):
            raise UserError(
                f"{where} {earlier.number} and {image.number}, give {file} the {column}s {old!r} and {new!r}. Keep one."
            )
    earlier.captions += image.captions


def _check_groups(images: dict[str, _Image], where: str) -> None:
    first: dict[str, _Image] = {}
    for image in images.values():
        if image.group and (earlier := first.setdefault(image.group, image)).split != image.split:
            raise UserError(
                f"{where} {earlier.number} and {image.number}, put the group {image.group!r} in both {earlier.split} "
                f"and {image.split}, which would leak. Give a group one split, or remove the split column."
            )


def _number(images: dict[str, _Image], columns: set[str], path: Path) -> Found:
    domain_of = unify(((image.domain, image.domain) for image in images.values()), "domain")
    class_of = unify(((domain_of[image.domain], image.label) for image in images.values()), "class")
    domains, classes = sorted(set(domain_of.values())), sorted(set(class_of.values()))
    check_class_limit(len(classes), path)
    domain_index, class_index = ({name: i for i, name in enumerate(names)} for names in (domains, classes))

    def order(file: str) -> tuple[str, ...]:
        image, (folder, _, name) = images[file], file.rpartition("/")
        return domain_of[image.domain], class_of[image.label], image.split, sys.intern(composed(folder)), composed(name)

    files = sorted(images, key=order)
    ordered = [images[file] for file in files]
    # An image without a group is a group of its own.
    groups: dict[str | int, int] = {}
    root = _common_folder(files, path)
    samples = Samples(
        path=[file[len(root) :] for file in files],
        label=[class_index[class_of[image.label]] for image in ordered],
        domain=[domain_index[domain_of[image.domain]] for image in ordered],
        split=[image.split for image in ordered] if "split" in columns else None,
        group=[groups.setdefault(image.group or image.number, len(groups)) for image in ordered]
        if any(image.group for image in ordered)
        else None,
    )
    captions = {index: image.captions for index, image in enumerate(ordered) if image.captions}
    return Found(Path(root), Listing(classes, domains, samples), captions, path)


def _common_folder(files: list[str], table: Path) -> str:
    """With its last slash. The table's own folder, if that holds every image."""
    prefix = os.path.commonprefix(files)  # noqa: RUF071 (cut back to a slash below)
    beside = table.parent.resolve().as_posix().rstrip("/") + "/"
    if "/" not in prefix:
        raise UserError(f"The images of {table} lie on several drives. Put them on one.")
    return beside if prefix.startswith(beside) else prefix[: prefix.rindex("/") + 1]


class _Files:
    """Finds the file that a path means, though it was typed on a system that ignores case or stores accents apart."""

    def __init__(self, table: Path, examples: list[str]) -> None:
        self._listings: dict[str, tuple[set[str], dict[str, str]]] = {}
        self._folders: dict[str, str] = {}
        beside = table.parent.resolve()
        for base in (beside, Path.cwd()):
            self._base = base.as_posix()
            if any(os.path.isfile(self.find(example)) for example in examples):  # noqa: PTH113 (never raises)
                if base != beside:
                    say(f"The paths in {table} start from the current folder")
                return
        self._base = beside.as_posix()

    def find(self, typed: str) -> str:
        """An absolute path with forward slashes. A file that is not there is reported later, with all the others."""
        plain = typed.replace("\\", "/")
        absolute = plain if os.path.isabs(plain) else f"{self._base}/{plain}"  # noqa: PTH117
        folder, _, name = posixpath.normpath(absolute).rpartition("/")
        if folder not in self._folders:
            real, *parts = folder.split("/")
            for part in parts:
                real = self._child(real, part)
            self._folders[folder] = real
        return self._child(self._folders[folder], name)

    def _child(self, folder: str, name: str) -> str:
        if folder not in self._listings:
            try:
                names = set(os.listdir(f"{folder}/"))  # noqa: PTH208
            except (OSError, ValueError):
                names = set()
            self._listings[folder] = names, {}
        names, alike = self._listings[folder]
        if name not in names and names and not alike:
            for other in names:  # of two that differ only in case, neither is a safe guess
                alike[_caseless(other)] = "" if _caseless(other) in alike else other
        return f"{folder}/{name if name in names else alike.get(_caseless(name)) or name}"


def _caseless(name: str) -> str:
    return composed(name).casefold()
