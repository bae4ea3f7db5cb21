"""CycleGAN's generator (Zhu et al., 2017). The layers' positions are the keys of the publisher's files."""

from pathlib import Path
from typing import cast

from torch import Tensor, nn

from builders.styles.checkpoints import load_checkpoint
from builders.styles.convolutions import Blocked, PaddedRelu, Winograd

_STALE_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _norm(channels: int) -> nn.Module:
    # Instance normalisation; unlike InstanceNorm2d, this form keeps a channels-last layout.
    return nn.GroupNorm(channels, channels, affine=False)


def _activated(convolution: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [convolution, _norm(convolution.out_channels), nn.ReLU(inplace=True)]


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_block = nn.Sequential(
            nn.ReflectionPad2d(1),
            *_activated(nn.Conv2d(channels, channels, 3)),
            nn.ReflectionPad2d(1),
            nn.Conv2d(channels, channels, 3),
            _norm(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv_block(x)


class CycleGan(nn.Module):
    multiple = 4

    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(
            nn.ReflectionPad2d(3),
            *_activated(nn.Conv2d(3, 64, 7)),
            *_activated(nn.Conv2d(64, 128, 3, stride=2, padding=1)),
            *_activated(nn.Conv2d(128, 256, 3, stride=2, padding=1)),
            *(_Block(256) for _ in range(9)),
            *_activated(nn.ConvTranspose2d(256, 128, 3, stride=2, padding=1, output_padding=1)),
            *_activated(nn.ConvTranspose2d(128, 64, 3, stride=2, padding=1, output_padding=1)),
            nn.ReflectionPad2d(3),
            nn.Conv2d(64, 3, 7),
        )

    def rearrange(self) -> None:
        for block in self.model:
            if isinstance(block, _Block):
                for position in (1, 5):  # the norm that follows each cancels its bias
                    block.conv_block[position] = Winograd(cast(nn.Conv2d, block.conv_block[position]))
                block.conv_block[3], block.conv_block[4] = PaddedRelu(), nn.Identity()
        self.model[-1] = Blocked(cast(nn.Conv2d, self.model[-1]))

    def forward(self, levels: Tensor) -> Tensor:
        x = (levels / 127.5 - 1).to(next(self.parameters()).dtype)
        return (self.model(x).float().tanh() + 1) * 127.5


def load(path: Path) -> CycleGan:
    network = CycleGan()
    load_checkpoint(network, path, "a CycleGAN generator with nine blocks", _STALE_STATISTICS)
    return network
