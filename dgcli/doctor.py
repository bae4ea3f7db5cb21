"""Checking this installation."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from dgcli.caches import caches
from dgcli.core.paths import folders
from dgcli.core.process import usable_cores
from dgcli.core.space import make_room

_LOW_DISK = 10 * 10**9


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    fix: str | None = None


def examine() -> list[Finding]:
    used = ", ".join(f"{cache.name} {cache.bytes / 1e9:.1f} GB" for cache in caches() if cache.bytes)
    return [
        Finding("python", sys.version.split()[0]),
        *_torch(),
        _java(),
        *(_folder(*folder) for folder in folders()),
        Finding("cached", used or "nothing"),
    ]


def _torch() -> list[Finding]:
    try:
        import torch
        import torchvision

        from dgcli.core import devices
    except Exception as error:  # a broken install fails in many ways, and this is the command that must say so
        return [Finding("torch", str(error), "pip install --force-reinstall torch torchvision, from one source")]
    device = devices.choose_device("auto")
    state = f"{devices.describe(device)}, {devices.fastest_precision(device)}, {usable_cores()} cores"
    fix = None
    if device.type == "cpu" and shutil.which("nvidia-smi"):
        fix = "PyTorch sees no GPU: check CUDA_VISIBLE_DEVICES, the driver, and that torch is a CUDA build"
    return [
        Finding("torch", f"{torch.__version__}, torchvision {torchvision.__version__}"),
        Finding("device", state, fix),
    ]


def _java() -> Finding:
    fix = "Only METEOR needs it: install a Java runtime (apt install default-jre-headless, or brew install openjdk)"
    try:
        done = subprocess.run(["java", "-version"], capture_output=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return Finding("java", "not found, or it does not start", fix)
    return Finding("java", next((line for line in done.stderr.splitlines() if "version" in line), "found"))


def _folder(subject: str, path: Path, variable: str) -> Finding:
    existing = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    state = f"{path.absolute()}, {free / 1e9:.0f} GB free"
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding(subject, f"{state}, not writable", f"To write there, point {variable} at another folder")
    if free < _LOW_DISK:
        return Finding(subject, state, make_room(path))
    return Finding(subject, state)
