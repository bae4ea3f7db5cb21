"""Listing and clearing the caches."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from dgcli.core.files import Busy, locked
from dgcli.core.log import warn
from dgcli.core.names import choose
from dgcli.core.ownership import cache_entries
from dgcli.core.paths import cache_dir

CACHES = {
    "downloads": "Archives and style weights; a prepared dataset no longer needs them",
    "checks": "Which images decoded without a fault",
    "backbones": "Frozen backbones; each run keeps its own copy",
    "converted": "Frozen backbones converted for OpenVINO",
    "features": "Features of frozen backbones",
    "patches": "Patch features of frozen backbones, for explanations",
    "pilots": "What each pilot chose",
    "pixels": "Decoded images",
    "sentences": "Sentence embeddings",
    "thumbnails": "Small grey pictures, by which near copies are found",
    "copies": "The near copies in each dataset",
}


@dataclass(frozen=True)
class Cache:
    name: str
    path: Path
    bytes: int
    about: str


def caches() -> list[Cache]:
    return [Cache(name, cache_dir() / name, _disk_use(name), about) for name, about in CACHES.items()]


def _disk_use(kind: str) -> int:
    states = [file.stat() for entry, _ in cache_entries(kind) for file in (entry, *entry.rglob("*")) if file.is_file()]
    # A cache that is partly filled is a sparse file.
    return sum(min(state.st_size, 512 * getattr(state, "st_blocks", state.st_size)) for state in states)


def clear_cache(name: str) -> None:
    """Whatever another process is writing stays, and so does whatever dgcli did not make."""
    chosen = choose(name, [*CACHES, "all"], "cache")
    for kind in CACHES if chosen == "all" else [chosen]:
        for entry, lock in list(cache_entries(kind)):
            try:
                with locked(lock, str(entry), wait=False):
                    if entry.is_dir() and not entry.is_symlink():
                        shutil.rmtree(entry)
                    else:
                        entry.unlink(missing_ok=True)
            except Busy:
                warn(f"{entry} is in use, and was kept.")
