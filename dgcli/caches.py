"""Listing and clearing the caches."""

from dataclasses import dataclass
from pathlib import Path

from dgcli.core.files import Busy, locked
from dgcli.core.log import warn
from dgcli.core.names import choose
from dgcli.core.paths import cache_dir

CACHES = {
    "downloads": "Archives and style weights; a prepared dataset no longer needs them",
    "backbones": "Frozen backbones; each run keeps its own copy",
    "features": "Features of frozen backbones",
    "pixels": "Decoded images",
    "sentences": "Sentence embeddings",
}


@dataclass(frozen=True)
class Cache:
    name: str
    path: Path
    bytes: int
    about: str


def caches() -> list[Cache]:
    return [Cache(name, cache_dir() / name, _disk_use(cache_dir() / name), about) for name, about in CACHES.items()]


def _disk_use(folder: Path) -> int:
    states = [file.stat() for file in folder.rglob("*") if file.is_file()]
    # A cache that is partly filled is a sparse file.
    return sum(min(state.st_size, 512 * getattr(state, "st_blocks", state.st_size)) for state in states)


def clear_cache(name: str) -> None:
    """Locks stay, and so does whatever another process is writing."""
    chosen = choose(name, [*CACHES, "all"], "cache")
    for kind in CACHES if chosen == "all" else [chosen]:
        files = [file for file in (cache_dir() / kind).rglob("*") if file.is_file() and file.suffix != ".lock"]
        for file in files:
            guards = [lock for lock in file.parent.glob("*.lock") if file.name.lstrip(".").startswith(lock.stem)]
            try:
                with locked(guards[0] if guards else cache_dir() / "clearing.lock", str(file), wait=False):
                    file.unlink(missing_ok=True)
            except Busy:
                warn(f"{file} is in use, and was kept.")
