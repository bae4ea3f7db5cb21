"""`dgcli prepare folder`: the user's own images, from a folder, an archive or a table."""

from pathlib import Path
from typing import Any

from builders.fetch.archives import is_archive, remove_copy, unpack
from builders.index.folder import OURS
from builders.index.scan import find_root, scan
from builders.index.texts import attach_neighbours, with_captions
from builders.options import Options
from builders.own.table import Found, open_table, read_table
from dgcli.core.errors import UserError
from dgcli.core.files import file_digest
from dgcli.core.log import say, warn
from dgcli.core.paths import cache_dir, data_dir, runs_dir
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.tables import SUFFIXES
from dgcli.dataset.walk import entries, is_image, walk

_UNPACKED = "unpacked-"
_WRAPPERS = 5


def build(kind: str, options: Options, folder: Path) -> Dataset:
    source = options.source
    if source is None:
        raise UserError("Say where your images are: dgcli prepare folder --from PATH --name NAME")
    provenance: dict[str, Any] = {"source": str(source.resolve())}
    if source.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{source} is a spreadsheet. Save it as CSV UTF-8, and give that file to --from.")
    if source.is_file() and source.suffix.lower() not in SUFFIXES and is_archive(source):
        # Each archive has its own folder, so the images of an earlier one stay until this one has passed.
        provenance["sha256"] = digest = file_digest(source)
        source = unpack(source, folder / f"{_UNPACKED}{digest[:12]}")
    found = _read_folder(source, options) if source.is_dir() else read_table(source)
    if found.table:
        provenance["table"] = found.table.name
    listing = found.listing
    dataset = Dataset(
        name=folder.name,
        kind=kind,
        folder=folder,
        root=found.root,
        classes=listing.classes,
        domains=listing.domains,
        samples=listing.samples,
        protocol="given" if listing.samples.split else "random",
        provenance=provenance,
    )
    if found.captions:
        return with_captions(dataset, found.captions)
    return dataset if options.captions else attach_neighbours(dataset)


def _read_folder(source: Path, options: Options) -> Found:
    """By its layout; or, if that gives no classes, by the one table that came with the images."""
    leave_out = _not_images(options, source)
    root = find_root(source.resolve(), leave_out)
    tables = [table for table in _tables_in(source) if not (options.captions and table.samefile(options.captions))]
    try:
        listing = scan(root, exact=False, leave_out=leave_out)
    except UserError as error:
        if len(tables) > 1:
            raise UserError(
                f"{error} To use one of the tables there, give it to --from, such as {tables[0]}."
            ) from None
        if not tables:
            raise
        say(f"The folders do not give classes and domains, so reading the table {tables[0]}")
        return read_table(tables[0])
    if tables and len(listing.classes) < 2:
        say(f"The images are in one folder, so reading the table {tables[0]}")
        return read_table(tables[0])
    if tables:
        warn(f"Labels come from the folders, not from {tables[0]}. To use that table, give it to --from.")
    return Found(root, listing, {})


def _tables_in(folder: Path) -> list[Path]:
    """The tables of images at the top of a folder, or just inside its wrappers."""
    for _ in range(_WRAPPERS):
        folders, files = entries(folder)
        tables = [folder / name for name in files if name.lower().endswith((".csv", ".tsv", ".jsonl"))]
        if tables or len(folders) != 1:
            break
        folder /= folders[0]
    return list(filter(_lists_images, tables))


def _lists_images(path: Path) -> bool:
    try:
        open_table(path)
    except UserError:
        return False
    return True


def _not_images(options: Options, source: Path) -> list[Path]:
    """Folders that may lie among the domains without being one, as with `--from .`."""
    made = [marker.parent for marker in data_dir().glob(f"*/{OURS}")]
    if data_dir().is_dir() and len(made) == len(entries(data_dir())[0]):
        made.append(data_dir())
    texts = [path for path in (options.captions, options.class_texts) if path and not _has_images(path)]
    return [path for path in (*made, runs_dir(), cache_dir(), *texts) if path.resolve() != source.resolve()]


def _has_images(path: Path) -> bool:
    return path.is_dir() and any(is_image(name) for _, files in walk(path) for name in files)


def clean_up(dataset: Dataset) -> None:
    """Remove the copies of earlier archives, once the new manifest is saved."""
    root, name = dataset.root.resolve(), _UNPACKED + "[0-9a-f]" * 12
    for old in (*dataset.folder.glob(name), *dataset.folder.glob(f".{name}.*")):
        if not old.is_dir():
            old.unlink()
        elif not root.is_relative_to(old.resolve()) and not old.resolve().is_relative_to(root):
            remove_copy(old)
