"""Which networks a run could fine-tune, given its flags and its methods, and what each costs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from dgcli.auto import candidates
from dgcli.auto.candidates import Tunable
from dgcli.config.names import SettingNames
from dgcli.config.resolve import parse_flags
from dgcli.config.run_config import AUTO, RunConfig
from dgcli.core.cache import SEARCHES
from dgcli.models.backbone_names import backbone_parts
from dgcli.models.backbone_sizes import backbone_size
from dgcli.models.backbones import identity_of, load_backbone
from dgcli.models.layers import transformer_blocks

_SIZES = (112, 224)
_TRANSFORMER_LR = 5e-5
_CONVOLUTIONAL_LR = 2e-4
_LAYER_DECAY = 0.9


@dataclass(frozen=True)
class _Inspection:
    gmacs: float
    is_transformer: bool


def given_for_all_methods(config: RunConfig) -> dict[str, Any]:
    """Returns the values from the flags, except the methods' own hyper-parameters."""
    names = SettingNames(config.methods)
    return {name: value for name, value in parse_flags(config.request, names).items() if name not in names.owners}


def tunables(config: RunConfig) -> list[Tunable]:
    """Returns the networks to try, the cheapest first. Raises `UserError` if the user's own cannot be loaded."""
    networks = list(candidates.TUNABLE)
    given = given_for_all_methods(config)
    size = given.get("image_size")
    if len(backbone_parts(config.backbone)) > 1:
        return []
    if config.backbone != AUTO:
        networks = [network for network in networks if network.backbone == config.backbone]
        networks = networks or _users_backbone(config.backbone, size)
    elif any(needs.convolutions for needs in config.needs.values()):
        networks = [network for network in networks if network.is_convolutional]
    elif given.keys() & {"depth", "lora_rank"}:
        networks = [network for network in networks if not network.is_convolutional]
    if size:
        networks = sorted((network.at_size(size) for network in networks), key=lambda network: network.gmacs)
    return networks


def forward_gmacs(name: str, image_size: int) -> float:
    """Returns the billions of multiplications for one image's features. A backbone that is not known is loaded."""
    total = 0.0
    for part in backbone_parts(name):
        known = backbone_size(part, image_size)
        total += known.gmacs if known else _inspect(part, image_size).gmacs
    return total


def _users_backbone(name: str, size: int | None) -> list[Tunable]:
    sizes = [size] if size else _SIZES
    inspection = _inspect(name, sizes[-1])
    if inspection.is_transformer:
        network = Tunable(name, sizes[-1], inspection.gmacs, _TRANSFORMER_LR, layer_decay=_LAYER_DECAY)
    else:
        network = Tunable(name, sizes[-1], inspection.gmacs, _CONVOLUTIONAL_LR, is_convolutional=True)
    return [network.at_size(size) for size in sizes]


def _inspect(name: str, image_size: int) -> _Inspection:
    def inspect() -> _Inspection:
        backbone = load_backbone(name, image_size, pretrained=False)
        with FlopCounterMode(display=False) as counter:
            backbone(torch.zeros(1, 3, image_size, image_size))
        return _Inspection(counter.get_total_flops() / 2e9, transformer_blocks(backbone) is not None)

    return SEARCHES.value(["inspection", identity_of(name), image_size], _Inspection, inspect)
