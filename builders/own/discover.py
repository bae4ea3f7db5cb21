"""Opening the tables of images that the user names, and finding those that came with a folder."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import first_few
from dgcli.dataset.columns import Reading
from dgcli.dataset.labels import domain_and_split, domains_and_splits
from dgcli.dataset.sheets import SUFFIXES, Sheet, read_sheets
from dgcli.dataset.tables import Sought, Table, find_table
from dgcli.dataset.walk import entries, is_image

_DEPTH = 2
_MOST_LISTS = 100
_PLAIN = (".csv", ".tsv", ".jsonl")
_SHARD = re.compile(r"[-_]\d+-of-\d+.*")


def open_tables(path: Path, reading: Reading) -> list[Table]:
    """The table in a file; a workbook or a JSON object can hold several."""
    sheets, sought = read_sheets(path, reading.encoding), Sought("label", reading)
    labels = [{"path": name, "label": label} for name, label in sheets[0].document.items() if is_image(name)]
    for parts in (sheets, [Sheet(path, labels)], sheets[0].inner()):
        if tables := [table for sheet in parts if (table := find_table(sheet, sought))]:
            return tables
    raise UserError(
        f"Found no columns called path and label in {path}, which starts with {_start(sheets[0])!r}. Name them with "
        "--columns path=COLUMN,label=COLUMN, by number if there is no header; domain, caption, split and group can "
        "be added."
    )


def _start(sheet: Sheet) -> str:
    return (sheet.content.strip() if isinstance(sheet.content, str) else str(sheet.content[:1]))[:200]


def table_files(folder: Path, leave_out: Collection[Path] = ()) -> list[Path]:
    """Files that may be tables, at the top of a folder or a little below, without those that describe one image."""
    skipped = {path.resolve() for path in leave_out}

    def below(folder: Path, depth: int) -> Iterator[Path]:
        skipped.add(folder.resolve())
        folders, files = entries(folder)
        stems = {stem for name in files if is_image(name) for stem in (name, name.rpartition(".")[0])}
        names = [name for name in files if name.lower().endswith(SUFFIXES) and name.rpartition(".")[0] not in stems]
        # Crowds of text files hold captions or boxes, and JSON files are mostly large annotations of other kinds.
        are_lists = depth < _DEPTH and sum(name.lower().endswith(".txt") for name in names) <= _MOST_LISTS
        names = [name for name in names if not name.lower().endswith(".json" if are_lists else (".json", ".txt"))]
        yield from (folder / name for name in names if "submission" not in name.lower())
        is_wrapper = len(folders) == 1 and not depth
        for child in (folder / name for name in folders if depth < _DEPTH):
            if child.resolve() not in skipped:
                yield from below(child, 0 if is_wrapper else depth + 1)

    return [path for path in below(folder, 0) if path.resolve() not in skipped]


def is_metadata(path: Path) -> bool:
    return "metadata" in path.stem.lower()


def likeliest_tables(files: list[Path], reading: Reading) -> list[Table]:
    """Of the files that list images and labels, those that say so most plainly and lie nearest the top."""
    ranked: dict[tuple[bool, int, bool], list[Table]] = {}
    for path in files:
        with suppress(UserError):
            for table in open_tables(path, reading):
                rank = table.guessed, len(path.parts), path.suffix.lower() not in _PLAIN
                ranked.setdefault(rank, []).append(table)
    return ranked[min(ranked)] if ranked else []


def one_dataset(tables: list[Table]) -> list[Table]:
    """The tables of a folder that plainly belong together; none, if they may be alternatives."""
    names = _names(tables)
    if len(set(names)) == 1:
        return tables
    of_splits = [table for table, name in zip(tables, names, strict=True) if domain_and_split(name)[1]]
    if of_splits and (others := [str(table.sheet) for table in tables if table not in of_splits]):
        warn(f"Not reading {first_few(others)}, whose names give no split. --table chooses the tables.")
    alike = len({table.sheet.path.name for table in tables}) == 1 or not any(table.has_header for table in tables)
    return of_splits or (tables if alike else [])


def _names(tables: list[Table]) -> list[str]:
    paths = [table.sheet.path.absolute() for table in tables]
    top = os.path.commonpath(paths)
    stems = ["" if str(path) == top else path.with_suffix("").relative_to(top).as_posix() for path in paths]
    return [f"{_SHARD.sub('', stem)}/{table.sheet.name}" for stem, table in zip(stems, tables, strict=True)]


def named_parts(tables: list[Table]) -> list[tuple[str, str]]:
    """The domain and the split that each table's name gives, where several tables differ in them."""
    names = _names(tables)
    read = domains_and_splits(set(names))
    domains, splits = ([read[name][side] for name in names] for side in (0, 1))
    domains = domains if all(domains) else [""] * len(tables)
    splits = splits if len(set(splits)) > 1 else [""] * len(tables)
    for table, *parts in zip(tables, domains, splits, strict=True):
        given = [
            f"{c} {name}" for c, name in zip(("domain", "split"), parts, strict=True) if name and c not in table.columns
        ]
        if given:
            say(f"Going by its name, {table.sheet} has the {' and the '.join(given)}")
    return list(zip(domains, splits, strict=True))
