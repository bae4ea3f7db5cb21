"""The whitening and colouring transform (Li et al., 2017) on the 16× smaller networks of Wang et al. (2020)."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from builders.styles.checkpoints import load_checkpoint
from builders.styles.convolutions import Enlarging, Halving, PaddedRelu

LEVELS = (1, 2, 3, 4, 5)
STRENGTH = 0.6
_SMALLEST_EIGENVALUE = 1e-5
_LUMA = (0.299, 0.587, 0.114)
_WIDTHS = {11: 16, 12: 16, 21: 32, 22: 32, 31: 64, 32: 64, 33: 64, 34: 64, 41: 128, 42: 128, 43: 128, 44: 128, 51: 128}
_AFTER_POOLING = (21, 31, 41, 51)
_TRAINING_AIDS = ("_aux.weight", "_aux.bias")


def _layers(level: int) -> list[tuple[int, int, int]]:
    """The number, inputs and outputs of each convolution in a level's encoder."""
    widths = {11: 24} if level == 1 else {number: n for number, n in _WIDTHS.items() if number <= 10 * level + 1}
    return list(zip(widths, [3, *widths.values()], widths.values(), strict=False))


def _convolution(number: int, inputs: int, outputs: int) -> dict[str, nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
    return {f"conv{number}": convolution, f"relu{number}": nn.ReLU(inplace=True)}


def encoder(level: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv0=nn.Conv2d(3, 3, 1))
    for number, inputs, outputs in _layers(level):
        if number in _AFTER_POOLING:
            layers[f"pool{number}"] = nn.MaxPool2d(2)
        layers.update(_convolution(number, inputs, outputs))
    return nn.Sequential(layers)


def decoder(level: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, inputs, outputs in reversed(_layers(level)):
        layers.update(_convolution(number, outputs, inputs))
        if number in _AFTER_POOLING:
            layers[f"enlarge{number}"] = nn.Upsample(scale_factor=2)
    return nn.Sequential(layers)


def _rearranged(network: nn.Module) -> nn.Sequential:
    layers: list[nn.Module] = []
    for layer in network.children():
        before = layers[-1] if layers else None
        if isinstance(layer, nn.MaxPool2d):  # the ReLU commutes with it, and has less to do afterwards
            layers.insert(-1, Halving())
        elif isinstance(layer, nn.Conv2d) and isinstance(before, nn.Upsample):
            layers[-1] = Enlarging(layer)
        elif isinstance(layer, nn.Conv2d) and isinstance(before, nn.ReLU):
            layer.padding, layer.padding_mode = (0, 0), "zeros"
            layers[-1:] = [PaddedRelu(), layer]
        else:
            layers.append(layer)
    return nn.Sequential(*layers)


def _pixels(features: Tensor) -> Tensor:
    """Batch × pixels × channels, which is a view of a channels-last tensor."""
    return features.flatten(2).transpose(1, 2)


def _statistics(features: Tensor, power: float, sums: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """Each image's channel means, and its covariance to the given power, in float64 on the CPU."""
    pixels = _pixels(features)
    pixels = (pixels.cpu() if pixels.is_mps else pixels).to(sums, copy=True)  # MPS has no float64
    mean = pixels.mean(1, keepdim=True)
    pixels -= mean
    values, vectors = torch.linalg.eigh((pixels.mT @ pixels).cpu().double() / (pixels.shape[1] - 1))
    scales = torch.where(values < _SMALLEST_EIGENVALUE, 0, values**power)
    return mean.cpu().double(), (vectors * scales[:, None]) @ vectors.mT


class Wct(nn.Module):
    """Gives a photo the brushwork of a painting. Its hues stay, so that the captions' colours remain true."""

    multiple = 16
    rearranged = False

    def __init__(self, encoders: Sequence[nn.Module], decoders: Sequence[nn.Module], painting: Image.Image) -> None:
        super().__init__()
        self.encoders, self.decoders = nn.ModuleList(encoders), nn.ModuleList(decoders)
        pixels = torch.from_numpy(np.array(painting)).permute(2, 0, 1)[None] / 255
        with torch.no_grad():
            self.styles = [_statistics(encode(pixels), 0.5) for encode in encoders]

    def rearrange(self) -> None:
        self.rearranged = True
        self.encoders, self.decoders = (
            nn.ModuleList(map(_rearranged, part)) for part in (self.encoders, self.decoders)
        )

    def _restyle(self, features: Tensor, level: int) -> Tensor:
        """Whitening, colouring and blending are all linear, so they meet the pixels as one matrix."""
        rounded = self.rearranged and features.dtype == torch.bfloat16  # far more than sums in float32 will be
        mean, whiten = _statistics(features, -0.5, torch.float32 if rounded else torch.float64)
        style_mean, colour = self.styles[level]
        matrix = STRENGTH * whiten @ colour + (1 - STRENGTH) * torch.eye(len(whiten[0]), dtype=torch.float64)
        blended_mean = STRENGTH * style_mean + (1 - STRENGTH) * mean
        mean, matrix, blended_mean = (x.float().to(features.device) for x in (mean, matrix, blended_mean))
        styled = torch.baddbmm(blended_mean, _pixels(features) - mean, matrix).to(features.dtype)
        return styled.unflatten(1, features.shape[2:]).permute(0, 3, 1, 2)

    def forward(self, levels: Tensor) -> Tensor:
        x = (levels / 255).to(next(self.parameters()).dtype)
        for level in reversed(range(len(self.styles))):
            x = self.decoders[level](self._restyle(self.encoders[level](x), level))
        change = x.float().clamp(0, 1) * 255 - levels
        # Adding the same amount to R, G and B moves Y and leaves Cb and Cr alone.
        return (levels + (change * levels.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)).round()


def load(encoder_files: Sequence[Path], decoder_files: Sequence[Path], painting: Image.Image) -> Wct:
    encoders, decoders = [encoder(level) for level in LEVELS], [decoder(level) for level in LEVELS]
    for role, networks, files in (("encoder", encoders, encoder_files), ("decoder", decoders, decoder_files)):
        for level, network, path in zip(LEVELS, networks, files, strict=True):
            load_checkpoint(network, path, f"the 16x WCT {role} of level {level}", _TRAINING_AIDS)
    return Wct(encoders, decoders, painting)
