"""A backbone whose features include means of its patches."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.models.backbones.base import Backbone

_CENTRE_WIDTH = 0.3
"""A patch's weight is exp(-r² / this), where r is 1 for the patches in the middle of an edge."""


class PatchPooling(Backbone):
    """Concatenates a centre-weighted mean of a backbone's patches, their plain mean, and its own features.

    A class token describes what pretraining found important. The patches also hold textures that it ignores, and
    images that were cut around an object have it at their centre.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(replace(backbone.spec), backbone)
        self.channels_last = backbone.channels_last

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_with_grid(images)[0]

    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        try:
            features, grid = self.body.forward_with_grid(images)
        except NotImplementedError as error:
            raise UserError(f"{error} Use --set pooling=backbone.") from None
        squares = torch.linspace(-1, 1, grid.shape[2], device=grid.device).square()
        weights = (-(squares[:, None] + squares) / _CENTRE_WIDTH).flatten().softmax(0)
        patches = grid.flatten(2).float()
        return torch.cat([(patches * weights).sum(2), patches.mean(2), features.float()], 1), grid

    def stages(self) -> list[nn.Module]:
        return self.body.stages()

    def find_stages(self, images: Tensor) -> None:
        self.body.find_stages(images)

    def late_layers(self) -> list[nn.Module]:
        return self.body.late_layers()

    def checkpoint_activations(self) -> None:
        self.body.checkpoint_activations()
