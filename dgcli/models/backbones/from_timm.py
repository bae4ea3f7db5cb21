"""Backbones from timm: by name, from a saved folder, or from a file named after its architecture."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
from timm.models.densenet import DenseBlock
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.models.backbone_names import chosen_prefix, config_beside, local_path, timm_architecture, timm_name
from dgcli.models.backbones.base import Backbone, BackboneSpec
from dgcli.models.checkpoints import find_network
from dgcli.models.tensors import Weights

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
    path = local_path(name)
    model_name = timm_architecture(path) if path else timm_name(name)
    architecture = model_name.partition(".")[0]
    size = image_size if _is_built_for_one_size(architecture) else None
    if path:
        body = _from_file(architecture, size, path, chosen_prefix(name), pretrained)
    else:
        body = timm.create_model(model_name, pretrained=pretrained, img_size=size)
    pool = getattr(body, "global_pool", None)
    config = {"architecture": architecture, "image_size": size, "pool": pool if isinstance(pool, str) else None}
    body.reset_classifier(0)
    weights = body.pretrained_cfg
    return TimmBackbone(BackboneSpec(name, "timm", config, tuple(weights["mean"]), tuple(weights["std"])), body)


def rebuild(spec: BackboneSpec) -> Backbone:
    config = spec.config
    body = timm.create_model(
        timm_name(config["architecture"]), img_size=config["image_size"], global_pool=config["pool"]
    )
    body.reset_classifier(0)
    return TimmBackbone(spec, body)


def _is_built_for_one_size(architecture: str) -> bool:
    config = timm.get_pretrained_cfg(architecture)
    return bool(config and config.fixed_input_size)


def _from_file(architecture: str, size: int | None, path: Path, prefix: str | None, pretrained: bool) -> Any:
    file = path if path.is_file() else next((path / n for n in _WEIGHT_FILES if (path / n).is_file()), None)
    if file is None:
        raise UserError(f"{path} holds no weights. Give the file, or put {' or '.join(_WEIGHT_FILES)} there.")
    stored: Any = config_beside(path).get("pretrained_cfg", {})
    overlay = {key: stored[key] for key in ("mean", "std", "num_classes") if key in stored}

    def create(pretrained: bool, **source: object) -> Any:
        # With its classifier, so that timm loads strictly. It also resizes position embeddings.
        config = {**overlay, **source, "custom_load": False}
        return timm.create_model(architecture, pretrained=pretrained, pretrained_cfg_overlay=config, img_size=size)

    if not pretrained:
        return create(False)
    if prefix is None:  # timm first, since it converts the key names of each architecture's original code
        with suppress(RuntimeError, pickle.UnpicklingError, EOFError, LookupError, AttributeError, TypeError):
            return create(True, file=str(file))
    weights = _backbone_weights(create(False), file, prefix)
    try:
        return create(True, state_dict=weights)
    except RuntimeError as error:
        raise UserError(
            f"{file} is not a {architecture}: {' '.join(str(error).split())[:300]} Name it after its own architecture."
        ) from None


def _backbone_weights(blank: Any, file: Path, prefix: str | None) -> Weights:
    """The file's weights for all but the classifier, and `blank`'s for that."""
    with_head, heads = blank.state_dict(), blank.pretrained_cfg.get("classifier") or ()
    children = {str(position): name for position, (name, _) in enumerate(blank.named_children())}
    blank.reset_classifier(0)
    head = {key: with_head[key] for key in with_head.keys() - blank.state_dict().keys()}
    needed = [key for key in blank.state_dict() if not key.endswith("num_batches_tracked")]

    def named(group: Weights) -> Weights:
        """`nn.Sequential(*model.children())`, a common way to drop a head, numbers the layers."""
        splits = ((key.partition("."), tensor) for key, tensor in group.items())
        return {children.get(first, first) + dot + rest: tensor for (first, dot, rest), tensor in splits}

    def lacks(group: Weights) -> str | None:
        present = named(group)
        missing = [key for key in needed if key not in present]
        return f"it lacks {len(missing)} of the {len(needed)} tensors, such as {missing[0]!r}" if missing else None

    found = named(find_network(file, prefix, lacks))
    # Anything more inside the backbone's own layers stays, so that a deeper network of the same family is refused.
    classifier = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))
    kept = {k: v for k, v in found.items() if hasattr(blank, k.partition(".")[0]) and not k.startswith(classifier)}
    if unused := sorted({key.rpartition(".")[0] or key for key in found.keys() - kept.keys()}):
        say(f"Not part of the backbone, and left out: {', '.join(unused[:8])}{', ...' * (len(unused) > 8)}")
    return kept | head
