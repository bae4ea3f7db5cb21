"""A stroke's coverage and colour at every pixel, differentiable in the stroke's 15 numbers.

A stroke is a disc that moves along a quadratic Bézier curve, while its radius and colour change evenly. Lengths are
in units of the side of the stroke's block, which spans 0 to 1.
"""

import torch
from torch import Tensor

START, BEND, END, RADII, COLOURS, OPACITY = (
    slice(*ends) for ends in ((0, 2), (2, 4), (4, 6), (6, 8), (8, 14), (14, 15))
)
"""Where each lies among the 15. BEND places the curve's control point in the box that its ends span."""

RADIUS_UNIT = 1 / 4
MARGIN = 1 / 8
"""The furthest that a stroke reaches beyond its block. A window is a block with this margin."""

_NEWTON_STEPS = 2


def window_points(block: int, device: torch.device) -> Tensor:
    """2 x P: the x and y of each pixel of the window around a block of this many pixels a side."""
    margin = round(block * MARGIN)
    axis = (torch.arange(-margin, block + margin, device=device) + 0.5) / block
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy")).flatten(1)


def rasterise(strokes: Tensor, points: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
    """For N x 15 strokes, the colour (N x 3 x P) and the opacity (N x 1 x P) at each point."""
    polynomials = _polynomials(strokes)
    # The deepest disc is a maximum, so its moving adds nothing to the gradient.
    along = _deepest_disc(polynomials.detach(), points)
    centre, radius, colour = (polynomials @ torch.cat([torch.ones_like(along), along, along * along], 1)).split(
        [2, 1, 3], 1
    )
    depth = radius - _length(points - centre)
    return colour, (depth * sharpness).sigmoid() * strokes[:, OPACITY, None]


def _polynomials(strokes: Tensor) -> Tensor:
    """N x 6 x 3: x, y, radius, red, green and blue, each as the factors of 1, t and t² along the stroke."""
    start, bend, end, first_radius, last_radius, first_colour, last_colour, _ = strokes.split(
        [2, 2, 2, 1, 1, 3, 3, 1], 1
    )
    first = torch.cat([start, first_radius * RADIUS_UNIT, first_colour], 1)
    change = torch.cat([end, last_radius * RADIUS_UNIT, last_colour], 1) - first
    linear = change * torch.nn.functional.pad(2 * bend, (0, 4), value=1.0)
    return torch.stack([first, linear, change - linear], 2)


def _deepest_disc(polynomials: Tensor, points: Tensor) -> Tensor:
    """N x 1 x P: the t of the disc that each point lies deepest in, or least far from. Gauss-Newton from the middle."""
    constant, linear, square = polynomials[:, :2, :, None].unbind(2)
    widening, from_start = polynomials[:, 2:3, 1:2], points - constant
    along = torch.full_like(widening, 0.5)
    for _ in range(_NEWTON_STEPS):
        mean_velocity = linear + square * along
        offset, velocity = from_start - mean_velocity * along, mean_velocity + square * along
        slope = _dot(offset, velocity) + widening * _length(offset)
        along = (along + slope / (_dot(velocity, velocity) + 1e-6)).clamp_(0, 1)
    return along


def _dot(first: Tensor, second: Tensor) -> Tensor:
    x, y = (first * second).split(1, 1)
    return x + y


def _length(vectors: Tensor) -> Tensor:
    return (_dot(vectors, vectors) + 1e-8).sqrt()
