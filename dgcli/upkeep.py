"""The state of this installation and of its caches."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from builders.base.files import Busy, locked
from builders.base.names import choose
from builders.base.places import cache_dir, data_dir, runs_dir, usable_cores
from builders.base.progress import warn

CACHES = {
    "downloads": "Archives and style weights; a prepared dataset no longer needs them",
    "backbones": "Frozen backbones; each run keeps its own copy",
    "features": "Features of frozen backbones",
    "pixels": "Decoded images",
    "sentences": "Sentence embeddings",
}

_LOW_DISK = 10 * 10**9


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


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    mend: str | None = None


def examine() -> list[Finding]:
    places = {
        "datasets": (data_dir(), "DGCLI_DATA"),
        "runs": (runs_dir(), "DGCLI_RUNS"),
        "cache": (cache_dir(), "DGCLI_CACHE"),
    }
    used = ", ".join(f"{cache.name} {cache.bytes / 1e9:.1f} GB" for cache in caches() if cache.bytes)
    return [
        Finding("python", sys.version.split()[0]),
        *_torch(),
        _java(),
        *(_place(subject, path, variable) for subject, (path, variable) in places.items()),
        Finding("cached", used or "nothing"),
    ]


def _torch() -> list[Finding]:
    try:
        import torch
        import torchvision

        from dgcli.models import devices
    except Exception as error:  # a broken install fails in many ways, and this is the command that must say so
        return [Finding("torch", str(error), "pip install --force-reinstall torch torchvision, from one source")]
    device = devices.choose_device("auto")
    state = f"{devices.describe(device)}, {devices.fastest_precision(device)}, {usable_cores()} cores"
    mend = None
    if device.type == "cpu" and shutil.which("nvidia-smi"):
        mend = "PyTorch sees no card: check CUDA_VISIBLE_DEVICES, the driver, and that torch is a CUDA build"
    return [
        Finding("torch", f"{torch.__version__}, torchvision {torchvision.__version__}"),
        Finding("device", state, mend),
    ]


def _java() -> Finding:
    mend = "Only METEOR needs it: install a Java runtime (apt install default-jre-headless, or brew install openjdk)"
    try:
        done = subprocess.run(["java", "-version"], capture_output=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return Finding("java", "not found, or it does not start", mend)
    return Finding("java", next((line for line in done.stderr.splitlines() if "version" in line), "found"))


def _place(subject: str, path: Path, variable: str) -> Finding:
    existing = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    state = f"{path.absolute()}, {free / 1e9:.0f} GB free"
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding(subject, f"{state}, not writable", f"To write there, point {variable} at another folder")
    if free < _LOW_DISK:
        return Finding(subject, state, f"Free some space (dgcli cache --clear all), or point {variable} elsewhere")
    return Finding(subject, state)
