"""Several backbones as one, named `A+B`."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.nn import functional as F

from dgcli.models.backbones.base import Backbone, BackboneSpec

LIBRARY = "joined"


def join_features(features: Sequence[Tensor]) -> Tensor:
    """Side by side, each at unit length, so that no part outweighs another by its scale."""
    return torch.cat([F.normalize(part.float()) for part in features], 1)


def joined_spec(name: str, specs: Sequence[BackboneSpec]) -> BackboneSpec:
    config, features = {"parts": [asdict(spec) for spec in specs]}, sum(spec.features for spec in specs)
    return BackboneSpec(name, LIBRARY, config, (0.0,) * 3, (1.0,) * 3, features)


def part_specs(spec: BackboneSpec) -> list[BackboneSpec]:
    """What each part would be alone. A single backbone is its own only part."""
    return TypeAdapter(list[BackboneSpec]).validate_python(spec.config["parts"]) if spec.library == LIBRARY else [spec]


class JoinedBackbone(Backbone):
    """Takes values of 0 to 1, which each part normalises in its own way."""

    statistics: Tensor

    def __init__(self, name: str, parts: Sequence[Backbone]) -> None:
        specs = [part.spec for part in parts]
        super().__init__(joined_spec(name, specs), nn.ModuleList(parts))
        statistics = torch.tensor([[spec.mean, spec.std] for spec in specs], dtype=torch.float32)
        self.register_buffer("statistics", statistics, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return join_features([part(own) for part, own in self._inputs(images)])

    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The parts' grids are stacked at the finest one's size."""
        pooled, grids = zip(*(part.forward_with_grid(own) for part, own in self._inputs(images)), strict=True)
        size = max(grid.shape[2:] for grid in grids)
        return join_features(pooled), join_features([F.interpolate(g.float(), size, mode="bilinear") for g in grids])

    def parts(self) -> list[Backbone]:
        return list(self.body)

    def _inputs(self, images: Tensor) -> list[tuple[Backbone, Tensor]]:
        statistics = self.statistics[..., None, None]
        return [(part, (images - mean) / std) for part, (mean, std) in zip(self.body, statistics, strict=True)]
