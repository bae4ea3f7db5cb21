"""Backbones from timm: by name, from a saved folder, or from a file named after its architecture."""

import json
import re
from pathlib import Path
from typing import Any

import timm
from timm.models.densenet import DenseBlock
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.core.names import choose
from dgcli.models.backbones.base import Backbone, BackboneSpec

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class TimmBackbone(Backbone):
    @property
    def channels_last(self) -> bool:  # type: ignore[override]
        return getattr(self.body, "output_fmt", None) == "NHWC"

    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if hasattr(self.body, "forward_intermediates"):
            final, (grid,) = self.body.forward_intermediates(images, indices=1, norm=True, output_fmt="NCHW")
        elif (final := self.body.forward_features(images)).ndim == 4:
            grid = final.permute(0, 3, 1, 2) if self.channels_last else final
        else:
            return super().forward_with_grid(images)
        return self.body.forward_head(final), grid

    def late_layers(self) -> list[nn.Module]:
        if isinstance(self.body, timm.models.ResNet | timm.models.TResNet | timm.models.SENet):
            return self.stages()[-2:]
        return [module for module in self.modules() if isinstance(module, DenseBlock)][-1:]

    def _declared_stages(self, images: Tensor) -> list[nn.Module]:
        info = getattr(self.body, "feature_info", [])
        if len({stage["reduction"] for stage in info}) < 2:
            return []
        modules = dict(self.body.named_modules())
        if any(stage["module"] not in modules for stage in info):
            return []
        stages = [modules[stage["module"]] for stage in info]
        if isinstance(self.body, timm.models.ResNet):
            stages[0] = self.body.maxpool
        return stages


def load(name: str, image_size: int, pretrained: bool) -> Backbone:
    overlay: dict[str, Any] = {}
    if Path(name).exists():
        model_name, overlay = _describe_local(Path(name))
    else:
        architecture, dot, tag = name.removeprefix("timm/").partition(".")
        model_name = _known(architecture) + dot + tag
    architecture = model_name.partition(".")[0]
    size = image_size if _is_built_for_one_size(architecture) else None
    # With its classifier, so that a file which holds one loads strictly.
    body = timm.create_model(model_name, pretrained=pretrained, pretrained_cfg_overlay=overlay, img_size=size)
    pool = getattr(body, "global_pool", None)
    config = {"architecture": architecture, "image_size": size, "pool": pool if isinstance(pool, str) else None}
    body.reset_classifier(0)
    weights = body.pretrained_cfg
    return TimmBackbone(BackboneSpec(name, "timm", config, tuple(weights["mean"]), tuple(weights["std"])), body)


def rebuild(spec: BackboneSpec) -> Backbone:
    config = spec.config
    body = timm.create_model(_known(config["architecture"]), img_size=config["image_size"], global_pool=config["pool"])
    body.reset_classifier(0)
    return TimmBackbone(spec, body)


def _known(architecture: str) -> str:
    return architecture if timm.is_model(architecture) else choose(architecture, timm.list_models(), "timm backbone")


def _is_built_for_one_size(architecture: str) -> bool:
    config = timm.get_pretrained_cfg(architecture)
    return bool(config and config.fixed_input_size)


def _describe_local(path: Path) -> tuple[str, dict[str, Any]]:
    folder = path if path.is_dir() else path.parent
    config: dict[str, Any] = {}
    if (folder / "config.json").is_file():
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    architecture = config.get("architecture") or re.split(r"[-.]", path.name)[0]
    if not timm.is_model(architecture):
        raise UserError(
            f"Cannot tell which network {path} holds. Name the file after its timm architecture (resnet50.pth), "
            "or give a folder saved by timm, transformers or open_clip, with its config file."
        )
    file = path if path.is_file() else next((folder / n for n in _WEIGHT_FILES if (folder / n).is_file()), None)
    if file is None:
        raise UserError(f"{folder} holds no weights. Put {' or '.join(_WEIGHT_FILES)} there.")
    stored = config.get("pretrained_cfg", {})
    overlay = {key: stored[key] for key in ("mean", "std", "num_classes") if key in stored}
    return architecture, {**overlay, "file": str(file), "custom_load": False}
