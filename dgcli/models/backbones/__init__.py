"""Finding a backbone by the name that a user gives. Each library is imported only when it is needed."""

import importlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dgcli.core.errors import UserError
from dgcli.core.files import digest_of, file_digest
from dgcli.models.backbone_names import backbone_parts, local_path
from dgcli.models.backbones import joined, tiny
from dgcli.models.backbones.base import Backbone, BackboneSpec
from dgcli.models.hub import loading

_MODULES = {"tiny": "tiny", "timm": "from_timm", "transformers": "from_transformers", "open_clip": "from_open_clip"}
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def library_of(name: str) -> str:
    if len(backbone_parts(name)) > 1:
        return joined.LIBRARY
    if name == tiny.NAME:
        return "tiny"
    if name.startswith("open_clip:"):
        return "open_clip"
    if name.startswith("hf:"):
        return "transformers"
    path = Path(name)
    if not path.exists():
        if path.suffix in _WEIGHT_SUFFIXES or "/" in name.removeprefix("timm/") or "\\" in name:
            raise UserError(f"There is no file or folder {name}. For a model on the Hugging Face hub, write hf:{name}.")
        return "timm"
    folder = path if path.is_dir() else path.parent
    if (folder / "open_clip_config.json").is_file():
        return "open_clip"
    config = folder / "config.json"
    return "transformers" if config.is_file() and "model_type" in json.loads(config.read_bytes()) else "timm"


def identity_of(name: str) -> str:
    """What a cache is keyed by: the name of a published model, and the contents of a local one."""
    if len(parts := backbone_parts(name)) > 1:
        return digest_of([identity_of(part) for part in parts])
    path = local_path(name)
    if path is None:
        return name
    files = sorted(path.iterdir()) if path.is_dir() else [path, path.with_name("config.json")]
    return digest_of([name, [file_digest(file) for file in files if file.is_file()]])


def load_backbone(name: str, image_size: int, *, pretrained: bool = True) -> Backbone:
    if len(parts := backbone_parts(name)) > 1:
        return joined.JoinedBackbone(name, [load_backbone(p, image_size, pretrained=pretrained) for p in parts]).eval()
    with loading(name, "--backbone"):
        backbone: Backbone = _library(library_of(name)).load(name, image_size, pretrained)
    blank = torch.zeros(1, 3, image_size, image_size)
    try:
        with torch.no_grad():
            features = backbone.eval()(blank).shape[1]
        backbone.find_stages(blank)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UserError(
            f"{name} cannot take images of {image_size} pixels ({error}). Choose another --image-size or --backbone."
        ) from None
    backbone.spec = replace(backbone.spec, features=features)
    return backbone


def rebuild_backbone(spec: BackboneSpec) -> Backbone:
    if spec.library == joined.LIBRARY:
        return joined.JoinedBackbone(spec.name, [rebuild_backbone(part) for part in joined.part_specs(spec)])
    return _library(spec.library).rebuild(spec)


def _library(library: str) -> Any:
    return importlib.import_module(f"{__name__}.{_MODULES[library]}")
