"""What an image-text model makes of the classes' names."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.errors import UserError
from dgcli.core.names import readable
from dgcli.models.backbones.base import BackboneSpec
from dgcli.models.backbones.joined import part_specs
from dgcli.models.text_encoders import SIGLIP_TYPES, embed_sentences

ZERO_SHOT_SCALE = 100.0

_PROMPTS = ("a photo of a {}.", "a drawing of a {}.", "a painting of a {}.", "an image of a {}.")


def has_text_tower(spec: BackboneSpec) -> bool:
    model_type = spec.config["model"]["model_type"] if spec.library == "transformers" else ""
    return spec.library == "open_clip" or model_type.removesuffix("_vision_model") in SIGLIP_TYPES


def are_words(classes: Sequence[str]) -> bool:
    """Not `0`, `n01440764` or `class_7`: without their numbers, most names still differ and hold a word."""
    words = {" ".join(re.findall(r"[^\W\d_]{2,}|[^\W\x00-\x7f]", name.casefold())) for name in classes} - {""}
    return len(words) > max(1, len(classes) / 2)


def name_directions(spec: BackboneSpec, classes: Sequence[str], device: torch.device) -> Tensor:
    """C x D, of unit length. In a joined backbone they lie in the first part that has a text tower."""
    parts = part_specs(spec)
    reader = next(filter(has_text_tower, parts), None)
    if reader is None:
        raise UserError(
            f"A head made from class names needs an image-text model, which {spec.name} is not. "
            "Use --backbone hf:google/siglip2-base-patch16-224, or another SigLIP or open_clip model."
        )
    prompts = [prompt.format(readable(name)) for name in classes for prompt in _PROMPTS]
    embeddings = F.normalize(torch.from_numpy(embed_sentences(reader.name, prompts, device)))
    directions = F.normalize(embeddings.view(len(classes), len(_PROMPTS), -1).mean(1))
    return torch.cat([directions if p is reader else torch.zeros(len(classes), p.features) for p in parts], 1)
