"""Finding the runs under some folders. One that cannot be read is named, and the rest are read."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.progress import progress
from dgcli.report.load.differences import separate
from dgcli.report.load.domainbed import RECORDS, read_records
from dgcli.report.load.entries import Entry, Problem
from dgcli.report.load.own_runs import read_run
from dgcli.runs.folder import RECORD, RunFolder
from dgcli.runs.plan import PLAN, read_plan


@dataclass
class Found:
    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    planned: list[Path] = field(default_factory=list)
    """The folders that sweeps mean to fill."""


def read_folders(folders: Sequence[Path], selection: str) -> Found:
    found = Found()
    files = list(_files(folders, found.problems))
    with progress("Reading runs", len(files)) as meter:
        for file in files:
            try:
                _read(file, selection, found)
            except UserError as error:
                found.problems.append(Problem("damaged", str(file.parent), str(error)))
            except OSError as error:
                found.problems.append(_unreadable(error))
            meter.advance()
    separate(found.entries)
    return found


def _read(file: Path, selection: str, found: Found) -> None:
    if file.name == RECORD:
        found.entries.append(read_run(RunFolder(file.parent), selection))
    elif file.name == PLAN:
        found.planned += [file.parent / job for job in read_plan(file.parent).jobs]
    elif entries := read_records(file):
        found.entries += entries
    else:
        found.problems.append(Problem("unfinished", str(file.parent), f"{file.name} holds no whole record."))


def _unreadable(error: OSError) -> Problem:
    return Problem("damaged", str(error.filename), f"Cannot read it: {error.strerror}. Check its permissions.")


def _files(folders: Sequence[Path], problems: list[Problem]) -> Iterator[Path]:
    visited: set[str] = set()
    for folder in folders:
        if folder.is_dir():
            yield from _walk(folder, visited, problems)
        elif not folder.exists():
            raise UserError(f"There is no folder {folder}. Name a folder of runs, or run `dgcli train` first.")
        elif folder.name == RECORD or folder.suffix == ".jsonl":
            run = RunFolder(folder.parent)
            yield run.record_file if run.record_file.exists() else folder
        else:
            raise UserError(f"{folder} is a file. Name the folder that holds the runs.")


def _walk(top: Path, visited: set[str], problems: list[Problem]) -> Iterator[Path]:
    """Follows links, and enters no folder twice however it is reached."""
    for name, inner, files in os.walk(top, onerror=lambda error: problems.append(_unreadable(error)), followlinks=True):
        if (real := os.path.realpath(name)) in visited:
            inner.clear()
            continue
        visited.add(real)
        inner[:] = sorted(child for child in inner if not child.startswith(".") and child != "__MACOSX")
        if PLAN in files:
            yield Path(name, PLAN)
        # A result and a log without their record are a damaged run, which reading it will say.
        if RECORD in files or {"result.json", "log.jsonl"} <= set(files):
            yield Path(name, RECORD)
        elif RECORDS in files:
            yield Path(name, RECORDS)
