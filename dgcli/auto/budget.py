"""The time that a run may take, counted in work and not read from a clock.

The same command on the same machine therefore makes the same plan, however busy the machine is, and however often it
is stopped.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from dgcli.core.process import thread_limit, usable_cores

if TYPE_CHECKING:
    import torch

DEFAULT_MINUTES = 20
ESTIMATE_SHARE = 0.5
"""Without a target, the runs that estimate the accuracy on a new source take this share of the main run's steps."""

_START_SECONDS = 15
_GMACS_PER_CORE = 29
"""Billions of multiplications a second in float32, as measured on a transformer."""
_SCALING_WITH_CORES = 0.85
_GAIN_FROM_HALF_PRECISION = 2.2
_GMACS_PER_GPU = {"cuda": 2500, "mps": 400}
"""Assumed, and not measured."""
_SECONDS_PER_IMAGE = {"cpu": 0.002, "cuda": 0.0005, "mps": 0.002}
"""For decoding and augmenting."""
_SECONDS_PER_STEP = 0.03


@dataclass
class Budget:
    """A run's seconds, and what its work is expected to cost on this device."""

    seconds: float
    gmacs_per_second: float
    seconds_per_image: float
    spent: float = _START_SECONDS

    @classmethod
    def of(cls, minutes: float | None, device: torch.device, precision: str) -> Self:
        cores = min(usable_cores(), thread_limit() or usable_cores())
        rate = _GMACS_PER_GPU.get(device.type, _GMACS_PER_CORE * cores**_SCALING_WITH_CORES)
        if precision != "float32":
            rate *= _GAIN_FROM_HALF_PRECISION
        return cls(60 * (minutes or DEFAULT_MINUTES), rate, _SECONDS_PER_IMAGE[device.type])

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def of_images(self, count: float, gmacs: float) -> float:
        """Returns the seconds to load so many images, and to spend `gmacs` on each."""
        return count * (gmacs / self.gmacs_per_second + self.seconds_per_image)

    def of_step(self, batch_size: int, gmacs: float) -> float:
        """Returns the seconds of a training step that spends `gmacs` on each image."""
        return self.of_images(batch_size, gmacs) + _SECONDS_PER_STEP

    def images_within(self, share: float, gmacs: float) -> int:
        """Returns how many images that share of the whole budget pays for."""
        return int(share * self.seconds / self.of_images(1, gmacs))
