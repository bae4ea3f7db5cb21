"""Painting photos from coarse to fine: strokes are searched on ever finer grids of blocks, and drawn at full size."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from builders.styles.strokes.rasteriser import MARGIN, rasterise, window_points
from builders.styles.strokes.search import BLOCK, DRAWS, search
from builders.styles.stylist import styling_threads, suggesting_the_cpu

_GRIDS = (1, 2, 3, 4, 5)
_STROKES_TO_A_BLOCK = 9
_CANVAS = 480
"""About the size of CUB's photos, and every grid's blocks and margins are whole pixels of it."""
_EDGE_SHARPNESS = 3.0
_GPU_BATCH = 32


class Painter:
    """Used like a `Stylist`. A picture depends on its photo alone, not on the batch."""

    precision = "float32"

    def __init__(self, device: torch.device, batch_size: int | None = None) -> None:
        self.device, self.threads = device, styling_threads(device)
        self.batch_size = batch_size or (1 if device.type == "cpu" else _GPU_BATCH)

    def batches(self, sizes: Mapping[str, tuple[int, int]]) -> Iterator[list[str]]:
        """Photos of any sizes go together, since each is painted as a square."""
        names = list(sizes)
        return (names[start : start + self.batch_size] for start in range(0, len(names), self.batch_size))

    def __call__(self, images: Sequence[Image.Image]) -> list[Image.Image]:
        squares = [np.asarray(image.resize((_CANVAS, _CANVAS), Image.Resampling.BICUBIC)) for image in images]
        # A GPU rounds differently for another shape, and the search would magnify that: a short batch is filled up.
        squares += squares[:1] * (self.batch_size - len(squares))
        with suggesting_the_cpu(self.device):
            photos = torch.from_numpy(np.stack(squares)).to(self.device).permute(0, 3, 1, 2).contiguous() / 255
            draws = torch.from_numpy(np.stack([_draws(square) for square in squares], 1)).to(self.device)
            painted = (paint(photos, draws)[: len(images)] * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        return [
            Image.fromarray(square).resize(image.size, Image.Resampling.LANCZOS)
            for image, square in zip(images, painted, strict=True)
        ]


def _draws(square: np.ndarray) -> np.ndarray:
    """Strokes x blocks x DRAWS, seeded by the photo, so that no two photos share a pattern."""
    random = np.random.RandomState(np.frombuffer(hashlib.sha256(square.tobytes()).digest(), "<u4"))
    return random.random_sample((_STROKES_TO_A_BLOCK, sum(grid**2 for grid in _GRIDS), DRAWS)).astype(np.float32)


@torch.no_grad()
def paint(photos: Tensor, draws: Tensor) -> Tensor:
    """N x 3 x side x side values of 0 to 1, and the same again. `draws` is strokes x N x blocks x DRAWS."""
    canvas = photos.mean((2, 3), keepdim=True).expand_as(photos)
    for grid, own_draws in zip(_GRIDS, draws.split([grid**2 for grid in _GRIDS], 2), strict=True):
        strokes = search(_small_windows(photos, grid), _small_windows(canvas, grid), own_draws.flatten(1, 2))
        canvas = _draw(strokes, canvas, grid)
    return canvas


def _padded(images: Tensor, block: int) -> Tensor:
    return F.pad(images, [round(block * MARGIN)] * 4, mode="replicate")


def _windows(padded: Tensor, block: int) -> Tensor:
    """A view, N x rows x columns x 3 x side x side, in which neighbours overlap."""
    side = block + 2 * round(block * MARGIN)
    return padded.unfold(2, side, block).unfold(3, side, block).permute(0, 2, 3, 1, 4, 5)


def _small_windows(images: Tensor, grid: int) -> Tensor:
    factor = math.ceil(images.shape[-1] / (grid * BLOCK))  # Apple's GPUs pool only by a whole factor
    small = F.avg_pool2d(F.interpolate(images, grid * BLOCK * factor, mode="bilinear"), factor)
    return _windows(_padded(small, BLOCK), BLOCK).flatten(0, 2)


def _draw(strokes: Tensor, canvas: Tensor, grid: int) -> Tensor:
    block = canvas.shape[-1] // grid
    padded, points = _padded(canvas, block), window_points(block, canvas.device)
    windows = _windows(padded, block)
    # Every other window in each direction: those do not overlap, so they can be painted at once.
    for layer, row, column in product(strokes.unflatten(1, windows.shape[:3]), *[range(min(grid, 2))] * 2):
        apart = windows[:, row::2, column::2]
        colour, opacity = rasterise(layer[:, row::2, column::2].flatten(0, 2), points, _EDGE_SHARPNESS * block)
        apart.lerp_(colour.reshape(apart.shape), opacity.reshape(apart[:, :, :, :1].shape))
    margin = round(block * MARGIN)
    return padded[:, :, margin:-margin, margin:-margin]
