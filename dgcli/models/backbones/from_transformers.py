"""Backbones from transformers."""

import inspect
import json
import math
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.models.backbone_names import chosen_prefix, folder_of, local_path
from dgcli.models.backbones.base import Backbone, BackboneSpec, recorded_outputs, tokens_as_grid
from dgcli.models.checkpoints import find_network
from dgcli.models.hub import announce_download, quiet_transformers
from dgcli.models.tensors import Weights

_OWN_FILE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


class TransformersBackbone(Backbone):
    """Gives the pooler's output or else the class token, unless the spec names another `pooling`.

    "mean" is for a transformer with neither. "unmasked" is the class token of an MAE that sees every patch.
    """

    def __init__(self, spec: BackboneSpec, body: nn.Module) -> None:
        super().__init__(spec, body)
        if not spec.config["pooler"] and hasattr(body, "pooler"):
            self.body.pooler = None
        any_size = "interpolate_pos_encoding" in inspect.signature(body.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if any_size else {}
        self.pooling = spec.config.get("pooling")
        if self.pooling:  # in the weights' digest too, so that a run begun with other pooling is not resumed with this
            self.register_buffer(f"{self.pooling}_pooling", torch.ones(()))

    def forward(self, images: Tensor) -> Tensor:
        return self._pool(self._run(images))

    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self._run(images)
        hidden = output.last_hidden_state
        return self._pool(output), tokens_as_grid(hidden, self._side(images, hidden)) if hidden.ndim == 3 else hidden

    def _run(self, images: Tensor, **options: object) -> Any:
        if self.pooling == "unmasked":  # the patches are sorted by this, which would otherwise be drawn at random
            patches = (images.shape[2] // self.body.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=images.device).expand(images.shape[0], -1)
        return self.body(pixel_values=images, **self._arguments, **options)

    def _side(self, images: Tensor, tokens: Tensor) -> int:
        """Of the grid. A network that merges patches ends with fewer than its patch size gives."""
        patch, most = getattr(self.body.config, "patch_size", None), math.isqrt(tokens.shape[1])
        return min(most, images.shape[2] // patch) if isinstance(patch, int) else most

    def _pool(self, output: Any) -> Tensor:
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None:
            return pooled.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden.mean(1) if self.pooling == "mean" else hidden[:, 0]

    @torch.no_grad()
    def has_only_patches(self, images: Tensor) -> bool:
        """Whether it has neither a pooler nor a class token."""
        output = self.eval()._run(images)
        hidden = output.last_hidden_state
        is_pooled = getattr(output, "pooler_output", None) is not None
        return not is_pooled and hidden.ndim == 3 and hidden.shape[1] == self._side(images, hidden) ** 2

    def _declared_stages(self, images: Tensor) -> list[nn.Module]:
        """The modules that give the first of the `hidden_states`, and the last of each size."""
        if self._run(images).last_hidden_state.ndim != 4:
            return []
        with recorded_outputs(self.body.modules()) as outputs:
            hidden = self._run(images, output_hidden_states=True).hidden_states
        if not hidden:
            return []
        outermost: dict[int, nn.Module] = {}
        for module, output in outputs.items():
            if outermost.get(id(output), module) in module.modules():  # not a later layer that only passes it on
                outermost[id(output)] = module
        maps = [hidden[0], *([*alike][-1] for _, alike in groupby(hidden[1:], lambda state: state.shape[2:]))]
        return [outermost[id(own)] for own in maps] if all(id(own) in outermost for own in maps) else []

    def _enable_checkpointing(self) -> None:
        if hasattr(self.body, "activation_checkpointing_enable"):  # its name in newer releases
            self.body.activation_checkpointing_enable({"use_reentrant": False})
        else:
            self.body.gradient_checkpointing_enable({"use_reentrant": False})


@quiet_transformers()
def load(name: str, image_size: int, pretrained: bool) -> Backbone:
    path = local_path(name)
    source = str(folder_of(path)) if path else name.removeprefix("hf:")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    is_masked = config.model_type == "vit_mae"
    if is_masked:
        config.mask_ratio = 0.0
    missing: list[str] = []
    if not pretrained:
        body = transformers.AutoModel.from_config(config)
    else:
        if path and path.is_file() and path.suffix != ".json" and not _OWN_FILE.fullmatch(path.name):
            body, info = _from_checkpoint(config, path, chosen_prefix(name))
        else:
            announce_download(source)
            body, info = transformers.AutoModel.from_pretrained(
                source, config=config, trust_remote_code=False, output_loading_info=True
            )
        missing = sorted(info["missing_keys"])
    if lacking := [key for key in missing if not _is_optional(key)]:
        raise UserError(f"{name} has no weights for {lacking[0]} and {len(lacking) - 1} more. Use a complete model.")
    processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
    if processor.get("do_normalize") is False:
        processor |= {"image_mean": (0.0,) * 3, "image_std": (1.0,) * 3}
    if not (processor.get("image_mean") and processor.get("image_std")):
        raise UserError(
            f"{name} does not say how to normalise images. "
            "Add image_mean and image_std to its preprocessor_config.json."
        )
    # A pooler that the checkpoint lacks would be a random layer.
    description = {
        "model": json.loads(config.to_json_string(False)),
        "pooler": not any("pooler." in k for k in missing),
    }
    mean, std = (tuple(np.broadcast_to(processor[key], 3).tolist()) for key in ("image_mean", "image_std"))
    backbone = TransformersBackbone(BackboneSpec(name, "transformers", description, mean, std), body.float())
    if is_masked:
        description["pooling"] = "unmasked"
    else:
        with suppress(RuntimeError, ValueError, TypeError):  # `load_backbone` explains a size that does not fit
            if backbone.has_only_patches(torch.zeros(1, 3, image_size, image_size)):
                description["pooling"] = "mean"
    return TransformersBackbone(backbone.spec, body)


def _from_checkpoint(config: Any, file: Path, prefix: str | None) -> Any:
    """transformers renames keys as it loads, so the network is known by its size, and checked afterwards."""
    with torch.device("meta"):
        blank = transformers.AutoModel.from_config(config)
    needed = sum(not _is_optional(key) for key, _ in blank.named_parameters())

    def lacks(group: Weights) -> str | None:
        is_whole = len(group) >= needed and any(tensor.ndim == 4 for tensor in group.values())
        return None if is_whole else f"it lacks some of the {needed} tensors that config.json describes"

    weights = find_network(file, prefix, lacks)
    return type(blank).from_pretrained(None, config=config, state_dict=weights, output_loading_info=True)


def _is_optional(key: str) -> bool:
    return key.startswith("pooler.") or "mask_token" in key


@quiet_transformers()
def rebuild(spec: BackboneSpec) -> Backbone:
    config = transformers.AutoConfig.for_model(**_plain(spec.config["model"]))
    return TransformersBackbone(spec, transformers.AutoModel.from_config(config, trust_remote_code=False).float())


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys through which a stranger's file could name code to fetch."""
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and "implementation" not in key and key != "auto_map"
    }
