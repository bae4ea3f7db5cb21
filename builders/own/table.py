"""Reads tables of path and label, and optionally domain, caption, split and group, as one dataset."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from builders.index.scan import Listing, number_names
from builders.options import Options
from builders.own.discover import columns_from_names
from builders.own.embedded import unpack_images
from builders.own.locate import Locator
from builders.own.rows import Row, locations, read_rows
from builders.own.spellings import handle_missing_values, merge_spellings
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.dataset.labels import ONLY_DOMAIN, check_class_limit, composed, domain_and_split, unify, whole_number
from dgcli.dataset.manifest import Samples
from dgcli.dataset.tables import Table


class LabelledImages(NamedTuple):
    """The user's images, with the labels and captions that their folders or tables give."""

    root: Path
    listing: Listing
    captions: dict[int, list[str]]
    """Keyed by sample index."""
    table: Path | None = None
    """The first table, if the labels came from tables."""
    metadata: Sequence[Path] = ()
    """The files that may give captions to images whose labels came from folders."""


def read_tables(tables: list[Table], locator: Locator, options: Options, folder: Path) -> LabelledImages:
    """Reads the tables as one dataset, in the order that the same images would have in folders.

    `folder` is the dataset's own folder, into which the images inside a Parquet file are unpacked.
    """
    rows: list[Row] = []
    for table, defaults in zip(tables, columns_from_names(tables), strict=True):
        table_rows = read_rows(table, defaults, options.skip_bad)
        _locate_files(table, table_rows, locator, folder)
        rows += table_rows
    locator.report_unlisted({row.file for row in rows})

    if not any(table.has_header for table in tables) and _labels_number_the_folders(rows):
        _name_after_folders(rows)
    literal = options.reading.literal
    rows = handle_missing_values(rows, literal)
    if not rows and tables[0].tool:
        raise UserError(f"{tables[0].sheet} labels no image. Export it again, in a format that keeps the images' tags.")
    if not rows:
        raise UserError(f"No row of {tables[0].sheet} has a label. Check the column, or name another with --columns.")
    merge_spellings(rows, literal)
    _check_same_columns(rows)
    if len(tables) > 1:
        rows = _drop_repeated_test_lists(rows)

    if options.skip_bad:
        rows = _drop_images_with_several_labels(rows)
    images = _merge_rows_of_one_image(rows)
    _check_groups_stay_in_one_split(images)
    return _index_images(images, tables[0].sheet.path)


def _locate_files(table: Table, rows: list[Row], locator: Locator, folder: Path) -> None:
    """Replaces each row's `file` with the absolute path of its image."""
    path = table.sheet.path
    embedded = unpack_images(path, folder) if path.suffix.lower() == ".parquet" else {}
    if not embedded:
        locator.start(path, {row.file for row in rows})
    _, table_split = domain_and_split(path.stem)
    for row in rows:
        if row.number in embedded:
            row.file = embedded[row.number]
            continue
        try:
            row.file = locator.find(row.file, split=row.split or table_split, domain=row.domain, label=row.label)
        except UserError as error:
            raise UserError(f"{row.location}: {error}") from None


def _labels_number_the_folders(rows: list[Row]) -> bool:
    """Returns whether the labels are absent, or are numbers that match the images' folders one to one in each table."""
    if any(row.label and not whole_number(row.label).isdigit() for row in rows):
        return False
    pairings = {(id(row.table), row.label or row.folder_name(), row.folder_name()) for row in rows}
    labels = {(table, label) for table, label, _ in pairings}
    folders = {(table, folder) for table, _, folder in pairings}
    return len(pairings) == len(labels) == len(folders)


def _name_after_folders(rows: list[Row]) -> None:
    """Takes the classes' names, and often the domains, from the paths. Published lists only number the classes."""
    say("Naming the classes after the folders of their images")
    class_folders = {(row.folder_name(levels_up=2), row.folder_name()) for row in rows}
    parents = {parent for parent, _ in class_folders}
    classes = {name for _, name in class_folders}
    parents_share_classes = len(class_folders) > len(classes)
    parents_name_domains = all(domain and not split for domain, split in map(domain_and_split, parents))
    for row in rows:
        row.label = sys.intern(row.folder_name())
        if parents_share_classes and parents_name_domains and "domain" not in row.table.columns:
            row.domain = sys.intern(row.folder_name(levels_up=2))


def _check_same_columns(rows: list[Row]) -> None:
    """Refuses tables of which only some give a domain, or only some a split."""
    for column in ("domain", "split"):
        sheet_by_presence = {bool(getattr(row, column)): row.table.sheet for row in rows}
        if len(sheet_by_presence) > 1:
            raise UserError(
                f"{sheet_by_presence[True]} gives a {column} and {sheet_by_presence[False]} does not. Give it one, in "
                "a column or in its name, or choose the tables with --table."
            )


def _drop_repeated_test_lists(rows: list[Row]) -> list[Row]:
    """Drops a domain's test rows if they repeat all its other rows.

    PACS is published this way: a domain's test list is what to score when that domain is the target.
    """
    test_files: dict[str, set[str]] = defaultdict(set)
    other_files: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        files = test_files if row.split == "test" else other_files
        files[row.domain].add(row.file)
    repeated = {domain for domain, files in test_files.items() if files == other_files[domain]}
    if repeated:
        say("Leaving out the test lists that repeat the other lists of their domain, since a target is tested whole")
    return [row for row in rows if row.split != "test" or row.domain not in repeated]


def _drop_images_with_several_labels(rows: list[Row]) -> list[Row]:
    label_counts = Counter(file for file, _ in {(row.file, row.label) for row in rows})
    dropped = sorted(file for file, count in label_counts.items() if count > 1)
    if len(dropped) == len(label_counts):
        raise UserError(f"Every image of {rows[0].table.sheet} has several labels, but dgcli needs one for each.")
    if dropped:
        warn(f"Left out {counted(len(dropped), 'image')} with several labels: {first_few(dropped, 3)}")
    return [row for row in rows if label_counts[row.file] == 1]


def _merge_rows_of_one_image(rows: list[Row]) -> list[Row]:
    """Returns one row for each image. A table may have several, one for each caption, if they agree otherwise."""
    images: dict[str, Row] = {}
    for row in rows:
        row.domain = row.domain or ONLY_DOMAIN
        first = images.setdefault(row.file, row)
        if first is row:
            continue
        for column in ("label", "domain", "split", "group"):
            first_value = getattr(first, column)
            value = getattr(row, column)
            if value != first_value:
                remedy = "Keep one, or add --skip-bad to leave such images out." if column == "label" else "Keep one."
                raise UserError(
                    f"{locations(first, row)}: {row.file} has the {column}s {first_value!r} and {value!r}. {remedy}"
                )
        first.captions += row.captions
    return list(images.values())


def _check_groups_stay_in_one_split(images: list[Row]) -> None:
    first_of_group: dict[str, Row] = {}
    for image in images:
        if not image.group:
            continue
        first = first_of_group.setdefault(image.group, image)
        if first.split != image.split:
            raise UserError(
                f"{locations(first, image)}, put the group {image.group!r} in both {first.split} "
                f"and {image.split}, which would leak. Give a group one split, or remove the split column."
            )


def _index_images(images: list[Row], table: Path) -> LabelledImages:
    """Numbers the domains, classes and groups, and sorts the images by domain, class, split and path."""
    domain_of = unify(((image.domain, image.domain) for image in images), "domain")
    class_of = unify(((domain_of[image.domain], image.label) for image in images), "class")
    domains, domain_index = number_names(domain_of)
    classes, class_index = number_names(class_of)
    check_class_limit(len(classes), table)

    def sort_key(image: Row) -> tuple[int, int, str, str, str]:
        folder, _, name = image.file.rpartition("/")
        folder = sys.intern(composed(folder))
        return domain_index[image.domain], class_index[image.label], image.split, folder, composed(name)

    images = sorted(images, key=sort_key)
    root = _common_folder([image.file for image in images], table)
    samples = Samples(
        path=[image.file.removeprefix(root) for image in images],
        label=[class_index[image.label] for image in images],
        domain=[domain_index[image.domain] for image in images],
        split=[image.split for image in images] if images[0].split else None,
        group=_number_groups(images),
    )
    captions = {index: image.captions for index, image in enumerate(images) if image.captions}
    return LabelledImages(Path(root), Listing(classes, domains, samples), captions, table)


def _number_groups(images: list[Row]) -> list[int] | None:
    """Numbers the groups in order of appearance, if there are any. An image without one is a group of its own."""
    if not any(image.group for image in images):
        return None
    numbers: dict[str | int, int] = {}
    return [numbers.setdefault(image.group or index, len(numbers)) for index, image in enumerate(images)]


def _common_folder(files: list[str], table: Path) -> str:
    """Returns a folder that holds all the files, with a trailing slash: the table's own, or else the deepest."""
    prefix = os.path.commonprefix(files)  # noqa: RUF071 (cut back to a slash below)
    if "/" not in prefix:
        raise UserError(f"The images of {table} lie on several drives. Put them on one.")
    table_folder = table.parent.resolve().as_posix().rstrip("/") + "/"
    if prefix.startswith(table_folder):
        return table_folder
    return prefix[: prefix.rindex("/") + 1]
