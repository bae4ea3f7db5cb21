"""The outline of a perched bird, as a map of which part covers each pixel. The four styles colour the same map."""

import cmath
from collections.abc import Sequence
from enum import IntEnum
from random import Random

import numpy as np
from PIL import Image, ImageChops, ImageDraw

from builders.demo.species import Plumage

SIZE = 128
OVERSAMPLING = 3

Part = IntEnum("Part", "AIR BRANCH LEAF LEG TAIL BACK BELLY CROWN FEATHER WING BAR BEAK JAW EYE_RING EYE", start=0)
Points = Sequence[tuple[float, float]]

# A bird that faces right, in hundredths of the picture from its centre, with y downwards.
_BODY = [(14, -33), (25, -29), (29, -19), (27, -8), (27, 4), (19, 18), (3, 25), (-13, 23), (-25, 18), (-16, 3),
         (-2, -11), (2, -25)]  # fmt: skip
_BELLY = [(31, -15), (20, -13), (12, -6), (4, 6), (-12, 15), (-28, 21), (-5, 34), (30, 22), (36, 0)]
_CROWN = [(31, -24), (22, -26), (12, -25), (3, -18), (-6, -22), (4, -40), (28, -38)]
_CREST = [(24, -29), (17, -37), (6, -42), (-3, -43), (2, -37), (-3, -34), (2, -30), (2, -22), (12, -26)]
_WING = [(4, -9), (12, -3), (11, 7), (0, 14), (-15, 17), (-29, 17), (-18, 7), (-7, -4)]
_FEATHERS = [[(2, 7), (-10, 13), (-24, 16)], [(-3, 3), (-12, 9), (-22, 14)]]
_BARS = [[(-3, -4), (1, 3), (8, 6)], [(-9, 1), (-5, 8), (1, 11)]]
_LEAF = [(0, 0), (4, -4), (10, -4), (17, 0), (10, 4), (4, 4)]


class _Pen:
    """Draws at a place, scale and angle on the oversampled map."""

    def __init__(self, image: Image.Image, origin: complex, turn: complex) -> None:
        self.image, self.origin, self.turn = image, origin, turn
        self._draw = ImageDraw.Draw(image)

    def _placed(self, points: Points, rounds: int = 0) -> list[float]:
        z = np.array([complex(x, y) for x, y in points]) * self.turn + self.origin
        for _ in range(rounds):  # four-point subdivision: a smooth closed curve through the points
            between = (9 * (z + np.roll(z, -1)) - np.roll(z, 1) - np.roll(z, -2)) / 16
            z = np.stack([z, between], axis=1).ravel()
        return ((z + 50 + 50j) * self.image.width / 100).view(float).tolist()

    def shape(self, points: Points, part: int, smooth: bool = True) -> None:
        self._draw.polygon(self._placed(points, 3 if smooth else 0), fill=part)

    def line(self, points: Points, part: int, width: float) -> None:
        pixels = round(width * abs(self.turn) * self.image.width / 100)
        self._draw.line(self._placed(points), fill=part, width=pixels, joint="curve")

    def dot(self, x: float, y: float, radius: float, part: int) -> None:
        (left, top), pixels = self._placed([(x, y)]), radius * abs(self.turn) * self.image.width / 100
        self._draw.ellipse((left - pixels, top - pixels, left + pixels, top + pixels), fill=part)

    def stencil(self, points: Points) -> Image.Image:
        mask = Image.new("1", self.image.size)
        _Pen(mask, self.origin, self.turn).shape(points, 1)
        return mask


def _perch(pen: _Pen, random: Random) -> None:
    for x in random.sample([-52, -38, 26, 38, 50], 3):
        angle = random.choice([-1, 1]) * random.uniform(0.6, 1.5)
        _Pen(pen.image, pen.origin + complex(x, 35) * pen.turn, pen.turn * cmath.rect(1, angle)).shape(_LEAF, Part.LEAF)
    pen.line([(-90, random.uniform(32, 46)), (-25, 36), (20, 35), (90, random.uniform(24, 42))], Part.BRANCH, 4.5)
    for x in (-1, 8):
        pen.line([(x - 1, 20), (x - 2, 27), (x + 1, 34)], Part.LEG, 1.6)
        pen.line([(x - 2.5, 35.5), (x + 1, 33.5), (x + 4.5, 35.5)], Part.LEG, 1.5)


def _body(pen: _Pen, plumage: Plumage, random: Random) -> None:
    tail = _Pen(
        pen.image,
        pen.origin + (-18 + 16j) * pen.turn,
        pen.turn * cmath.rect(plumage.species.tail**0.5, random.uniform(-0.35, 0.35)),
    )
    reach = 26 * plumage.species.tail**0.5
    tail.shape([(4, -6), (4, 4), (-reach / 2, 8), (4 - reach, 12), (-reach, 6), (-reach / 2, -1)], Part.TAIL)
    body = pen.stencil(_BODY)
    pen.image.paste(Part.BACK, mask=body)
    for points, part in ((_BELLY, Part.BELLY), (_CROWN, Part.CROWN)):
        pen.image.paste(part, mask=ImageChops.logical_and(body, pen.stencil(points)))
    if plumage.species.crest:
        pen.shape(_CREST, Part.CROWN)
    pen.shape(_WING, Part.WING)
    for feather in _FEATHERS:
        pen.line(feather, Part.FEATHER, 0.9)
    for bar in _BARS if plumage.wing_bars else []:
        pen.line(bar, Part.BAR, 2.4)


def _face(pen: _Pen, plumage: Plumage, random: Random) -> None:
    tip = 27 + (23 if plumage.species.long_beak else 11) * random.uniform(0.9, 1.1)
    gape = random.choice([0, 0, 3])
    pen.shape([(25, -19), (tip - 1, -18.5 + gape), (27, -15)], Part.JAW, smooth=False)
    pen.shape([(27, -24), (tip, -18.5 - gape / 2), (25, -19)], Part.BEAK, smooth=False)
    pen.dot(19, -21, 3.1, Part.EYE_RING)
    pen.dot(19.3, -21, 2.2, Part.EYE)
    pen.dot(20, -21.8, 0.7, Part.EYE_RING)


def draw_parts(plumage: Plumage, random: Random) -> Image.Image:
    parts = Image.new("L", (SIZE * OVERSAMPLING,) * 2, Part.AIR)
    origin = complex(random.uniform(-4, 2), random.uniform(-2, 4))
    pen = _Pen(parts, origin, cmath.rect(random.uniform(0.85, 1.0), random.uniform(-0.22, 0.18)))
    _perch(pen, random)
    _body(pen, plumage, random)
    _face(pen, plumage, random)
    return parts.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else parts
