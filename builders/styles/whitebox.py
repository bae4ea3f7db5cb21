"""The white-box cartoonizer (Wang and Yu, 2020), read from its TensorFlow checkpoint without TensorFlow."""

from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from builders.styles.checkpoints import REMEDY, check_finite
from builders.styles.convolutions import Blocked
from dgcli.core.errors import UserError

_BLOCKS = 4
_GUIDE_EPSILON = 0.005
_LAYERS = {  # name in the checkpoint: inputs, outputs, kernel, stride
    "Conv": (3, 32, 7, 1),
    "Conv_1": (32, 32, 3, 2),
    "Conv_2": (32, 64, 3, 1),
    "Conv_3": (64, 64, 3, 2),
    "Conv_4": (64, 128, 3, 1),
    **{f"block_{block}/conv{half}": (128, 128, 3, 1) for block in range(_BLOCKS) for half in (1, 2)},
    "Conv_5": (128, 64, 3, 1),
    "Conv_6": (64, 64, 3, 1),
    "Conv_7": (64, 32, 3, 1),
    "Conv_8": (32, 32, 3, 1),
    "Conv_9": (32, 3, 7, 1),
}


def _enlarge(x: Tensor) -> Tensor:
    """TensorFlow 1's bilinear doubling: even outputs copy an input, odd ones lie halfway to the next."""
    height, width = x.shape[2:]
    extended = functional.pad(x, (0, 1, 0, 1), mode="replicate")
    size = (2 * height + 1, 2 * width + 1)
    return functional.interpolate(extended, size, mode="bilinear", align_corners=True)[:, :, :-1, :-1]


def _local_sum(x: Tensor) -> Tensor:
    x = functional.pad(x, (1, 1, 1, 1))
    x = x[..., :-2] + x[..., 1:-1] + x[..., 2:]
    return x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :]


def _guided_filter(guide: Tensor, image: Tensor) -> Tensor:
    """Fit `image` as a linear function of `guide` in each 3×3 window, which brings back the photo's edges."""
    inside = _local_sum(torch.ones_like(guide[:1, :1]))

    def mean(x: Tensor) -> Tensor:
        return _local_sum(x) / inside

    guide_mean, image_mean = mean(guide), mean(image)
    slope = (mean(guide * image) - guide_mean * image_mean) / (mean(guide * guide) - guide_mean**2 + _GUIDE_EPSILON)
    return mean(slope) * guide + mean(image_mean - slope * guide_mean)


class WhiteBox(nn.Module):
    multiple = 4

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleDict()
        for name, (inputs, outputs, kernel, stride) in _LAYERS.items():
            self.layers[name] = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2 if stride == 1 else 0)

    def rearrange(self) -> None:
        self.layers["Conv_9"] = Blocked(cast(nn.Conv2d, self.layers["Conv_9"]))

    def _apply_layers(self, x: Tensor, *names: str) -> Tensor:
        for name in names:
            if _LAYERS[name][3] == 2:  # TensorFlow's SAME pads the bottom and the right only
                x = functional.pad(x, (0, 1, 0, 1))
            x = functional.leaky_relu_(self.layers[name](x), 0.2)
        return x

    def forward(self, levels: Tensor) -> Tensor:
        bgr = levels.flip(1) / 127.5 - 1
        full = self._apply_layers(bgr.to(next(self.parameters()).dtype), "Conv")
        half = self._apply_layers(full, "Conv_1", "Conv_2")
        x = self._apply_layers(half, "Conv_3", "Conv_4")
        for block in range(_BLOCKS):
            x = self.layers[f"block_{block}/conv2"](self._apply_layers(x, f"block_{block}/conv1")).add_(x)
        x = half.add_(_enlarge(self._apply_layers(x, "Conv_5")))
        x = full.add_(_enlarge(self._apply_layers(x, "Conv_6", "Conv_7")))
        drawn = self.layers["Conv_9"](self._apply_layers(x, "Conv_8")).float()
        return (_guided_filter(bgr.contiguous(), drawn.contiguous()).flip(1) + 1) * 127.5


def load(path: Path) -> WhiteBox:
    """The data file is float32 arrays end to end, in the order of their names, so the index file is not needed."""
    network = WhiteBox()
    expected, found = 4 * sum(weight.numel() for weight in network.parameters()), path.stat().st_size
    if found != expected:
        raise UserError(f"{path} has {found:,} bytes, and the white-box cartoonizer has {expected:,}. {REMEDY}")
    weights = {}
    with path.open("rb") as file:
        for name, (inputs, outputs, kernel, _) in sorted(_LAYERS.items()):
            weights[f"{name}.bias"] = np.fromfile(file, "<f4", outputs)
            kernels = np.fromfile(file, "<f4", kernel * kernel * inputs * outputs)
            weights[f"{name}.weight"] = kernels.reshape(kernel, kernel, inputs, outputs).transpose(3, 2, 0, 1)
    network.layers.load_state_dict({key: torch.from_numpy(array.astype(np.float32)) for key, array in weights.items()})
    check_finite(network, path)
    return network
