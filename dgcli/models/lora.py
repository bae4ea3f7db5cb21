"""Low-rank fine-tuning (Hu et al., 2022) of a transformer's attention layers."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dgcli.core.errors import UserError


class LowRankUpdate(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def add_lora(backbone: nn.Module, rank: int) -> None:
    """Freeze `backbone`, and give each attention projection an update of that rank, which starts at zero."""
    projections = [
        (module, "in_proj_weight" if isinstance(module, nn.MultiheadAttention) else "weight")
        for name, module in backbone.named_modules()
        if isinstance(module, nn.Linear | nn.MultiheadAttention) and ("attn" in name or "attention" in name)
    ]
    if not projections:
        raise UserError("lora_rank needs a backbone with attention layers. Choose a ViT, or --set lora_rank=0.")
    backbone.requires_grad_(False)
    for module, name in projections:
        # On the weight, not around the layer: fused attention reads the weight without calling its layer.
        parametrize.register_parametrization(module, name, LowRankUpdate(getattr(module, name), rank))
