"""The limits of a container or a Slurm job, which Linux keeps in control groups and the usual calls do not show."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def core_limit() -> int | None:
    """The quota of processor time, in cores."""
    quotas = [
        _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for folder in _groups("cpu")
    ]
    return min((math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2), default=None)


def memory_limits() -> Iterator[tuple[int, int]]:
    """The bytes that each enclosing group may use, and those that it still has free."""
    for folder in _groups("memory"):
        for limit, usage, prefix in (("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")):
            if allowed := _numbers(folder / f"memory.{limit}"):
                words = _words(folder / "memory.stat")
                counts = dict(zip(words[::2], words[1::2], strict=False))
                # Usage includes cached files, which the kernel gives up on demand.
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                used = max(sum(_numbers(folder / f"memory.{usage}")) - cached, 0)
                yield allowed[0], max(allowed[0] - used, 0)


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it, in version 1 or 2. A container may see only the top of its path."""
    for line in _read(_MEMBERSHIP).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(name.lstrip("/"))
            top = _MOUNT / controller if controllers else _MOUNT
            yield from (top / group for group in (own, *own.parents) if ".." not in group.parts)


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _words(file: Path) -> list[str]:
    return _read(file).split()


def _numbers(file: Path) -> list[int]:
    """Without `max` and -1, which mean no limit."""
    return [int(word) for word in _words(file) if word.isdecimal()]
