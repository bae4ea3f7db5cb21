"""Small pictures that live inside a page."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image

from dgcli.core.files import data_uri
from dgcli.data.transforms import Preprocessing, TransformDraws


def png_uri(path: Path) -> str:
    return data_uri(path.read_bytes(), "image/png")


def as_seen(image: Image.Image, preprocessing: Preprocessing, longest: int) -> Image.Image:
    """The part of the image that the network is given, in its own proportions."""
    left, top, right, bottom = box = TransformDraws(preprocessing, 1, None).box(0, *image.size)
    scale = longest / max(right - left, bottom - top)
    size = (max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale)))
    return image.resize(size, Image.Resampling.BICUBIC, box=box)


def close_up(image: Image.Image, x: float, y: float, radius: float, side: int) -> Image.Image:
    """A square around a point, moved as far as it must be to lie in the image."""
    half = min(radius * max(image.size), min(image.size) / 2)
    left, top = (
        np.clip(at * length - half, 0, length - 2 * half) for at, length in zip((x, y), image.size, strict=True)
    )
    box = (left, top, min(left + 2 * half, image.width), min(top + 2 * half, image.height))
    return image.resize((side, side), Image.Resampling.BICUBIC, box=box)


def overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    heat = np.asarray(Image.fromarray(heat).resize(image.size, Image.Resampling.BILINEAR))
    grey = np.asarray(image.convert("L"))[:, :, None] / 255
    strength = 0.25 + 0.4 * heat[:, :, None]
    blended = (1 - strength) * grey + strength * matplotlib.colormaps["turbo"](heat)[:, :, :3]
    return Image.fromarray((255 * blended).round().astype(np.uint8))
