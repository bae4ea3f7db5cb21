"""What every backbone offers, whichever library it comes from."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dgcli.core.errors import UserError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class BackboneSpec:
    """Enough to build the same network again, without its weights and without the network."""

    name: str
    library: str
    config: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    features: int = 0


class Backbone(nn.Module):
    """Images to N x D features."""

    def __init__(self, spec: BackboneSpec, body: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.body: Any = body

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images)

    def stages(self) -> list[nn.Module]:
        """The stem and then each stage of a convolutional network; empty for others."""
        return []

    def checkpoint_activations(self) -> None:
        try:
            self._enable_checkpointing()
        except (AttributeError, AssertionError, ValueError):
            raise UserError(
                f"{self.spec.name} does not support activation_checkpointing. Lower --batch-size instead."
            ) from None

    def _enable_checkpointing(self) -> None:
        self.body.set_grad_checkpointing(True)

    def add_input_channel(self) -> None:
        """The new channel starts as a copy of the first."""
        first = next(module for module in self.modules() if isinstance(module, nn.Conv2d))
        first.weight = nn.Parameter(first.weight.detach()[:, [*range(first.in_channels), 0]].clone())
        first.in_channels += 1
        for module in self.modules():  # transformers checks its input against this count
            if not isinstance(module, nn.GroupNorm) and getattr(module, "num_channels", None) == 3:
                vars(module)["num_channels"] = 4
