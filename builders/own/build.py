"""`dgcli prepare folder`: the user's own images, from a folder, an archive or a table."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from builders.fetch.archives import is_archive, remove_copy, unpack
from builders.index.folder import OWNED_MARKER
from builders.index.scan import Listing, find_root, scan
from builders.index.texts import attach_metadata, attach_neighbours, with_captions
from builders.options import Options
from builders.own.discover import is_metadata, likeliest_tables, one_dataset, open_tables, table_files
from builders.own.embedded import UNPACKED
from builders.own.locate import Locator
from builders.own.table import Found, read_tables
from dgcli.core.errors import UserError
from dgcli.core.files import file_digest
from dgcli.core.log import say, warn
from dgcli.core.messages import first_few
from dgcli.core.paths import cache_dir, data_dir, runs_dir
from dgcli.dataset.image_names import ImageNames
from dgcli.dataset.labels import is_filler
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.sheets import SUFFIXES
from dgcli.dataset.tables import Table
from dgcli.dataset.walk import entries, is_image, walk


def build(kind: str, options: Options, folder: Path) -> Dataset:
    source = options.source
    if source is None:
        raise UserError("Say where your images are: dgcli prepare folder --from PATH --name NAME")
    provenance: dict[str, Any] = {"source": str(source.resolve())}
    if source.is_file() and source.suffix.lower() not in SUFFIXES and is_archive(source):
        # Each archive has its own folder, so the images of an earlier one stay until this one has passed.
        provenance["sha256"] = digest = file_digest(source)
        source = unpack(source, folder / f"{UNPACKED}{digest[:12]}")
    found = _read(source, options, folder)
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
    if options.captions:
        return dataset
    if source.is_dir() and not found.table:
        metadata = [path for path in table_files(source, _not_images(options, source)) if path.stem == "metadata"]
        dataset = attach_metadata(dataset, metadata, options.reading)
    return dataset if dataset.captions else attach_neighbours(dataset, options.encoding)


def _read(source: Path, options: Options, folder: Path) -> Found:
    leave_out = _not_images(options, source)
    if not source.is_dir():
        if options.tables:
            raise UserError(f"With --table, --from is the folder or archive of the images, and {source} is neither.")
        return read_tables(open_tables(source, options.reading), Locator(None, leave_out), options, folder)
    if options.tables:
        tables = [table for path in options.tables for table in _named_tables(path, options)]
        return read_tables(tables, Locator(source, leave_out), options, folder)
    found = _by_layout(source, options, leave_out)
    if isinstance(found, Found):
        return found
    if not (tables := one_dataset(found)):
        raise UserError(
            f"{source} has several tables of images: {first_few([str(table.sheet) for table in found])}. "
            "Choose with --table, which can be repeated."
        )
    say(f"Taking the labels from {first_few([str(table.sheet) for table in tables])}")
    return read_tables(tables, Locator(source, leave_out), options, folder)


def _named_tables(path: Path, options: Options) -> list[Table]:
    if not path.is_dir():
        return open_tables(path, options.reading)
    if tables := likeliest_tables(table_files(path), options.reading):
        return tables
    raise UserError(f"--table {path} holds no table of paths and labels. Give --table one file, to see what it lacks.")


def _by_layout(source: Path, options: Options, leave_out: list[Path]) -> Found | list[Table]:
    """The dataset that the folders give; or, if they give no classes, the tables that came with the images."""
    files = table_files(source, leave_out)
    tables = likeliest_tables(files, options.reading)
    if tables and options.reading.columns.get("label"):
        return tables
    root = find_root(source.resolve(), leave_out)
    try:
        listing = scan(root, exact=False, leave_out=leave_out)
    except UserError as error:
        if tables:
            return tables
        hint = f" If {files[0]} holds the labels, add --table {files[0]}." if files else ""
        raise UserError(f"{error}{hint}") from None
    if not tables:
        return Found(root, listing, {})
    named = not tables[0].guessed
    no_classes = len(listing.classes) < 2 or any(map(is_filler, listing.classes))
    if no_classes or (named and listing.unwrapped):
        return tables
    in_parts = len({name.rstrip("0123456789") for name in listing.classes}) == 1  # batch1, skin_images_part_2
    if is_metadata(tables[0].sheet.path) and (in_parts or (named and len(tables) > 1)) and _overrules(tables, listing):
        return likeliest_tables(files, options.reading)  # afresh, since their rows have been read
    others = first_few([str(table.sheet) for table in tables], 3)
    warn(f"Labels come from the folders, not from {others}. To go by tables or lists, name them with --table.")
    return Found(root, listing, {})


def _overrules(metadata: list[Table], listing: Listing) -> bool:
    """Whether a table of metadata gives the images of one class folder several labels."""
    images, labels = ImageNames(listing.samples.path), dict[int, str]()
    with suppress(UserError):
        for table in metadata:
            for row in table.rows:
                path, label = row.cells.get("path", ""), row.cells.get("label", "")
                found = images.find(f"{table.sheet.path.parent.resolve()}/{path}") or images.find(path)
                if len(found) == 1 and labels.setdefault(listing.samples.label[found[0]], label) != label:
                    return True
    return False


def _not_images(options: Options, source: Path) -> list[Path]:
    """Folders that may lie among the domains without being one, as with `--from .`."""
    made = [marker.parent for marker in data_dir().glob(f"*/{OWNED_MARKER}")]
    if data_dir().is_dir() and len(made) == len(entries(data_dir())[0]):
        made.append(data_dir())
    texts = [path for path in (options.captions, options.class_texts) if path and not _has_images(path)]
    return [path for path in (*made, runs_dir(), cache_dir(), *texts) if path.resolve() != source.resolve()]


def _has_images(path: Path) -> bool:
    return path.is_dir() and any(is_image(name) for _, files in walk(path) for name in files)


def clean_up(dataset: Dataset) -> None:
    """Remove the copies of earlier archives, once the new manifest is saved."""
    root, name = dataset.root.resolve(), UNPACKED + "[0-9a-f]" * 12
    for old in (*dataset.folder.glob(name), *dataset.folder.glob(f".{name}.*")):
        if not old.is_dir():
            old.unlink()
        elif not root.is_relative_to(old.resolve()) and not old.resolve().is_relative_to(root):
            remove_copy(old)
