"""The sizes of common backbones, for estimates of time and disk that download nothing."""

from typing import NamedTuple


class BackboneSize(NamedTuple):
    gmacs: float
    """Billions of multiplications for one image."""
    parameters: float
    features: int


BACKBONE_SIZES = {
    "tiny-cnn": BackboneSize(0.081, 0.084e6, 64),
    "mnist-cnn": BackboneSize(4.71, 0.372e6, 128),
    "resnet18": BackboneSize(1.81, 11.2e6, 512),
    "resnet34": BackboneSize(3.66, 21.3e6, 512),
    "resnet50": BackboneSize(4.09, 23.5e6, 2048),
    "resnet101": BackboneSize(7.80, 42.5e6, 2048),
    "densenet121": BackboneSize(2.83, 6.95e6, 1024),
    "convnext_tiny": BackboneSize(4.45, 27.8e6, 768),
    "vit_small_patch16_224": BackboneSize(4.6, 21.7e6, 384),
    "vit_base_patch16_224": BackboneSize(17.6, 85.8e6, 768),
    "hf:facebook/dinov2-small": BackboneSize(6.1, 22.1e6, 384),
    "hf:facebook/dinov2-base": BackboneSize(23.2, 86.6e6, 768),
    "hf:facebook/dinov2-large": BackboneSize(81.0, 304.4e6, 1024),
    "hf:google/siglip2-base-patch16-224": BackboneSize(17.7, 92.9e6, 768),
    "auto": BackboneSize(40.9, 179.5e6, 1536),  # at the most, the model search joins SigLIP 2 and DINOv2-base
}
"""At 224 px."""


def backbone_size(name: str, image_size: int) -> BackboneSize | None:
    """Returns the size of a backbone that is in the table."""
    size = BACKBONE_SIZES.get(name.removeprefix("timm/").partition(".")[0])
    return size._replace(gmacs=size.gmacs * (image_size / 224) ** 2) if size else None
