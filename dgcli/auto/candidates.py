"""The networks that the model search chooses among."""

from dataclasses import dataclass, replace
from typing import Any

FROZEN = (
    ("hf:google/siglip2-base-patch16-224",),
    ("hf:facebook/dinov2-base", "hf:facebook/dinov2-small"),
)
"""The cheaper first. A second name is tried only if the first cannot be loaded, or would take too long."""
FROZEN_ON_A_GPU = (("hf:facebook/dinov2-large",),)

CONVOLUTIONAL = "resnet18.tv_in1k"
"""The backbone of a sweep in which some method needs a convolutional network."""


@dataclass(frozen=True)
class Tunable:
    """A network to fine-tune, with the settings that suit it.

    Attributes:
        gmacs: Billions of multiplications to compute one image's features.
        tuned_share: The share of them that the backward pass repeats.
    """

    backbone: str
    image_size: int
    gmacs: float
    lr: float
    is_convolutional: bool = False
    depth: int = 0
    tuned_blocks: int = 0
    tuned_share: float = 1.0
    layer_decay: float = 1.0

    @property
    def training_gmacs(self) -> float:
        return self.gmacs * (1 + 2 * self.tuned_share)

    @property
    def settings(self) -> dict[str, Any]:
        names = ("backbone", "image_size", "lr", "depth", "tuned_blocks", "layer_decay")
        settings = {name: getattr(self, name) for name in names}
        # Batch norm's pretrained statistics do not fit images that are far from ImageNet's.
        return settings | ({"freeze_bn": False} if self.is_convolutional else {"pooling": "patches"})

    def at_size(self, size: int) -> "Tunable":
        return replace(self, image_size=size, gmacs=self.gmacs * (size / self.image_size) ** 2)


_SMALL = "hf:facebook/dinov2-small"

TUNABLE = (
    # The last blocks cost a third of the time, and add little on images that are not web photos.
    Tunable(_SMALL, 98, gmacs=0.73, lr=1e-4, depth=8, tuned_blocks=8, layer_decay=0.9),
    Tunable(CONVOLUTIONAL, 128, gmacs=0.75, lr=4e-4, is_convolutional=True),
    Tunable(_SMALL, 168, gmacs=3.3, lr=1e-4, tuned_blocks=6, tuned_share=0.5, layer_decay=0.9),
    Tunable("resnet50.tv_in1k", 224, gmacs=5.0, lr=2e-4, is_convolutional=True),
    Tunable(_SMALL, 224, gmacs=6.1, lr=5e-5, tuned_blocks=12, layer_decay=0.9),
    Tunable("hf:facebook/dinov2-base", 224, gmacs=23.2, lr=4e-5, tuned_blocks=12, layer_decay=0.85),
)
"""The cheapest first. A convolution counts for more than its multiplications, since it runs at a lower rate."""

STUDENT = Tunable(_SMALL, 112, gmacs=0.72, lr=1.5e-4, depth=6, tuned_blocks=0, layer_decay=0.9)
"""What `export --small` distils into: 11 million weights."""

FINE_TUNING = {
    "frozen": False,
    "optimizer": "adamw",
    "weight_decay": 0.05,
    "schedule": "cosine",
    "clip_norm": 1.0,
    "linear_probe": True,
    "safe_augmentation": False,
    # Validation on the sources cannot see what the later steps add on a new domain, so it only guards against harm.
    "selection_margin": 0.03,
}
"""What every fine-tuning recipe has."""
