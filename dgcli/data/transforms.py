"""Describes a model's preprocessing, and draws the random choices of augmentation. `augment` applies them."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dgcli.dataset.manifest import Scale

Transform = Literal["domainbed", "crop", "resize", "rxrx1"]
"""The values of the setting `augmentation`. Each says how an image is framed, in evaluation too, and how it is varied.

domainbed  squash to a square; in training, a random crop, flip, colour jitter and greyscale.
crop       short side to 8/7 of the size, then a centre crop; in training, a random crop and flip.
resize     squash to a square, always.
rxrx1      squash, and standardise each image; in training, a random quarter turn and flip.
"""

AUGMENTATIONS = (
    "flip",
    "turn",
    "rotate",
    "zoom",
    "light",
    "stain",
    "colour",
    "blur",
    "noise",
    "texture",
    "randaugment",
)
"""The names that the setting `augment` joins with `+`. `targeted` applies them."""
VIEWS = (1, 2, 4, 8)
"""How many flips and turns of an image a prediction can be averaged over."""
SMALLEST_CROP = 0.25

_CROP_ATTEMPTS = 10
_CROP_AREA = (0.7, 1.0)
_CROP_RATIO = (3 / 4, 4 / 3)
_JITTER = 0.3
_GREY_PROBABILITY = 0.1
CROP_MARGIN = 8 / 7
"""How much longer than the crop an image's short side is made, under the transform `crop`."""


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input."""

    size: int
    transform: Transform
    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: Scale | None = None
    """The scale of images of more than 8 bits in the dataset that the model was trained on."""
    center_crop: float = 1.0
    """The share of the image's width and height that is kept."""

    @property
    def uncropped(self) -> "Preprocessing":
        """The preprocessing of the whole image at the same resolution, whose central `size` pixels are this one's."""
        margin = round(self.size * (1 / self.center_crop - 1) / 2)
        return replace(self, size=self.size + 2 * margin, center_crop=1.0)


@dataclass(frozen=True)
class Colours:
    """The colour jitter of a batch, with one row for each image."""

    factors: np.ndarray
    """Brightness, contrast and saturation factors, and the hue shift."""
    order: np.ndarray
    """The order in which those four are applied."""
    grey: np.ndarray
    """Whether the image is then turned to greyscale."""

    def __getitem__(self, rows: slice) -> "Colours":
        return Colours(self.factors[rows], self.order[rows], self.grey[rows])


def draw_colours(rng: np.random.Generator, count: int, *, safe: bool = False) -> Colours:
    """Draws DomainBed's colour jitter for `count` images. `safe` keeps their hues."""
    factors = rng.uniform(-_JITTER, _JITTER, (count, 4)) + np.array([1, 1, 1, 0])
    order = rng.random((count, 4)).argsort(1)
    grey = rng.random(count) < _GREY_PROBABILITY
    if safe:
        factors[:, 3] = 0
        grey[:] = False
    return Colours(factors, order, grey)


Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in the source's pixels."""


class TransformDraws:
    """The random augmentation of each of `count` images. Without `rng`, it is the plain view that evaluation uses.

    `safe` leaves out what can change a label: left and right, up and down, and which colour a thing has.
    """

    def __init__(
        self, preprocessing: Preprocessing, count: int, rng: np.random.Generator | None, *, safe: bool = False
    ) -> None:
        self.size = preprocessing.size
        self.transform = preprocessing.transform
        self.kept_share = preprocessing.size / preprocessing.uncropped.size
        self.flip = np.zeros(count, bool)
        self.turns = np.zeros(count, np.int64)
        self.colours: Colours | None = None
        self._uniform: list[list[float]] | None = None
        if rng is None or self.transform == "resize":
            return
        # A box depends on its image's size, which is known only once that is decoded. So this draws only the numbers
        # that it is made from: two for its position, and an area and a ratio for each attempt.
        self._uniform = rng.random((count, 2 + 2 * _CROP_ATTEMPTS)).tolist()
        if not safe:
            self.flip = rng.random(count) < 0.5
        if self.transform == "rxrx1" and not safe:
            self.turns = rng.integers(4, size=count)
        if self.transform == "domainbed":
            self.colours = draw_colours(rng, count, safe=safe)

    def __getitem__(self, rows: slice) -> "TransformDraws":
        """Returns the draws of some of the images."""
        subset = copy.copy(self)
        subset.flip = self.flip[rows]
        subset.turns = self.turns[rows]
        if self._uniform:
            subset._uniform = self._uniform[rows]
        if self.colours:
            subset.colours = self.colours[rows]
        return subset

    @property
    def cuts_first(self) -> bool:
        """Whether the box is cut out before resizing, so that no pixel outside it leaks in."""
        return self.transform != "crop" and self.kept_share == 1

    def box(self, row: int, width: int, height: int) -> Box:
        """Returns the part of an image of this size that the network sees."""
        uniform = self._uniform[row] if self._uniform else None
        if self.transform == "crop":
            return _square_box(width, height, self.size, uniform)
        left, top, right, bottom = (0.0, 0.0, float(width), float(height))
        if self.transform == "domainbed" and uniform:
            left, top, right, bottom = _random_resized_box(width, height, uniform)
        share = self.kept_share
        x = width * (1 - share) / 2
        y = height * (1 - share) / 2
        return (x + share * left, y + share * top, x + share * right, y + share * bottom)


def _random_resized_box(width: int, height: int, uniform: list[float]) -> Box:
    """Returns a box that is distributed as those of torchvision's `RandomResizedCrop`."""
    min_area, max_area = _CROP_AREA
    min_ratio, max_ratio = _CROP_RATIO
    log_min, log_max = map(math.log, _CROP_RATIO)
    for area_draw, ratio_draw in zip(uniform[2::2], uniform[3::2], strict=True):
        area = width * height * (min_area + area_draw * (max_area - min_area))
        ratio = math.exp(log_min + ratio_draw * (log_max - log_min))
        box_width = round(math.sqrt(area * ratio))
        box_height = round(math.sqrt(area / ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = int(uniform[0] * (width - box_width + 1))
            top = int(uniform[1] * (height - box_height + 1))
            return (left, top, left + box_width, top + box_height)

    # No attempt fits, so take the largest central box of an allowed ratio.
    box_width = min(width, round(height * max_ratio))
    box_height = min(height, round(width / min_ratio))
    left = (width - box_width) // 2
    top = (height - box_height) // 2
    return (left, top, left + box_width, top + box_height)


def _square_box(width: int, height: int, size: int, uniform: list[float] | None) -> Box:
    """Returns the box that resizing the short side and then cropping would show. Without `uniform`, it is central."""
    short_side = round(size * CROP_MARGIN)
    edges = []
    for axis, length in enumerate((width, height)):
        resized = short_side * length // min(width, height)
        start = int(uniform[axis] * (resized - size + 1)) if uniform else round((resized - size) / 2)
        low = start * length / resized
        high = min(length, (start + size) * length / resized)
        edges.append((low, high))
    (left, right), (top, bottom) = edges
    return (left, top, right, bottom)
