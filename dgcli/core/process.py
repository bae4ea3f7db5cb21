"""The process: its cores, and the allocator of one that dgcli owns."""

import ctypes
import os
import sys

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def usable_cores() -> int:
    """The cores this process may use, which under Slurm or in a container are fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every training step would then fault their pages in again.

    It cannot be undone, so only the command line and sweep workers call it.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
