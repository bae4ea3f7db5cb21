"""How an image is shown to the network: the random choices of augmentation, apart from any pixels."""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dgcli.dataset.manifest import Scale

Transform = Literal["domainbed", "crop", "resize", "rxrx1"]
"""domainbed  squash to a square; in training, a random crop, flip, colour jitter and greyscale.
crop       short side to 8/7 of the size, then a centre crop; in training, a random crop and flip.
resize     squash to a square, always.
rxrx1      squash, and standardise each image; in training, a random quarter turn and flip.
"""

_ATTEMPTS = 10
_AREA = (0.7, 1.0)
_RATIO = (3 / 4, 4 / 3)
_JITTER = 0.3
_GREY_SHARE = 0.1
CROP_MARGIN = 8 / 7


@dataclass(frozen=True)
class Preprocessing:
    size: int
    transform: Transform
    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: Scale | None = None
    """That of the dataset which the model was trained on."""


@dataclass(frozen=True)
class Colours:
    """One row per image."""

    factors: np.ndarray
    """Brightness, contrast and saturation factors, and the hue shift."""
    order: np.ndarray
    """The order in which those four are applied."""
    grey: np.ndarray


Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in the source's pixels."""


class TransformDraws:
    """A draw of its own for each of `count` images; the plain view of each when `rng` is None."""

    def __init__(self, preprocessing: Preprocessing, count: int, rng: np.random.Generator | None) -> None:
        self.size, self.transform = preprocessing.size, preprocessing.transform
        self.flip = np.zeros(count, bool)
        self.turns = np.zeros(count, np.int64)
        self.colours: Colours | None = None
        self._uniform: list[list[float]] | None = None
        if rng is None or self.transform == "resize":
            return
        # The boxes depend on each image's size, which is known only once it is decoded.
        self._uniform = rng.random((count, 2 + 2 * _ATTEMPTS)).tolist()
        self.flip = rng.random(count) < 0.5
        if self.transform == "rxrx1":
            self.turns = rng.integers(4, size=count)
        if self.transform == "domainbed":
            factors = rng.uniform(-_JITTER, _JITTER, (count, 4)) + np.array([1, 1, 1, 0])
            self.colours = Colours(factors, rng.random((count, 4)).argsort(1), rng.random(count) < _GREY_SHARE)

    def __getitem__(self, rows: slice) -> "TransformDraws":
        some = copy.copy(self)
        some.flip, some.turns, some._uniform = self.flip[rows], self.turns[rows], self._uniform and self._uniform[rows]
        some.colours = self.colours and Colours(*(values[rows] for values in vars(self.colours).values()))
        return some

    @property
    def cuts_first(self) -> bool:
        """Whether the box is cut out before resizing, so that no pixel outside it leaks in."""
        return self.transform != "crop"

    def box(self, row: int, width: int, height: int) -> Box:
        uniform = self._uniform[row] if self._uniform else None
        if self.transform == "crop":
            return _window(width, height, self.size, uniform)
        if self.transform == "domainbed" and uniform:
            return _random_box(width, height, uniform)
        return (0, 0, width, height)


def _random_box(width: int, height: int, uniform: list[float]) -> Box:
    low, high = math.log(_RATIO[0]), math.log(_RATIO[1])
    for share, shape in zip(uniform[2::2], uniform[3::2], strict=True):
        area = width * height * (_AREA[0] + share * (_AREA[1] - _AREA[0]))
        ratio = math.exp(low + shape * (high - low))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(uniform[0] * (width - w + 1)), int(uniform[1] * (height - h + 1))
            return (left, top, left + w, top + h)
    w, h = min(width, round(height * _RATIO[1])), min(height, round(width / _RATIO[0]))
    left, top = (width - w) // 2, (height - h) // 2
    return (left, top, left + w, top + h)


def _window(width: int, height: int, size: int, uniform: list[float] | None) -> Box:
    short = round(size * CROP_MARGIN)
    edges = []
    for axis, length in enumerate((width, height)):
        resized = short * length // min(width, height)
        start = int(uniform[axis] * (resized - size + 1)) if uniform else round((resized - size) / 2)
        edges.append((start * length / resized, min(length, (start + size) * length / resized)))
    (left, right), (top, bottom) = edges
    return (left, top, right, bottom)
