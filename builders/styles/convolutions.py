"""Convolutions rearranged to cost a CPU less. Each computes the same function as the layer that it is made from."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_BLOCK = 4


def _depth_to_space(x: Tensor, side: int) -> Tensor:
    """Channels that are ordered by row, column and colour become side × side pixels, in channels-last order."""
    blocks = x.permute(0, 2, 3, 1).unflatten(3, (side, -1)).transpose(2, 3)
    return blocks.reshape(len(x), x.shape[2] * side, x.shape[3] * side, -1).permute(0, 3, 1, 2)


class Blocked(nn.Module):
    """A layer with three outputs leaves most of each vector register empty. This one gives 4 × 4 pixels at a time."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        shifts = [
            (column, _BLOCK - 1 - column, row, _BLOCK - 1 - row) for row in range(_BLOCK) for column in range(_BLOCK)
        ]
        self.weight = nn.Parameter(torch.cat([functional.pad(layer.weight, shift) for shift in shifts]))
        self.bias = nn.Parameter(layer.get_parameter("bias").repeat(_BLOCK**2))
        self.padding = layer.padding

    def forward(self, x: Tensor) -> Tensor:
        return _depth_to_space(functional.conv2d(x, self.weight, self.bias, _BLOCK, self.padding), _BLOCK)


class Winograd(nn.Module):
    """An unpadded 3 × 3 layer without its bias, in half the multiplications: F(4, 3) of Lavin and Gray (2016), by rows.

    It interpolates at 0, ±A, ±B and infinity, which round less than the usual ±1 and ±2.
    """

    A, B = 0.625, 1.5

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        points = torch.tensor([0, self.A, -self.A, self.B, -self.B], dtype=torch.float64)
        scales = (points[:, None] - points + torch.eye(5)).prod(1, keepdim=True)
        transform = torch.cat([torch.linalg.vander(points, N=3) / scales, points.new_tensor([[0, 0, 1]])]).float()
        self.kernels = nn.ParameterList(torch.einsum("pr,oirc->poic", transform, layer.weight)[:, :, :, None].unbind())

    def forward(self, x: Tensor) -> Tensor:
        a, b, height = self.A, self.B, x.shape[2] - 2
        if height % 4:
            x = functional.pad(x, (0, 0, 0, -height % 4))
        d = [x[:, :, row : x.shape[2] - 5 + row : 4] for row in range(6)]
        even_a, odd_a = d[4].sub(d[2], alpha=b * b), d[3].sub(d[1], alpha=b * b)
        even_b, odd_b = d[4].sub(d[2], alpha=a * a), d[3].sub(d[1], alpha=a * a)
        inputs = (
            even_a.sub(d[2].sub(d[0], alpha=b * b), alpha=a * a),
            even_a.add(odd_a, alpha=a),
            even_a.sub_(odd_a, alpha=a),
            even_b.add(odd_b, alpha=b),
            even_b.sub_(odd_b, alpha=b),
            d[5].sub(d[3], alpha=b * b).sub_(odd_a, alpha=a * a),
        )
        m = [functional.conv2d(rows, kernel) for rows, kernel in zip(inputs, self.kernels, strict=True)]
        sum_a, difference_a, sum_b, difference_b = m[1] + m[2], m[1].sub_(m[2]), m[3] + m[4], m[3].sub_(m[4])
        y = x.new_empty(len(x), x.shape[2] - 2, x.shape[3] - 2, m[0].shape[1]).permute(0, 3, 1, 2)
        torch.add(m[0].add_(sum_a), sum_b, out=y[:, :, 0::4])
        torch.add(m[5].add_(difference_a, alpha=a**3), difference_b, alpha=b**3, out=y[:, :, 3::4])
        torch.add(difference_a.mul_(a), difference_b, alpha=b, out=y[:, :, 1::4])
        torch.add(sum_a.mul_(a * a), sum_b, alpha=b * b, out=y[:, :, 2::4])
        return y[:, :, :height]


class Enlarging(nn.Module):
    """Doubling by nearest neighbour and then a reflect-padded 3 × 3 layer, as one 2 × 2 layer on the small image."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        # Of an output pixel's three taps, the first two fall on one small pixel, or the last two do.
        taps = torch.tensor([[[1.0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])
        self.weight = nn.Parameter(torch.einsum("yar,xbc,oirc->yxoiab", taps, taps, layer.weight).flatten(0, 2))
        self.bias = nn.Parameter(layer.get_parameter("bias").repeat(4))

    def forward(self, x: Tensor) -> Tensor:
        pixels = functional.conv2d(functional.pad(x, (1, 1, 1, 1), "replicate"), self.weight, self.bias)
        return _depth_to_space(pixels, 2)[:, :, 1:-1, 1:-1]


class Halving(nn.Module):
    """2 × 2 max pooling of even sides, without the indices that PyTorch's own finds too."""

    def forward(self, x: Tensor) -> Tensor:
        x = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])
        return torch.maximum(x[..., 0::2], x[..., 1::2])


class PaddedRelu(nn.Module):
    """A ReLU and reflection by one pixel, in one pass over the image."""

    def forward(self, x: Tensor) -> Tensor:
        padded = x.new_empty(len(x), x.shape[2] + 2, x.shape[3] + 2, x.shape[1]).permute(0, 3, 1, 2)
        torch.clamp_min(x, 0, out=padded[:, :, 1:-1, 1:-1])
        padded[:, :, 0], padded[:, :, -1] = padded[:, :, 2], padded[:, :, -3]
        padded[..., 0], padded[..., -1] = padded[..., 2], padded[..., -3]
        return padded
