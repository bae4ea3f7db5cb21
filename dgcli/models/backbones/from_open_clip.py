"""The image tower of an open_clip model."""

from pathlib import Path
from typing import Any

import open_clip
import timm
from open_clip.modified_resnet import ModifiedResNet
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.models.backbone_names import WEIGHT_SUFFIXES, open_clip_name
from dgcli.models.backbones.base import Backbone, BackboneSpec

_NO_TEXT = {"layers": 1, "width": 8, "heads": 1, "vocab_size": 8, "context_length": 2}


class OpenClipBackbone(Backbone):
    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.body.forward_intermediates(images, indices=1, normalize_intermediates=True, output_fmt="NCHW")
        return output["image_features"], output["image_intermediates"][-1]

    def late_layers(self) -> list[nn.Module]:
        return [self.body.layer3, self.body.layer4] if isinstance(self.body, ModifiedResNet) else []


def whole_model(name: str, **options: Any) -> Any:
    model, tag = open_clip_name(name)
    file = Path(name.removeprefix("open_clip:"))
    is_own_name = file.name.startswith("open_clip_")
    if file.is_file() and not is_own_name and sum(f.suffix in WEIGHT_SUFFIXES for f in file.parent.iterdir()) > 1:
        raise UserError(
            f"open_clip could take other weights than {file} from that folder. Give the folder, write "
            f"open_clip:MODEL/{file}, or move the file to a folder of its own."
        )
    return open_clip.create_model(model, tag, **{"require_pretrained": True, **options})


def load(name: str, image_size: int, pretrained: bool) -> Backbone:
    model = whole_model(name, force_image_size=image_size, load_weights=pretrained, require_pretrained=pretrained)
    stored = open_clip.get_model_config(open_clip_name(name)[0])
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
