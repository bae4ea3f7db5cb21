"""Where and how a request is carried out. None of it changes the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dgcli.runs.records import Purpose


@dataclass(frozen=True)
class Launch:
    out: Path | None = None
    device: str = "auto"
    workers: int | None = None
    on_progress: Callable[[int, int], object] | None = None
    restart: bool = False
    log: Sequence[str] = ()
    devices: int = 1
    purpose: Purpose = "result"
    earlier_preset: Mapping[str, Any] = field(default_factory=dict)
    piece_size: int | None = None
    """After running out of memory: the size to try next."""
