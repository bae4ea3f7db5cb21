"""Four ways to colour a drawn bird. Each has its own background and texture; the plumage's colours survive them all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

from builders.demo.figure import OVERSAMPLING, SIZE, Part
from builders.demo.species import COLOURS, Plumage

_ROWS, _COLUMNS = np.indices((SIZE, SIZE))
_DOWN = np.linspace(0, 1, SIZE, dtype=np.float32)[:, None, None]
_FOLIAGE = [(112, 140, 92), (168, 182, 128), (150, 176, 190), (190, 186, 150), (128, 156, 130)]
_SKIES = [(176, 222, 246), (255, 226, 178), (206, 238, 208), (250, 212, 220), (220, 212, 246)]
_PAPER = np.array([0.99, 0.975, 0.94], np.float32)
_DAB_PATTERNS = 8


@dataclass(frozen=True)
class Figure:
    """Arrays of the final size: flat colours, and from 0 to 1 how much is covered and where parts meet."""

    colour: np.ndarray
    cover: np.ndarray
    edges: np.ndarray

    def over(self, background: np.ndarray, light: np.ndarray | float = 1) -> np.ndarray:
        return self.colour * light + background * (1 - self.cover)


def _palette(plumage: Plumage, rng: Generator) -> bytes:
    tint = rng.normal(1, 0.03, 3)
    of = {part: np.array(COLOURS[name]) * tint for part, name in plumage.colours.items()}
    colours = {
        Part.AIR: (0, 0, 0),
        Part.BRANCH: (122, 100, 82),
        Part.LEAF: (122, 164, 84),
        Part.LEG: (74, 58, 52),
        Part.TAIL: of["wing"] * 0.8,
        Part.BACK: of["back"],
        Part.BELLY: of["belly"],
        Part.CROWN: of["crown"],
        Part.FEATHER: of["wing"] * 0.5 + 22,
        Part.WING: of["wing"] * 0.84,
        Part.BAR: COLOURS["white"],
        Part.BEAK: of["beak"],
        Part.JAW: of["beak"] * 0.8,
        Part.EYE_RING: COLOURS["white"],
        Part.EYE: (14, 12, 16),
    }
    return np.array([colours[part] for part in Part]).clip(0, 255).astype(np.uint8).tobytes()


def _reduced(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image.reduce(OVERSAMPLING), np.float32))


def colour_in(parts: Image.Image, plumage: Plumage, rng: Generator) -> Figure:
    def wherever(image: Image.Image) -> np.ndarray:
        return _reduced(image.point([0] + [255] * 255)) / 255

    flat = parts.copy()
    flat.putpalette(_palette(plumage, rng))
    regions = parts.point([Part.WING if part in (Part.FEATHER, Part.BAR) else part for part in range(256)])
    numbers = np.asarray(regions)
    meets = np.zeros(numbers.shape, np.uint8)
    meets[1:-1, 1:-1] = (numbers[2:, 1:-1] != numbers[:-2, 1:-1]) | (numbers[1:-1, 2:] != numbers[1:-1, :-2])
    return Figure(_reduced(flat.convert("RGB")), wherever(parts), wherever(Image.fromarray(meets)))


def _clouds(rng: Generator, across: int, down: int | None = None) -> np.ndarray:
    """Smooth noise between about -1 and 1, with so many bumps to a side."""
    coarse = Image.fromarray(rng.uniform(-1, 1, (down or across, across)).astype(np.float32))
    return np.asarray(coarse.resize((SIZE, SIZE), Image.Resampling.BICUBIC))[..., None]


def _blend(rng: Generator, colours: list[tuple[int, int, int]], amount: np.ndarray) -> np.ndarray:
    first, second = rng.choice(colours, 2, replace=False).astype(np.float32)
    return first + (second - first) * amount


def _blurred(layer: np.ndarray, radius: float) -> np.ndarray:
    image = Image.fromarray((layer[..., 0] * 255).astype(np.uint8)).filter(ImageFilter.GaussianBlur(radius))
    return np.asarray(image, np.float32)[..., None] / 255


def photo(figure: Figure, rng: Generator) -> np.ndarray:
    """Light from above on fine feathers, before foliage that is out of focus."""
    foliage = _blend(rng, _FOLIAGE, 0.5 + 0.6 * _clouds(rng, 4)) * (1 + 0.13 * _clouds(rng, 7))
    bulge = _blurred(figure.cover, 6)
    light = 0.7 + 0.34 * bulge + 0.9 * (np.roll(bulge, -2, 0) - np.roll(bulge, 2, 0)) + 0.08 * _clouds(rng, 36, 80)
    return figure.over(foliage, light) + 3 * _clouds(rng, SIZE)


def cartoon(figure: Figure, rng: Generator) -> np.ndarray:
    """Flat colours inside ink lines, under a plain sky with clouds."""
    mask = Image.new("L", (SIZE * OVERSAMPLING,) * 2)
    for x, y in rng.uniform((0, 0.05), (1, 0.55), (2, 2)):
        for dx, radius in ((-0.08, 0.05), (0, 0.08), (0.09, 0.06)):
            box = np.array([x + dx - radius, y - 2 * radius, x + dx + radius, y]) * mask.width
            ImageDraw.Draw(mask).ellipse(box.tolist(), fill=200)
    sky = rng.choice(_SKIES).astype(np.float32)
    ink = np.minimum(1.4 * figure.edges, 1)
    return figure.over(sky + (255 - sky) * _reduced(mask) / 255, 1.05) * (1 - ink) + 24 * ink


@cache
def _dabs(pattern: int) -> np.ndarray:
    """For each pixel, the position of the pixel whose colour its dab of paint took."""
    rng = np.random.default_rng(pattern)
    canvas = Image.fromarray((_ROWS * SIZE + _COLUMNS).astype(np.int32))
    draw = ImageDraw.Draw(canvas)
    for x, y in rng.integers(0, SIZE, (5000, 2)).tolist():
        draw.line((x - 1, y + 1, x + 2, y - 1), fill=y * SIZE + x, width=2)
    return np.asarray(canvas)


def art(figure: Figure, rng: Generator) -> np.ndarray:
    """Slanting dabs of broken colour, as in an impressionist's oil."""
    scene = figure.over(0.9 * _blend(rng, _SKIES, _DOWN + 0.4 * _clouds(rng, 5)))
    broken = scene + rng.uniform(-1, 1, (SIZE, SIZE, 1)) * 16 + rng.uniform(-1, 1, scene.shape) * 15
    return 0.75 * broken.reshape(-1, 3)[_dabs(int(rng.integers(_DAB_PATTERNS)))] + 0.25 * scene


def paint(figure: Figure, rng: Generator) -> np.ndarray:
    """Uneven watercolour on grainy paper, darker where a wash has dried at its rim."""
    distance = np.hypot(_ROWS - SIZE / 2, _COLUMNS - SIZE / 2)[..., None] / SIZE
    wash = np.clip((0.47 - distance + 0.09 * _clouds(rng, 6)) * 30, 0, 1)
    ground = 255 - (255 - 0.92 * _blend(rng, _SKIES, 0.5 + 0.6 * _clouds(rng, 3))) * (wash + 1.6 * wash * (1 - wash))
    density = 0.9 + 0.12 * _clouds(rng, 9) + 0.05 * _clouds(rng, 48) + 0.22 * figure.edges
    washed = (255 - (255 - figure.over(ground)) * density) * _PAPER + 4 * _clouds(rng, 64)
    rows, columns = (np.rint(axis + 1.1 * _clouds(rng, 20)[..., 0]).astype(int) for axis in (_ROWS, _COLUMNS))
    return (2 * washed[rows.clip(0, SIZE - 1), columns.clip(0, SIZE - 1)] + washed) / 3


STYLES: dict[str, Callable[[Figure, Generator], np.ndarray]] = {
    "Photo": photo,
    "Cartoon": cartoon,
    "Art": art,
    "Paint": paint,
}
