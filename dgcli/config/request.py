"""`Request`: what a user asks `train` for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dgcli.core.names import as_names

SETTING_FLAGS = ("backbone", "frozen", "steps", "image_size", "batch_size", "minutes", "augment")
"""The settings and hyper-parameters that have a flag of their own, beside `--set`."""


@dataclass(frozen=True)
class Request:
    """A field for each flag of `dgcli train`. Whatever is left out comes from the preset."""

    algo: str | None = None
    """By default the preset's method, which is ERM unless it names another."""
    dataset: str | None = None
    targets: Sequence[str] = ()
    """Held-out domains; `("none",)` trains on all. By default the last domain, or all that are not sources."""
    sources: Sequence[str] = ()
    preset: str | None = None
    backbone: str | None = None
    frozen: bool | None = None
    steps: int | None = None
    image_size: int | None = None
    batch_size: int | None = None
    trial: int = 0
    draw: int = 0
    """DomainBed's hyper-parameter seed: 0 takes the defaults, any other a random draw."""
    seed: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """From `--set`: any setting or hyper-parameter, as a value or as text."""
    track_target: bool = False
    """Score the targets at every evaluation, which the leave-one-out and oracle rules need."""
    minutes: float | None = None
    augment: str | None = None

    def __post_init__(self) -> None:
        for name in ("targets", "sources"):
            object.__setattr__(self, name, as_names(getattr(self, name)))
        for name in ("algo", "dataset", "backbone", "augment"):
            value = getattr(self, name)
            if isinstance(value, os.PathLike):
                # A Path drops the leading ./ that tells a file from a name.
                object.__setattr__(self, name, os.path.join(os.curdir, value))  # noqa: PTH118

    def typed_settings(self) -> list[tuple[str, Any]]:
        """Returns each name and value from `--set` and from `SETTING_FLAGS`, as typed."""
        flags = [(name, getattr(self, name)) for name in SETTING_FLAGS if getattr(self, name) is not None]
        return [*self.overrides.items(), *flags]
