"""What ColoredMNIST (Arjovsky et al., 2019) and RotatedMNIST (Ghifary et al., 2015) do to a digit in each domain."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

_LABEL_NOISE = 0.25


@dataclass(frozen=True)
class Colored:
    name: str
    folder: str
    colour_noise: float
    """The chance that the colour is not the label's."""

    def draw(self, image: np.ndarray, digit: int, random: np.random.RandomState) -> tuple[Image.Image, int]:
        label = (digit < 5) != (random.random_sample() < _LABEL_NOISE)
        channel = label != (random.random_sample() < self.colour_noise)
        coloured = np.zeros((*image.shape, 3), np.uint8)
        coloured[..., int(channel)] = image
        return Image.fromarray(coloured), int(label)


@dataclass(frozen=True)
class Rotated:
    name: str
    folder: str
    degrees: int

    def draw(self, image: np.ndarray, digit: int, random: np.random.RandomState) -> tuple[Image.Image, int]:
        return Image.fromarray(image).rotate(self.degrees, Image.Resampling.BILINEAR), digit


CLASSES = {"colored-mnist": ["5_to_9", "0_to_4"], "rotated-mnist": [str(digit) for digit in range(10)]}
DOMAINS: dict[str, list[Colored | Rotated]] = {
    "colored-mnist": [Colored("+90%", "plus90", 0.1), Colored("+80%", "plus80", 0.2), Colored("-90%", "minus90", 0.9)],
    "rotated-mnist": [Rotated(str(degrees), str(degrees), degrees) for degrees in range(0, 90, 15)],
}
