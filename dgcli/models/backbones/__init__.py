"""Loads a backbone by the name that a user gives.

Each library has a module with `load(name, image_size, pretrained)` and `rebuild(spec)`, imported only when needed.
"""

import importlib
from dataclasses import replace
from types import ModuleType

import torch

from dgcli.core.files import digest_of
from dgcli.models.backbone_names import backbone_parts, library_of, local_digests, local_path, local_weight_files
from dgcli.models.backbones import joined
from dgcli.models.backbones.base import Backbone, BackboneSpec
from dgcli.models.checkpoint_limits import check_expansion
from dgcli.models.hub import Unloadable, loading
from dgcli.models.size_guard import check_declared_sizes

_MODULES = {
    "tiny": "tiny",
    "mnist": "mnist",
    "timm": "from_timm",
    "transformers": "from_transformers",
    "open_clip": "from_open_clip",
}
_TRANSFORMERS_VERSION = 3
"""Part of a transformers model's identity, since a cached backbone holds its pooling and its normalisation."""


def identity_of(name: str) -> str:
    """Returns what caches are keyed by: the name of a published model, or a digest of a local one's contents."""
    parts = backbone_parts(name)
    if len(parts) > 1:
        return digest_of([identity_of(part) for part in parts])
    path = local_path(name)
    if name.startswith("hf:") or (path and library_of(name) == "transformers"):
        name = f"{name} {_TRANSFORMERS_VERSION}"
    return name if path is None else digest_of([name, local_digests(name)])


def load_backbone(name: str, image_size: int, *, pretrained: bool = True) -> Backbone:
    """Loads a backbone in eval mode, and runs it on a blank image to find its width and its stages."""
    parts = backbone_parts(name)
    if len(parts) > 1:
        backbones = [load_backbone(part, image_size, pretrained=pretrained) for part in parts]
        return joined.JoinedBackbone(name, backbones).eval()
    with loading(name, "--backbone"):
        for file in local_weight_files(name):  # before any of the libraries unpickles it
            check_expansion(file)
        backbone: Backbone = _library_module(library_of(name)).load(name, image_size, pretrained)
    blank = torch.zeros(1, 3, image_size, image_size)
    try:
        with torch.no_grad():
            features = backbone.eval()(blank).shape[1]
        backbone.find_stages(blank)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise Unloadable(
            f"{name} cannot take images of {image_size} pixels ({error}). Choose another --image-size or --backbone."
        ) from None
    backbone.spec = replace(backbone.spec, features=features)
    return backbone


def rebuild_backbone(spec: BackboneSpec, depth: int = 0) -> Backbone:
    """Builds the network that a saved model describes, offline and with untrained weights.

    With a `depth`, it builds only so many of a transformer's blocks.
    """
    check_declared_sizes(spec.config)
    if depth:
        return _library_module("transformers").rebuild(spec, depth)
    if spec.library == joined.LIBRARY:
        return joined.JoinedBackbone(spec.name, [rebuild_backbone(part) for part in joined.part_specs(spec)])
    return _library_module(spec.library).rebuild(spec)


def _library_module(library: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[library]}")
