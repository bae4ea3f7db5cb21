"""Embeds class names with an image-text model, for zero-shot heads."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.errors import UserError
from dgcli.core.names import readable
from dgcli.dataset.manifest import Dataset
from dgcli.models.backbones.base import BackboneSpec
from dgcli.models.backbones.joined import part_specs
from dgcli.models.text_encoders import SIGLIP_TYPES, embed_sentences

ZERO_SHOT_SCALE = 100.0

_PROMPTS = ("a photo of a {}.", "a drawing of a {}.", "a painting of a {}.", "an image of a {}.")
_WORD = re.compile(r"[^\W\d_]{2,}|[^\W\x00-\x7f]")  # two letters, or one that is not ASCII


def has_text_tower(spec: BackboneSpec) -> bool:
    """Whether a backbone comes with a text encoder that embeds into the space of its features."""
    model_type = spec.config["model"]["model_type"] if spec.library == "transformers" else ""
    return spec.library == "open_clip" or model_type.removesuffix("_vision_model") in SIGLIP_TYPES


def are_words(classes: Sequence[str]) -> bool:
    """Whether class names are words, unlike `0`, `n01440764` or `class_7`.

    They are if, without their numbers, most of them still differ and hold a word.
    """
    without_numbers = {" ".join(_WORD.findall(name.casefold())) for name in classes} - {""}
    return len(without_numbers) > max(1, len(classes) / 2)


def name_directions(spec: BackboneSpec, dataset: Dataset, prompts: str | None, device: torch.device) -> Tensor:
    """Returns classes x features: the unit-length text embedding of each class, from the setting `prompts`.

    In a joined backbone the embeddings lie in the first part that has a text tower, and are zero elsewhere.
    """
    parts = part_specs(spec)
    text_part = next(filter(has_text_tower, parts), None)
    if text_part is None:
        raise UserError(
            f"A head made from class names needs an image-text model, which {spec.name} is not. "
            "Use --backbone hf:google/siglip2-base-patch16-224, or another SigLIP or open_clip model."
        )
    classes = dataset.classes
    templates = prompts.split("|") if prompts else _PROMPTS
    sentences = []
    for name, text in zip(classes, dataset.class_texts or classes, strict=True):
        sentences += [_fill_in(template, readable(name), text) for template in templates]
    embeddings = F.normalize(torch.from_numpy(embed_sentences(text_part.name, sentences, device)))
    directions = F.normalize(embeddings.view(len(classes), len(templates), -1).mean(1))
    blocks = [directions if part is text_part else torch.zeros(len(classes), part.features) for part in parts]
    return torch.cat(blocks, 1)


def _fill_in(template: str, name: str, text: str) -> str:
    """Puts the name at `{}` and the text at `{text}`, in one pass, so that braces in either stay as they are."""
    return re.sub(r"\{(text)?\}", lambda match: text if match[1] else name, template.strip())
