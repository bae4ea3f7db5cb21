"""Finding the strokes that bring each block of a canvas nearer to the photo. Nothing here waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from builders.styles.strokes.rasteriser import rasterise, window_points

BLOCK = 32
"""Pixels to a block's side during the search."""
DRAWS = 5
"""Uniform random numbers that each stroke starts from."""

_STEPS = 14
_LEARNING_RATES = (0.045, 0.01)
"""At the first step and the last."""
_BETAS = (0.5, 0.9)
_SHARPNESS = 2.0 * BLOCK
_INSET = 0.1
"""Keeps a stroke within its window, and wider than a hair."""
_SHAPE_NUMBERS = 8


def search(photo: Tensor, canvas: Tensor, draws: Tensor) -> Tensor:
    """S x N x 15 strokes in the order of painting, for N windows (N x 3 x side x side) and S x N x DRAWS draws."""
    side, points = photo.shape[-1], window_points(BLOCK, photo.device)
    photo, canvas, found = photo.flatten(2), canvas.flatten(2), []
    for own_draws in draws:
        stroke = _fit(_first_guess(photo, canvas, points, side, own_draws), photo, canvas, points)
        canvas = torch.lerp(canvas, *rasterise(stroke, points, _SHARPNESS))
        found.append(stroke)
    return torch.stack(found)


def _first_guess(photo: Tensor, canvas: Tensor, points: Tensor, side: int, draws: Tensor) -> Tensor:
    """A dab of the photo's colour, at a place that is the likelier the worse the canvas is around it."""
    error = (photo - canvas).abs().sum(1, keepdim=True).unflatten(2, (side, side))
    inside = ((points > 0) & (points < 1)).all(0)
    odds = (F.avg_pool2d(error, 3, 1, 1).flatten(1).square().square() + 1e-12) * inside
    # Whole numbers, because a GPU's running sum of floats can differ from one call to the next.
    running = (odds / odds.amax(1, keepdim=True) * 2**16).long().cumsum(1)
    pixel = (running < (draws[:, :1] * running[:, -1:]).clamp(min=1)).sum(1)
    place, colour = points.T[pixel], photo.gather(2, pixel[:, None, None].expand(-1, 3, 1))[:, :, 0]
    reach, radii = (draws[:, 1:3] - 0.5) * 0.1, _INSET + 0.15 * draws[:, 3:5]
    half = torch.full_like(place, 0.5)
    return _bounded(torch.cat([place - reach, half, place + reach, radii, colour, colour, 0.4 + half[:, :1]], 1))


def _fit(strokes: Tensor, photo: Tensor, canvas: Tensor, points: Tensor) -> Tensor:
    """Adam on the L1 error, written out: `torch.optim` would cost more than such a small step does."""
    mean, square = torch.zeros_like(strokes), torch.zeros_like(strokes)
    for step in range(_STEPS):
        with torch.enable_grad():
            painted = torch.lerp(canvas, *rasterise(strokes.requires_grad_(), points, _SHARPNESS))
        (gradient,) = torch.autograd.grad(painted, strokes, (painted - photo).sign_())
        mean.lerp_(gradient, 1 - _BETAS[0])
        square.lerp_(gradient * gradient, 1 - _BETAS[1])
        first, last = _LEARNING_RATES
        size = first + (last - first) * step / _STEPS
        size *= (1 - _BETAS[1] ** (step + 1)) ** 0.5 / (1 - _BETAS[0] ** (step + 1))
        strokes = _bounded(strokes - size * mean / (square.sqrt() + 1e-8))
    return strokes


def _bounded(strokes: Tensor) -> Tensor:
    strokes[:, :_SHAPE_NUMBERS].clamp_(_INSET, 1 - _INSET)
    return strokes.clamp_(0, 1)
