"""The host's memory, of which a container or a Slurm job has only a part."""

import psutil

from dgcli.core import cgroups


def usable_memory() -> int:
    return min([psutil.virtual_memory().total, *(allowed for allowed, _ in cgroups.memory_limits())])


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(free for _, free in cgroups.memory_limits())])
