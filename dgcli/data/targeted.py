"""The augmentations of the setting `augment`, each aimed at one way in which domains differ.

They work on whole batches, on any device. Every value is drawn on the host for the whole batch, so an image gets the
same view whichever rank loads it.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.data.augment import apply_colours, upload
from dgcli.data.transforms import draw_colours

_ZOOM = 0.5
"""The logarithm of the largest factor."""
_SHIFT = 0.1
"""As a share of half the image's side."""
_BLACK_LEVEL = 0.02
"""Keeps the optical density of black finite."""
_GAMMA = 0.4
_EXPOSURE = 0.12
_STAIN_GAIN = 0.3
_STAIN_MIXING = 0.15
_WHITE_BALANCE = 0.12
_SHARPEN = 0.5
_BLUR_WIDTH = 0.05
"""As a share of the image's side."""
_NOISE = 0.04
_TEXTURE = (-0.15, 0.25)
"""The range of the standard deviation in log brightness. A negative draw leaves the image alone."""
_TEXTURE_GRIDS = (2, 4, 8, 16, 32, 64)
_RANDAUGMENT_OPERATIONS = 2
_RANDAUGMENT_MAGNITUDE = 0.3


@dataclass(frozen=True)
class ShardDraws:
    """Draws values for a batch of `count` images, and returns those of `rows`."""

    rng: np.random.Generator
    count: int
    rows: slice
    device: torch.device

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return upload(self.rng.uniform(low, high, (self.count, *shape))[self.rows], self.device, torch.float32)

    def integers(self, stop: int) -> np.ndarray:
        return self.rng.integers(stop, size=self.count)[self.rows]


def augment_batch(images: Tensor, names: Collection[str], size: int, draws: ShardDraws) -> Tensor:
    """Returns a random view of the central `size` pixels of each of N x 3 x S x S images, with values of 0 to 1.

    The pixels around the centre come into view when it is turned or zoomed out. Beyond them, the image is mirrored.
    """
    images = _move(images, names, size, draws)
    if "light" in names or "stain" in names:
        images = _mix_densities(images, names, draws)
    if "colour" in names:
        images = apply_colours(images, draw_colours(draws.rng, draws.count)[draws.rows])
    if "randaugment" in names:
        images = _randaugment(images, draws)
    if "blur" in names:
        images = torch.lerp(images, _box_blur(images), draws.uniform(-_SHARPEN, 1, 1, 1, 1))
    if "noise" in names:  # one pattern serves the whole batch, since drawing one for each image is slow
        pattern = upload(draws.rng.standard_normal((size, size), np.float32), images.device)
        images = images.addcmul_(pattern, draws.uniform(-_NOISE, _NOISE, 1, 1, 1))
    if "texture" in names:
        images = images * (_fractal_noise(size, draws) * draws.uniform(*_TEXTURE, 1, 1, 1).relu()).exp_()
    return images.clamp_(0, 1)


def central_square(images: Tensor, size: int) -> Tensor:
    """Returns the central `size` pixels of N x C x S x S images."""
    margin = (images.shape[2] - size) // 2
    return images[:, :, margin : margin + size, margin : margin + size]


def _move(images: Tensor, names: Collection[str], size: int, draws: ShardDraws) -> Tensor:
    """Flips, turns, zooms and shifts each image, in one resampling."""
    if not {"flip", "turn", "rotate", "zoom"}.intersection(names):
        return central_square(images, size).contiguous()
    ones = images.new_ones(len(images))
    mirror = draws.uniform(-1, 1).sign() if "flip" in names else ones
    angle = 0 * ones
    if "rotate" in names:
        angle = draws.uniform(-math.pi, math.pi)
    elif "turn" in names:
        angle = draws.uniform(0, 4).floor() * (math.pi / 2)
    scale = ones
    shift = images.new_zeros(len(images), 2)
    if "zoom" in names:
        scale = draws.uniform(-_ZOOM, _ZOOM).exp()
        shift = draws.uniform(-_SHIFT, _SHIFT, 2)

    cos = scale * angle.cos()
    sin = scale * angle.sin()
    affine = torch.stack([cos * mirror, -sin, shift[:, 0], sin * mirror, cos, shift[:, 1]], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine * (size / images.shape[2]), [len(images), 3, size, size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _mix_densities(images: Tensor, names: Collection[str], draws: ShardDraws) -> Tensor:
    """Applies a random affine map to optical densities, in which stains add up (Tellez et al., 2019).

    A gain on all the densities is a change of gamma, and an offset is one of exposure.
    """
    mixing = torch.eye(3, device=images.device).expand(len(images), 3, 3)
    offset = images.new_zeros(len(images), 3, 1)
    if "light" in names:
        mixing = mixing * draws.uniform(-_GAMMA, _GAMMA, 1, 1).exp()
        offset += draws.uniform(-_EXPOSURE, _EXPOSURE, 1, 1)
    if "stain" in names:
        mixing = mixing * draws.uniform(1 - _STAIN_GAIN, 1 + _STAIN_GAIN, 3, 1)
        mixing += draws.uniform(-_STAIN_MIXING, _STAIN_MIXING, 3, 3)
        offset += draws.uniform(-_WHITE_BALANCE, _WHITE_BALANCE, 3, 1)
    logarithms = images.add_(_BLACK_LEVEL).log_().flatten(2)
    return torch.baddbmm(offset, mixing, logarithms).exp_().sub_(_BLACK_LEVEL).clamp_(0, 1).view_as(images)


def _fractal_noise(size: int, draws: ShardDraws) -> Tensor:
    """Returns N x 1 x S x S patterns with a standard deviation of 1, from smooth shading to fine grain."""
    roughness = draws.uniform(0.5, 1, 1, 1, 1)
    pattern = draws.uniform(-1, 1, 1, 1, 1)
    for octave, side in enumerate(_TEXTURE_GRIDS):
        detail = roughness**octave * draws.uniform(-1, 1, 1, side, side)
        pattern = F.interpolate(pattern, side, mode="bilinear") + detail
    pattern = F.interpolate(pattern, size, mode="bilinear")
    pattern = pattern - pattern.mean((2, 3), keepdim=True)
    return pattern / pattern.square().mean((2, 3), keepdim=True).sqrt()


def _box_blur(images: Tensor) -> Tensor:
    size = images.shape[2]
    radius = max(1, round(_BLUR_WIDTH * size / 2))
    padded = F.pad(images, (radius,) * 4, mode="replicate")
    width = 2 * radius + 1
    across = padded[:, :, :, :size].clone()
    for start in range(1, width):
        across += padded[:, :, :, start : start + size]
    total = across[:, :, :size].clone()
    for start in range(1, width):
        total += across[:, :, start : start + size]
    return total.div_(width**2)


def _randaugment(images: Tensor, draws: ShardDraws) -> Tensor:
    """Applies RandAugment (Cubuk et al., 2020). The images that drew the same operation and sign take it together."""
    operations = _randaugment_operations(images.shape[2])
    for _ in range(_RANDAUGMENT_OPERATIONS):
        drawn = draws.integers(2 * len(operations))
        for number in np.unique(drawn).tolist():
            rows = upload(np.flatnonzero(drawn == number), images.device)
            strength = _RANDAUGMENT_MAGNITUDE if number % 2 else -_RANDAUGMENT_MAGNITUDE
            images[rows] = operations[number // 2](images[rows], strength)
    return images


def _randaugment_operations(size: int) -> list[Callable[[Tensor, float], Tensor]]:
    """Returns the fourteen operations, each of which takes a strength from -1 to 1."""
    from torchvision.transforms.v2 import functional as vision

    def warp(images: Tensor, shear: tuple[float, float] = (0, 0), shift: tuple[float, float] = (0, 0)) -> Tensor:
        degrees = [math.degrees(math.atan(0.3 * part)) for part in shear]
        return vision.affine(images, angle=0, translate=[0.45 * size * part for part in shift], scale=1, shear=degrees)

    return [
        lambda images, _: images,
        lambda images, strength: warp(images, shear=(strength, 0)),
        lambda images, strength: warp(images, shear=(0, strength)),
        lambda images, strength: warp(images, shift=(strength, 0)),
        lambda images, strength: warp(images, shift=(0, strength)),
        lambda images, strength: vision.rotate(images, 30 * strength),
        lambda images, strength: vision.adjust_brightness(images, 1 + 0.9 * strength),
        lambda images, strength: vision.adjust_saturation(images, 1 + 0.9 * strength),
        lambda images, strength: vision.adjust_contrast(images, 1 + 0.9 * strength),
        lambda images, strength: vision.adjust_sharpness(images, 1 + 0.9 * strength),
        lambda images, strength: vision.posterize(images, 8 - round(4 * abs(strength))),
        lambda images, strength: vision.solarize(images, 1 - abs(strength)),
        lambda images, _: vision.autocontrast(images),
        lambda images, _: vision.equalize(images),
    ]
