"""A small network with no pretrained weights, for the demo and for trying a set-up offline."""

from itertools import pairwise

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dgcli.models.backbone_names import TINY
from dgcli.models.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Backbone, BackboneSpec

_WIDTHS = (3, 16, 32, 48, 64, 64)
_STRIDES = (2, 2, 2, 1, 1)


class TinyBackbone(Backbone):
    recompute = False

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_with_grid(images)[0]

    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        for stage in self.body:
            images = checkpoint(stage, images, use_reentrant=False) if self.recompute else stage(images)
        return images.mean((2, 3)), images

    def stages(self) -> list[nn.Module]:
        return list(self.body)

    def _enable_checkpointing(self) -> None:
        self.recompute = True


def load(name: str, image_size: int, pretrained: bool) -> Backbone:
    return rebuild(BackboneSpec(TINY, "tiny", {}, IMAGENET_MEAN, IMAGENET_STD))


def rebuild(spec: BackboneSpec) -> Backbone:
    stages = []
    for (before, after), stride in zip(pairwise(_WIDTHS), _STRIDES, strict=True):
        convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        stages.append(nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU()))
    return TinyBackbone(spec, nn.Sequential(*stages))
