"""Where datasets, runs and caches live."""

import os
from pathlib import Path

import platformdirs


def _from_environment(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def data_dir() -> Path:
    return _from_environment("DGCLI_DATA", "data")


def runs_dir() -> Path:
    return _from_environment("DGCLI_RUNS", "runs")


def cache_dir() -> Path:
    return _from_environment("DGCLI_CACHE", platformdirs.user_cache_dir("dgcli"))


def usable_cores() -> int:
    """The cores this process may use, which under Slurm or in a container are fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
