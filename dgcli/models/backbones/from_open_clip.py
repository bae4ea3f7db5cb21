"""The image tower of an open_clip model."""

from pathlib import Path
from typing import Any

import open_clip
import timm
from open_clip.modified_resnet import ModifiedResNet
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.models.backbones.base import Backbone, BackboneSpec

_NO_TEXT = {"layers": 1, "width": 8, "heads": 1, "vocab_size": 8, "context_length": 2}


class OpenClipBackbone(Backbone):
    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.body.forward_intermediates(images, indices=1, normalize_intermediates=True, output_fmt="NCHW")
        return output["image_features"], output["image_intermediates"][-1]

    def late_layers(self) -> list[nn.Module]:
        return [self.body.layer3, self.body.layer4] if isinstance(self.body, ModifiedResNet) else []


def parse(name: str) -> tuple[str, str | None]:
    """open_clip's own model name and weights tag, from `open_clip:MODEL/TAG` or a saved folder."""
    source = name.removeprefix("open_clip:")
    if (path := Path(source)).exists():
        return f"local-dir:{path if path.is_dir() else path.parent}", None
    model, _, tag = source.partition("/")
    if not tag:
        raise UserError(
            f"{name!r} names no weights. Write open_clip:MODEL/TAG, as in open_clip:ViT-B-32-quickgelu/openai."
        )
    return model, tag


def whole_model(name: str, **options: Any) -> Any:
    model, tag = parse(name)
    return open_clip.create_model(model, tag, **{"require_pretrained": True, **options})


def load(name: str, image_size: int, pretrained: bool) -> Backbone:
    model = whole_model(name, force_image_size=image_size, load_weights=pretrained, require_pretrained=pretrained)
    stored = open_clip.get_model_config(parse(name)[0])
    config = {
        "embed_dim": stored["embed_dim"],
        "vision_cfg": {**stored["vision_cfg"], "image_size": image_size},
        "quick_gelu": stored.get("quick_gelu", False),
    }
    preprocessing = open_clip.get_model_preprocess_cfg(model)
    spec = BackboneSpec(name, "open_clip", config, tuple(preprocessing["mean"]), tuple(preprocessing["std"]))
    return OpenClipBackbone(spec, model.visual)


def rebuild(spec: BackboneSpec) -> Backbone:
    vision = {**spec.config["vision_cfg"], "timm_model_pretrained": False}
    if (inner := vision.get("timm_model_name")) and not timm.is_model(inner):
        raise UserError(f"The model names the unknown network {inner!r}. Upgrade timm.")
    model = open_clip.CustomTextCLIP(spec.config["embed_dim"], vision, _NO_TEXT, quick_gelu=spec.config["quick_gelu"])
    return OpenClipBackbone(spec, model.visual)
