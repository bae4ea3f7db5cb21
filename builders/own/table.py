"""Tables of path and label, and optionally domain, caption, split and group, as one dataset."""

import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from builders.index.scan import Listing
from builders.options import Options
from builders.own.discover import named_parts
from builders.own.embedded import unpack_images
from builders.own.locate import Locator
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.core.progress import progress
from dgcli.dataset.captions import clean_captions
from dgcli.dataset.labels import (
    MISSING,
    ONLY_DOMAIN,
    check_class_limit,
    composed,
    domain_and_split,
    normalized,
    split_named,
    tidy,
    unify,
    whole_number,
)
from dgcli.dataset.manifest import Samples
from dgcli.dataset.tables import Table, TableRow

_PROBES = 100


class Found(NamedTuple):
    root: Path
    listing: Listing
    captions: dict[int, list[str]]
    table: Path | None = None


@dataclass(slots=True)
class _Row:
    table: Table
    number: int
    file: str
    label: str
    domain: str
    split: str
    group: str
    captions: list[str]

    def folder(self, level: int) -> str:
        """The name of the image's folder, at level 1, or of one above it."""
        return tidy(f"//{self.file}".rsplit("/", level + 1)[1])


def read_tables(tables: list[Table], locator: Locator, options: Options, folder: Path) -> Found:
    """The images of the tables, in the order that the same images in folders would have."""
    rows: list[_Row] = []
    for table, (domain, split) in zip(tables, named_parts(tables), strict=True):
        rows += _read(table, {"domain": domain, "split": split}, locator, options, folder)
    locator.report_unlisted({row.file for row in rows})
    if not any(table.has_header for table in tables):
        _name_by_folders(rows)
    rows = _without_missing(rows, options.reading.literal)
    if not rows:
        raise UserError(f"No row of {tables[0].sheet} has a label. Check the column, or name another with --columns.")
    for column in ("label", "group"):
        _merge_numbers(rows, column, options.reading.literal)
    _check_same_columns(rows)
    images: dict[str, _Row] = {}
    for row in _without_whole_domain_tests(rows) if len(tables) > 1 else rows:
        _add(images, row)
    _check_groups(images)
    return _number(images, tables[0].sheet.path)


def _read(table: Table, named: dict[str, str], locator: Locator, options: Options, folder: Path) -> list[_Row]:
    path = table.sheet.path
    if table.ignored:
        say(f"Not using the columns {first_few(table.ignored, 10)} of {table.sheet}; --columns can give them a role")
    rows = []
    with progress("Reading the table", None) as meter:
        for cells in table.rows:
            rows.append(_parse(cells, table, named, options.skip_bad))
            meter.advance()
    if not rows:
        raise UserError(f"{table.sheet} has a header but no rows. Add one row for each image.")
    check_class_limit(len(set(map(normalized, {row.label for row in rows} - MISSING))), table.sheet)
    embedded = unpack_images(path, folder) if path.suffix.lower() == ".parquet" else {}
    if not embedded:
        locator.start(path, [row.file for row in rows[:_PROBES]])
    usual_split = domain_and_split(path.stem)[1]
    for row in rows:
        try:
            row.file = embedded.get(row.number) or locator.find(
                row.file, row.split or usual_split, (row.domain, row.label)
            )
        except UserError as error:
            raise UserError(f"{table.where(row.number)}: {error}") from None
    return rows


def _parse(row: TableRow, table: Table, named: dict[str, str], skip_bad: bool) -> _Row:
    where, cells = table.where(row.number), named | row.cells
    split = split_named(cells["split"]) if cells["split"] else ""
    for column in ("path", "domain", "split", *(() if skip_bad or split == "test" else ("label",))):
        if column in table.columns and not cells.get(column):
            remedy = "remove the row, or add --skip-bad" if column == "label" else "or remove the row"
            raise UserError(f"{where}, has no {column}. Fill it in, {remedy}.")
    if "\0" in cells["path"]:
        raise UserError(f"{where}: {cells['path']!r} cannot be a path.")
    if split is None:
        raise UserError(
            f"{where}: the split {cells['split']!r} is none of train, validation and test. Use one of them, or "
            "ignore the column with --columns split=."
        )
    names = (cells.get("label", ""), cells["domain"], split, cells.get("group", ""))
    label, domain, split, group = (sys.intern(tidy(name)) for name in names)
    return _Row(
        table, row.number, cells["path"], label, domain, split, group, clean_captions(row.captions, f"{where},")
    )


def _name_by_folders(rows: list[_Row]) -> None:
    """Published lists number the classes. Their names, and often the domains, are in the paths."""
    triples = {(id(row.table), row.label or row.folder(1), row.folder(1)) for row in rows}
    one_to_one = len(triples) == len({triple[:2] for triple in triples}) == len({triple[::2] for triple in triples})
    if not one_to_one or not all(not row.label or whole_number(row.label).isdigit() for row in rows):
        return
    say("Naming the classes after the folders of their images")
    pairs = {(row.folder(2), row.folder(1)) for row in rows}
    domains = {above: domain_and_split(above) for above, _ in pairs}
    are_domains = len(pairs) > len({name for _, name in pairs}) and all(d and not s for d, s in domains.values())
    for row in rows:
        row.label = sys.intern(row.folder(1))
        if are_domains and "domain" not in row.table.columns:
            row.domain = sys.intern(row.folder(2))


def _without_missing(rows: list[_Row], literal: set[str]) -> list[_Row]:
    """A class or a group is really called `NA` if --literal says so, or if its images lie in a folder of that name."""
    missing = MISSING - literal - {row.label for row in rows if row.label in MISSING and row.label == row.folder(1)}
    remedy = "If that is a real name, add --literal {}."
    if unlabelled := [row for row in rows if not row.label or row.label in missing]:
        values = sorted({row.label for row in unlabelled} - {""})
        warn(
            f"Left out {counted(len(unlabelled), 'image')} whose label is missing ({first_few(values) or 'blank'}), "
            f"the first in {unlabelled[0].table.where(unlabelled[0].number)}. "
            + (remedy.format(values[0]) if values else "")
        )
    no_group = (MISSING | {"None"}) - literal
    if ungrouped := Counter(row.group for row in rows if row.group in no_group):
        warn(
            f"The group of {counted(ungrouped.total(), 'image')} is missing ({first_few(ungrouped)}), so each stands "
            f"alone. {remedy.format(min(ungrouped))}"
        )
    if domains := {row.domain for row in rows} & missing:
        warn(f"Taking {first_few(domains)} as the name of a domain. If it is a missing value, remove those rows.")
    for row in rows:
        row.group = "" if row.group in no_group else row.group.casefold()
    return [row for row in rows if row.label and row.label not in missing]


def _merge_numbers(rows: list[_Row], column: str, literal: set[str]) -> None:
    """`1`, `1.0` and `01` are one, unless --literal names one of them or they have folders of their own."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in sorted({getattr(row, column) for row in rows}, key=lambda name: (len(name), name)):
        alike[whole_number(name)].append(name)
    mixed = [names for names in alike.values() if len(names) > 1 and literal.isdisjoint(names)]
    folders = {row.folder(1) for row in rows if getattr(row, column) == row.folder(1)} if mixed else set()
    if mixed := [names for names in mixed if len(folders.intersection(names)) < 2]:
        say(
            f"Taking these as one {column} each: {first_few([' / '.join(names) for names in mixed])}. "
            f"If they differ, add --literal {mixed[0][1]}."
        )
        merged = {name: min(folders.intersection(names), default=names[0]) for names in mixed for name in names}
        for row in rows:
            setattr(row, column, merged.get(getattr(row, column), getattr(row, column)))


def _check_same_columns(rows: list[_Row]) -> None:
    for column in ("domain", "split"):
        example = {bool(getattr(row, column)): row.table.sheet for row in rows}
        if len(example) > 1:
            raise UserError(
                f"{example[True]} gives a {column} and {example[False]} does not. Give it one, in a column or in its "
                "name, or choose the tables with --table."
            )


def _without_whole_domain_tests(rows: list[_Row]) -> list[_Row]:
    """PACS's test list of a domain is its other lists together: what to score when that domain is the target."""
    files: dict[tuple[str, bool], set[str]] = defaultdict(set)
    for row in rows:
        files[row.domain, row.split == "test"].add(row.file)
    whole = sorted(domain for domain, test in files if test and files[domain, True] == files.get((domain, False)))
    if whole:
        say("Leaving out the test lists that repeat the other lists of their domain, since a target is tested whole")
    return [row for row in rows if row.split != "test" or row.domain not in whole]


def _both(first: _Row, second: _Row) -> str:
    if first.table is not second.table:
        return f"{first.table.where(first.number)} and {second.table.where(second.number)}"
    return f"{first.table.where(first.number).rpartition(' ')[0]}s {first.number} and {second.number}"


def _add(images: dict[str, _Row], row: _Row) -> None:
    """An image may have several rows, one for each caption."""
    row.domain = row.domain or ONLY_DOMAIN
    earlier = images.setdefault(row.file, row)
    if earlier is row:
        return
    for column in ("label", "domain", "split", "group"):
        if (old := getattr(earlier, column)) != (new := getattr(row, column)):
            raise UserError(f"{_both(earlier, row)}, give {row.file} the {column}s {old!r} and {new!r}. Keep one.")
    earlier.captions += row.captions


def _check_groups(images: dict[str, _Row]) -> None:
    first: dict[str, _Row] = {}
    for image in images.values():
        if image.group and (earlier := first.setdefault(image.group, image)).split != image.split:
            raise UserError(
                f"{_both(earlier, image)}, put the group {image.group!r} in both {earlier.split} "
                f"and {image.split}, which would leak. Give a group one split, or remove the split column."
            )


def _number(images: dict[str, _Row], path: Path) -> Found:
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
        split=[image.split for image in ordered] if ordered[0].split else None,
        group=[groups.setdefault(image.group or index, len(groups)) for index, image in enumerate(ordered)]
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
