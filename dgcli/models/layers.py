"""A backbone's layers in order, for cutting it short, freezing its start, and layer-wise learning rates."""

from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.models.backbones.base import Backbone


def transformer_blocks(backbone: Backbone) -> nn.ModuleList | nn.Sequential | None:
    """Returns the container of a plain transformer's blocks, which is its largest list of layers of one type."""
    if backbone.stages():
        return None
    containers = [
        module
        for module in backbone.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len({type(layer) for layer in module}) == 1
    ]
    return max(containers, key=lambda module: sum(weight.numel() for weight in module.parameters()), default=None)


def keep_first_blocks(backbone: Backbone, depth: int) -> None:
    """Removes a transformer's blocks after the first `depth`. Its final norm and pooling stay."""
    blocks = transformer_blocks(backbone)
    # Only then can a saved model be built again without the blocks that it lacks.
    declared = getattr(backbone.body.config, "num_hidden_layers", 0) if backbone.spec.library == "transformers" else 0
    if blocks is None or len(blocks) != declared:
        raise UserError(
            f"depth needs a vision transformer from transformers, such as hf:facebook/dinov2-small, which "
            f"{backbone.spec.name} is not. Use --set depth=0."
        )
    if depth > len(blocks):
        raise UserError(f"{backbone.spec.name} has {len(blocks)} blocks, so depth cannot be {depth}. Lower it.")
    del blocks[depth:]


def heights(backbone: Backbone) -> dict[Tensor, int]:
    """Returns, for each parameter, how many blocks or stages follow its own.

    What comes before the first block, such as the patch embedding, lies one below it. Any other parameter outside the
    blocks goes with the one before it.
    """
    layers = list(transformer_blocks(backbone) or backbone.stages())
    if not layers:
        raise UserError(
            f"dgcli cannot tell the layers of {backbone.spec.name} apart. Use --set layer_decay=1 --set tuned_blocks=0."
        )
    in_layer = {weight: height for height, layer in enumerate(reversed(layers)) for weight in layer.parameters()}
    result: dict[Tensor, int] = {}
    height = len(layers)
    for weight in backbone.parameters():
        height = in_layer.get(weight, height)
        result[weight] = height
    return result


def tune_last_blocks(backbone: Backbone, count: int) -> None:
    """Freezes all but the last `count` blocks or stages."""
    for weight, height in heights(backbone).items():
        if height >= count:
            weight.requires_grad_(False)
