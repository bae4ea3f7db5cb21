"""Whether two images are one picture, resized, recompressed, mirrored or slightly cropped.

Features cannot tell: two sketches of a dog lie as close together as a photo and its copy. So one thumbnail is laid over
the other by Lucas-Kanade steps, from coarse to fine, and their details must then agree.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.data.cache import in_batches
from dgcli.data.thumbnails import SIDE, Thumbnails

_LEVELS = ((12, 6, 0.75), (24, 3, 0.85), (SIDE, 3, 0.85))
"""The side in pixels, the number of steps, and the correlation without which a pair is given up."""
_LEAST_AGREEMENT = 0.85
_LARGEST_DIFFERENCE = 0.5
"""In any one spot, in standard deviations: a fixed camera's frames agree everywhere but on the subject."""
_NOISE = 3.0
"""Grey levels. Fainter detail is what compression changes."""
_MOST_ZOOM = _MOST_SHIFT = 0.45
_OUTLINE, _BATCH = 8, 256


def outlines(thumbnails: Thumbnails, rows: np.ndarray) -> Tensor:
    """Vectors of unit length that a small crop changes little, for finding the pairs that are worth comparing."""
    coarse = torch.cat([F.avg_pool2d(thumbnails[batch], SIDE // _OUTLINE) for batch in in_batches(rows, _BATCH)])
    return F.normalize((coarse - coarse.mean((2, 3), keepdim=True)).flatten(1))


def are_copies(thumbnails: Thumbnails, pairs: np.ndarray) -> np.ndarray:
    """For each row of N × 2 positions in the dataset."""
    found = np.zeros(len(pairs), bool)
    for rows in in_batches(np.arange(len(pairs)), _BATCH):
        first, second = thumbnails[pairs[rows, 0]], thumbnails[pairs[rows, 1]]
        found[rows] = (_match(first, second) | _match(first, second.flip(3))).numpy()
    return found


def _match(first: Tensor, second: Tensor) -> Tensor:
    found, left = torch.zeros(len(first), dtype=torch.bool), torch.arange(len(first))
    warps = torch.zeros(len(first), 4)
    for side, steps, least in _LEVELS:
        fixed, moving = (_shrunk(images[left], side) for images in (first, second))
        for _ in range(steps):
            warps = (warps + _step(fixed, *_warped(moving, warps))).clamp(-_MOST_SHIFT, _MOST_ZOOM)
        laid, overlap = _warped(moving, warps)
        kept = _mean(_standardized(fixed, overlap) * _standardized(laid, overlap), overlap).flatten() >= least
        left, warps = left[kept], warps[kept]
        if not len(left):
            return found
    found[left] = _agree(fixed[kept], laid[kept], overlap[kept])
    return found


def _shrunk(images: Tensor, side: int) -> Tensor:
    return _blurred(images, 3) if side == SIDE else F.interpolate(images, side, mode="bilinear", antialias=True)


def _blurred(images: Tensor, width: int) -> Tensor:
    places = torch.arange(images.shape[-1])
    weights = (1 - (places - places[:, None]).abs() / (width // 2 + 1)).clamp(min=0)
    weights = weights / weights.sum(1, keepdim=True)
    return weights @ images @ weights.T


def _places(side: int) -> Tensor:
    return (2 * torch.arange(side) + 1) / side - 1


def _warped(images: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """The images after a zoom and a shift along each axis, and where they still have pixels."""
    side = images.shape[-1]
    sources = _places(side) * (1 + warps[:, :2, None]) + warps[:, 2:, None]
    inside = (sources.abs() <= 1 - 1 / side).float()
    distances = sources.clamp(1 / side - 1, 1 - 1 / side)[..., None] - _places(side)
    weights = distances.abs_().mul_(-side / 2).add_(1).clamp_(min=0)
    return weights[:, 1:] @ images @ weights[:, :1].mT, inside[:, 1:, :, None] * inside[:, :1, None, :]


def _mean(images: Tensor, overlap: Tensor) -> Tensor:
    return (images * overlap).sum((2, 3), keepdim=True) / overlap.sum((2, 3), keepdim=True).clamp(min=1)


def _standardized(images: Tensor, overlap: Tensor) -> Tensor:
    images = images - _mean(images, overlap)
    return images / (_mean(images.square(), overlap) + 1e-3).sqrt()


def _step(fixed: Tensor, laid: Tensor, overlap: Tensor) -> Tensor:
    fixed, laid, side = _standardized(fixed, overlap), _standardized(laid, overlap), fixed.shape[-1]
    down, across = (slope * overlap for slope in torch.gradient((fixed + laid) * side / 4, dim=(2, 3)))
    places = _places(side)
    slopes = torch.cat([across * places, down * places[:, None], across, down], 1).flatten(2)
    return torch.linalg.solve(slopes @ slopes.mT + torch.eye(4), slopes @ (fixed - laid).flatten(2).mT)[:, :, 0]


def _agree(fixed: Tensor, laid: Tensor, overlap: Tensor) -> Tensor:
    ours, theirs = _details(fixed), _details(laid)
    agreement = 2 * _mean(ours * theirs, overlap) / (_mean(ours.square() + theirs.square(), overlap) + 1e-6)
    differences = _blurred((_standardized(fixed, overlap) - _standardized(laid, overlap)) * overlap, 7).abs()
    return (agreement.flatten() >= _LEAST_AGREEMENT) & (differences.amax((1, 2, 3)) <= _LARGEST_DIFFERENCE)


def _details(images: Tensor) -> Tensor:
    """At equal contrast everywhere, so that one strong edge cannot stand for the whole picture."""
    details = images - _blurred(images, 5)
    return details / (_blurred(details.square(), 9) + _NOISE**2).sqrt()
