"""Finding a backbone by the name that a user gives. Each library is imported only when it is needed."""

import importlib
from dataclasses import replace
from typing import Any

import torch

from dgcli.core.errors import UserError
from dgcli.core.files import digest_of
from dgcli.core.files import file_digest as file_digest
from dgcli.models.backbone_names import backbone_parts, library_of, local_digests, local_path
from dgcli.models.backbones import joined
from dgcli.models.backbones.base import Backbone, BackboneSpec
from dgcli.models.hub import loading

_MODULES = {
    "tiny": "tiny",
    "mnist": "mnist",
    "timm": "from_timm",
    "transformers": "from_transformers",
    "open_clip": "from_open_clip",
}
_POOLING_VERSION = 2
"""Part of a transformers model's identity, since a cached backbone holds the pooling that it was stored with."""


def identity_of(name: str) -> str:
    """What a cache is keyed by: the name of a published model, and the contents of a local one."""
    if len(parts := backbone_parts(name)) > 1:
        return digest_of([identity_of(part) for part in parts])
    path = local_path(name)
    if name.startswith("hf:") or (path and library_of(name) == "transformers"):
        name = f"{name} {_POOLING_VERSION}"
    return name if path is None else digest_of([name, local_digests(name)])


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
