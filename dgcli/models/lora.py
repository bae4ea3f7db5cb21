"""Low-rank fine-tuning (Hu et al., 2022) of a transformer's attention layers."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from dgcli.core.errors import UserError

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "heads")


class LowRankUpdate(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def attention_projections(backbone: nn.Module) -> list[nn.Module]:
    """The linear maps in each attention layer, which is an innermost module that has a number of heads."""

    def has_heads(module: nn.Module) -> bool:
        return any(isinstance(getattr(module, count, None), int) for count in _HEAD_COUNTS)

    layers = [module for module in backbone.modules() if [m for m in module.modules() if has_heads(m)] == [module]]
    return [m for layer in layers for m in layer.modules() if isinstance(m, nn.Linear | nn.MultiheadAttention)]


def add_lora(backbone: nn.Module, rank: int, stored: Iterable[str] = ()) -> None:
    """Freeze `backbone`, and give each attention projection an update of that rank, which starts at zero.

    A saved model gives the keys of its backbone's weights as `stored`, and gets its updates where it had them.
    """
    updated = dict.fromkeys(key.partition(".parametrizations.")[0] for key in stored if ".parametrizations." in key)
    projections = [backbone.get_submodule(name) for name in updated] or attention_projections(backbone)
    if not projections:
        raise UserError("lora_rank needs a backbone with attention layers. Choose a ViT, or --set lora_rank=0.")
    backbone.requires_grad_(False)
    for module in projections:
        name = "in_proj_weight" if isinstance(module, nn.MultiheadAttention) else "weight"
        # On the weight, not around the layer: fused attention reads the weight without calling its layer.
        parametrize.register_parametrization(module, name, LowRankUpdate(getattr(module, name), rank))
