"""`dgcli prepare iwildcam`, `camelyon17`, `rxrx1` and `fmow`."""

import sys
import tomllib
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Any

from builders.catalogue import BUILDERS
from builders.fetch.archives import unpack
from builders.fetch.download import fetch, origin, with_urls
from builders.fetch.published import (
    compare_counts,
    find_folder,
    images_folder,
    local_copy,
    remove_other_copies,
    source_from,
)
from builders.options import Options
from builders.wilds.metadata import read_rows
from builders.wilds.readers import READERS, Entry, Reader
from dgcli.core.errors import UserError
from dgcli.core.messages import first_few
from dgcli.core.progress import progress
from dgcli.dataset.manifest import Dataset, Samples

_WILDS = "Koh et al., WILDS: A Benchmark of in-the-Wild Distribution Shifts, ICML 2021"


def facts_of(kind: str) -> dict[str, Any]:
    return tomllib.loads(files("builders.wilds").joinpath("sources.toml").read_text(encoding="utf-8"))[kind]


def build(kind: str, options: Options, folder: Path) -> Dataset:
    facts, reader, label = facts_of(kind), READERS[kind], BUILDERS[kind].label
    given, root = _obtain(kind, facts, options, folder)
    classes = _classes(kind, facts["classes"], root)
    entries = _read(reader, root, classes)
    counts = Counter(entry.split for entry in entries)
    if missing := [split for split in ("train", "val", "test") if not counts[split]]:
        raise UserError(
            f"{root / reader.layout[0]} has no rows for {first_few(missing)}. Restore it from the WILDS archive."
        )
    groups = {group: index for index, group in enumerate(sorted({entry.group for entry in entries}))}
    return Dataset(
        name=folder.name,
        kind=kind,
        folder=folder,
        root=root.absolute(),
        classes=classes,
        domains=[f"{reader.group_prefix}{group}" for group in groups],
        samples=Samples(
            path=[entry.path for entry in entries],
            label=[entry.label for entry in entries],
            domain=[groups[entry.group] for entry in entries],
            split=[sys.intern(entry.split) for entry in entries],
            extra={reader.extra: [sys.intern(entry.extra) for entry in entries]} if reader.extra else {},
        ),
        protocol="wilds",
        decoding="domainbed",
        variant=compare_counts(label, counts, facts["counts"]),
        provenance={
            "credit": f"{facts['credit']}. Splits: {_WILDS}",
            "sources": [origin(given)],
            "release": facts["folder"],
            "published_counts": facts["counts"],
        },
    )


def clean_up(dataset: Dataset) -> None:
    remove_other_copies(dataset)


def _obtain(kind: str, facts: dict[str, Any], options: Options, folder: Path) -> tuple[Path, Path]:
    """The archive or folder that was given or downloaded, and the folder in it that holds the metadata."""
    metadata, images = READERS[kind].layout

    def is_root(candidate: Path) -> bool:
        return (candidate / metadata).is_file() and (candidate / images).is_dir()

    given = local_copy(options, facts["folder"], is_root)
    given = given or fetch(with_urls([source_from(facts["archive"])], options.urls)[0])
    top = given if given.is_dir() else unpack(given, images_folder(folder, [given]))
    root = find_folder(top, is_root, facts["folder"])
    if root is None:
        raise UserError(
            f"{given} does not hold {BUILDERS[kind].label}: no folder in it has {metadata} beside {images}/. "
            f"Give --from the WILDS archive, or the folder {facts['folder']} that it was unpacked into."
        )
    releases = sorted(path.name for path in root.glob("RELEASE_v*.txt"))
    if releases and f"RELEASE_{facts['folder'].rpartition('_')[2]}.txt" not in releases:
        raise UserError(
            f"{root} is marked {first_few(releases)}, but the official splits are of {facts['folder']}. "
            "Get that release."
        )
    return given, root


def _classes(kind: str, published: list[str] | int, root: Path) -> list[str]:
    """All the published classes, present or not, so that a label is always WILDS's own index."""
    if isinstance(published, list):
        return published
    names = [f"{READERS[kind].class_prefix}{label}" for label in range(published)]
    if kind == "iwildcam" and (root / "categories.csv").is_file():
        for row in read_rows(root / "categories.csv", "y", "name"):
            # Species that no split shows are listed under a number past the last label.
            if (label := row.number("y")) < published and (name := row.cells["name"]):
                names[label] = f"{name} ({label})" if name in names else name
    return names


def _read(reader: Reader, root: Path, classes: list[str]) -> list[Entry]:
    entries = []
    with progress(f"Reading {reader.layout[0]}", None) as meter:
        for entry in reader.entries(root, classes):
            entries.append(entry)
            meter.advance()
    return entries
