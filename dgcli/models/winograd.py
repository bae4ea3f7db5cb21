"""3 × 3 convolutions that train faster on a CPU, by Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, 2016).

They take most of a ResNet's time, and PyTorch already runs them at the processor's rate of multiplication. Here a tile
of 6 × 6 inputs and the kernel are both evaluated at 36 points, multiplied there, and interpolated to 4 × 4 outputs,
which takes a quarter of the multiplications.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
"""With infinity as the sixth. They round less than the usual ±1 and ±2."""
_FEWEST_CHANNELS = 64
_FEWEST_TILES = 64
"""With fewer of either, the transforms cost more than they save."""
_CHUNK_NUMBERS = 25_000
"""Tiles × channels that are transformed at once, so that they stay in the processor's cache."""


def _powers(count: int) -> Tensor:
    """Returns the 6 × `count` matrix that evaluates a polynomial at the points."""
    at_points = torch.linalg.vander(torch.tensor(_POINTS, dtype=torch.float64), N=count)
    return torch.cat([at_points, torch.eye(count, dtype=torch.float64)[-1:]])


def _on_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_INPUT = _on_both_axes(_powers(6).inverse().T)
_KERNEL = _on_both_axes(_powers(3))
_OUTPUT = _on_both_axes(_powers(4))


class WinogradConv2d(nn.Conv2d):
    """A convolution that uses Winograd's method in training. Its predictions are PyTorch's own, to the last bit."""

    def forward(self, x: Tensor) -> Tensor:
        is_plain_float = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if self.training and is_plain_float and len(x) * _tiles_per_image(x) >= _FEWEST_TILES:
            return _Convolution.apply(x, self.weight)
        return super().forward(x)


def use_winograd(network: nn.Module) -> None:
    """Makes each convolution that gains from it a `WinogradConv2d`. Its parameters and their names stay."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and _gains(layer):
            layer.__class__ = WinogradConv2d


def _gains(layer: nn.Conv2d) -> bool:
    is_plain = layer.stride == layer.dilation == layer.padding == (1, 1) and layer.padding_mode == "zeros"
    is_wide = layer.groups == 1 and min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
    return layer.kernel_size == (3, 3) and layer.bias is None and is_plain and is_wide


class _Convolution(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        kernels = _transform_kernels(weight)
        y = _empty_images(x, len(weight))
        for rows in _chunks(x):
            y[rows] = _interpolate(_transform_tiles(x[rows], _INPUT) @ kernels, y[rows])
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The input's gradient is a convolution with the flipped kernels, and the weight's shares its tiles."""
        x, weight = ctx.saved_tensors
        kernels = _transform_kernels(weight.flip(2, 3).transpose(0, 1))
        x_gradient = _empty_images(gradient, x.shape[1])
        kernels_gradient = gradient.new_zeros(kernels.shape)
        for rows in _chunks(gradient):
            tiles = _transform_tiles(gradient[rows], _INPUT)
            x_gradient[rows] = _interpolate(tiles @ kernels, x[rows])
            kernels_gradient.baddbmm_(tiles.mT, _transform_tiles(x[rows], _OUTPUT))
        flipped = (_KERNEL.T @ kernels_gradient.flatten(1)).view(3, 3, *weight.shape[:2])
        return x_gradient, flipped.flip(0, 1).permute(2, 3, 0, 1)


def _tiles_per_image(x: Tensor) -> int:
    return math.ceil(x.shape[2] / 4) * math.ceil(x.shape[3] / 4)


def _chunks(x: Tensor) -> list[slice]:
    """Splits a batch. Wide layers take more tiles at once, since each chunk reads all the kernels."""
    channels = x.shape[1]
    size = math.ceil(max(_CHUNK_NUMBERS / channels, channels) / _tiles_per_image(x))
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _empty_images(like: Tensor, channels: int) -> Tensor:
    count, _, height, width = like.shape
    strides = (height * width * channels, 1, width * channels, channels)  # channels last
    return like.new_empty_strided((count, channels, height, width), strides)


def _transform_kernels(weight: Tensor) -> Tensor:
    """Returns 36 × inputs × outputs."""
    outputs, inputs = weight.shape[:2]
    return (_KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, outputs, inputs).mT


def _transform_tiles(x: Tensor, transform: Tensor) -> Tensor:
    """Returns 36 × tiles × channels. `_OUTPUT` reads each tile's 4 × 4 pixels, and `_INPUT` their border too."""
    _, channels, height, width = x.shape
    side = math.isqrt(transform.shape[1])
    border = (side - 4) // 2
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, border, border + -width % 4, border, border + -height % 4))
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).movedim(3, 5).reshape(-1, side * side, channels)
    return transform.expand(len(tiles), -1, -1).bmm(tiles).transpose(0, 1)


def _interpolate(products: Tensor, like: Tensor) -> Tensor:
    """Turns 36 × tiles × channels into images of the shape of `like`."""
    count, channels, height, width = like.shape
    rows = math.ceil(height / 4)
    tiles = _OUTPUT.T.expand(products.shape[1], -1, -1).bmm(products.transpose(0, 1))
    images = tiles.view(count, rows, -1, 4, 4, channels).transpose(2, 3).reshape(count, 4 * rows, -1, channels)
    return images[:, :height, :width].permute(0, 3, 1, 2)
