"""From pixels of more than 8 bits to bytes, on one scale for a whole dataset."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dgcli.dataset.manifest import Range, Scale

SIXTEEN_BITS: Range = (0, 65535)
LEAST_CONTRAST = 16
"""An image whose values span fewer of the 256 levels than this has no contrast."""


class Extent(NamedTuple):
    """The values in one image."""

    floating: bool
    low: float
    high: float
    bright: float
    """The highest value that is not a lone hot pixel."""

    @classmethod
    def of(cls, values: np.ndarray, *, floating: bool) -> "Extent":
        low, high = float(values.min()), float(values.max())
        neighbours = (values[1:], values[:-1]), (values[:, 1:], values[:, :-1]), (values[1:, 1:], values[:-1, :-1])
        bright = max(float(np.minimum(*pair).max(initial=low)) for pair in neighbours)
        return cls(floating, low, high, bright if bright > low else high)

    def range_on(self, scale: Scale | None) -> Range:
        """Without a scale, the first usual range of the pixel type that holds the image, or else its own."""
        if scale and (stored := scale.floating if self.floating else scale.integer):
            return stored
        usual = (1, 255, 65535) if self.floating else (65535,)
        return min(self.low, 0), next((top for top in usual if self.low >= 0 and self.high <= top), self.high)

    def levels_on(self, scale: Scale | None) -> float:
        black, white = self.range_on(scale)
        return 255 * (min(self.bright, white) - max(self.low, black)) / ((white - black) or 1)


def choose_scale(extents: Collection[Extent]) -> Scale | None:
    integer, floating = ([extent for extent in extents if extent.floating == kind] for kind in (False, True))
    return Scale(_common_range(integer), _common_range(floating)) if extents else None


def _common_range(extents: list[Extent]) -> Range | None:
    if not extents:
        return None
    floating, low = extents[0].floating, min(extent.low for extent in extents)
    high, bright = max(extent.high for extent in extents), max(extent.bright for extent in extents)
    if low < 0:
        return low, bright
    if not floating:
        bits = max(int(bright).bit_length(), 8)
        return SIXTEEN_BITS if bits == 15 else (0, 2**bits - 1)
    return 0, next((top for top in (1, 255, 65535) if top / 8 < bright and high <= top), bright or 1)


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Overwrites `values`."""
    values -= black
    values *= 255 / ((white - black) or 1)
    return np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)
