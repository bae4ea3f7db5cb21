"""Backbones from transformers: from the Hub, a saved folder, or a checkpoint beside its config."""

import inspect
import json
import math
import re
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.models.backbone_names import chosen_prefix, config_beside, folder_of, local_path, local_weight_files
from dgcli.models.backbones.base import Backbone, BackboneSpec, recorded_outputs, tokens_as_grid
from dgcli.models.backbones.image_processor import read_normalisation
from dgcli.models.checkpoints import find_network
from dgcli.models.hub import announce_download, quiet_transformers
from dgcli.models.size_guard import SizeGuard, check_declared_sizes
from dgcli.models.tensors import Weights

_STANDARD_WEIGHTS_FILE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_USUAL_TENSORS = 500


class TransformersBackbone(Backbone):
    """A transformers vision model. Its features are the pooler's output, or else the class token.

    The spec can name another `pooling`: "mean" for a transformer that has neither, or "unmasked" for the class token of
    an MAE that sees every patch. It has `channels` if the image processor does more than its mean and deviation say.
    """

    def __init__(self, spec: BackboneSpec, body: nn.Module) -> None:
        super().__init__(spec, body)
        if not spec.config["pooler"] and hasattr(body, "pooler"):
            self.body.pooler = None
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(body.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if takes_any_size else {}
        self.pooling = spec.config.get("pooling")
        if self.pooling:
            # This enters the weights' digest, so that a run is never resumed with another pooling than it began with.
            self.register_buffer(f"{self.pooling}_pooling", torch.ones(()))
        self._channels = spec.config.get("channels")
        if self._channels:
            if sorted(self._channels) != [0, 1, 2]:
                raise ValueError(f"{self._channels} is no order of three channels")
            self.register_buffer("measured_normalisation", torch.tensor([spec.mean, spec.std]))  # likewise

    def forward(self, images: Tensor) -> Tensor:
        return self._pool(self._run(images))

    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self._run(images)
        hidden = output.last_hidden_state
        grid = tokens_as_grid(hidden, self._grid_side(images, hidden)) if hidden.ndim == 3 else hidden
        return self._pool(output), grid

    def _run(self, images: Tensor, **options: object) -> Any:
        if self.pooling == "unmasked":  # an MAE sorts its patches by `noise`, which it would otherwise draw at random
            patches = (images.shape[2] // self.body.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=images.device).expand(images.shape[0], -1)
        if self._channels:
            channels = images.split(1, dim=1)
            images = torch.cat([*(channels[index] for index in self._channels), *channels[3:]], 1)  # ARM adds a fourth
        return self.body(pixel_values=images, **self._arguments, **options)

    def _grid_side(self, images: Tensor, tokens: Tensor) -> int:
        """Returns the side of the patch grid. A network that merges patches ends with fewer than it began with."""
        side = math.isqrt(tokens.shape[1])
        patch_size = getattr(self.body.config, "patch_size", None)
        return min(side, images.shape[2] // patch_size) if isinstance(patch_size, int) else side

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
        return not is_pooled and hidden.ndim == 3 and hidden.shape[1] == self._grid_side(images, hidden) ** 2

    def _declared_stages(self, images: Tensor) -> list[nn.Module]:
        """Returns the modules that give the first of the `hidden_states`, and the last of each size."""
        if self._run(images).last_hidden_state.ndim != 4:
            return []
        with recorded_outputs(self.body.modules()) as outputs:
            hidden = self._run(images, output_hidden_states=True).hidden_states
        if not hidden:
            return []
        # The outermost module that returns each tensor, and not a later layer that only passes it on.
        producers: dict[int, nn.Module] = {}
        for module, output in outputs.items():
            earlier = producers.get(id(output))
            if earlier is None or earlier in module.modules():
                producers[id(output)] = module
        stage_outputs = [hidden[0]]
        for _, same_size in groupby(hidden[1:], key=lambda state: state.shape[2:]):
            stage_outputs.append(list(same_size)[-1])
        if any(id(output) not in producers for output in stage_outputs):
            return []
        return [producers[id(output)] for output in stage_outputs]

    def _enable_checkpointing(self) -> None:
        if hasattr(self.body, "activation_checkpointing_enable"):  # its name in newer releases
            self.body.activation_checkpointing_enable({"use_reentrant": False})
        else:
            self.body.gradient_checkpointing_enable({"use_reentrant": False})


@quiet_transformers()
def load(name: str, image_size: int, pretrained: bool) -> Backbone:
    path = local_path(name)
    source = str(folder_of(path)) if path else name.removeprefix("hf:")
    if path:
        check_declared_sizes(config_beside(path))
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    is_masked = config.model_type == "vit_mae"
    if is_masked:
        config.mask_ratio = 0.0
    missing_keys: list[str] = []
    if pretrained:
        _check_local_size(name, config)
        body, missing_keys = _load_pretrained(name, source, config)
    else:
        body = transformers.AutoModel.from_config(config)
    body = body.float()

    mean, std, channels = read_normalisation(name, source)
    spec_config = {
        "model": json.loads(config.to_json_string(use_diff=False)),
        # A pooler that the checkpoint lacks would be a random layer.
        "pooler": not any("pooler." in key for key in missing_keys),
    }
    if channels:
        spec_config["channels"] = channels
    spec = BackboneSpec(name, "transformers", spec_config, mean, std)
    if is_masked:
        spec.config["pooling"] = "unmasked"
    else:
        with suppress(RuntimeError, ValueError, TypeError):  # `load_backbone` explains a size that does not fit
            if TransformersBackbone(spec, body).has_only_patches(torch.zeros(1, 3, image_size, image_size)):
                spec.config["pooling"] = "mean"
    return TransformersBackbone(spec, body)


def _load_pretrained(name: str, source: str, config: Any) -> tuple[Any, list[str]]:
    """Returns the model with its weights, and the optional keys that they lack. Any other missing key is refused."""
    path = local_path(name)
    if path and path.is_file() and path.suffix != ".json" and not _STANDARD_WEIGHTS_FILE.fullmatch(path.name):
        body, info = _load_checkpoint(config, path, chosen_prefix(name))
    else:
        announce_download(source)
        body, info = transformers.AutoModel.from_pretrained(
            source, config=config, trust_remote_code=False, output_loading_info=True
        )
    missing_keys = sorted(info["missing_keys"])
    required = [key for key in missing_keys if not _is_optional(key)]
    if required:
        raise UserError(f"{name} has no weights for {required[0]} and {len(required) - 1} more. Use a complete model.")
    return body, missing_keys


def _load_checkpoint(config: Any, file: Path, prefix: str | None) -> Any:
    """Returns the model in a checkpoint of other training code, and transformers' report of loading it.

    transformers renames keys as it loads, so the network is found by its number of tensors, and checked afterwards.
    """
    empty_model = _empty_model(config)
    needed = sum(not _is_optional(key) for key, _ in empty_model.named_parameters())

    def describe_missing(weights: Weights) -> str | None:
        has_convolution = any(tensor.ndim == 4 for tensor in weights.values())
        if len(weights) >= needed and has_convolution:
            return None
        return f"it lacks some of the {needed} tensors that config.json describes"

    state_dict = find_network(file, prefix, describe_missing)
    return type(empty_model).from_pretrained(None, config=config, state_dict=state_dict, output_loading_info=True)


def _check_local_size(name: str, config: Any) -> None:
    """Refuses a config far larger than the weights beside it. transformers would make up all that they lack."""
    stored_bytes = sum(file.stat().st_size for file in local_weight_files(name))
    if stored_bytes:
        with SizeGuard(tensors=_USUAL_TENSORS, numbers=stored_bytes):
            _empty_model(config)


def _empty_model(config: Any) -> Any:
    """Builds the model's layers without memory for their weights."""
    transformers.MODEL_MAPPING.keys()  # imports every model's config, and so timm, which fails on the meta device
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


def _is_optional(key: str) -> bool:
    return key.startswith("pooler.") or "mask_token" in key


@quiet_transformers()
def rebuild(spec: BackboneSpec, depth: int = 0) -> Backbone:
    config = transformers.AutoConfig.for_model(**_without_code_keys(spec.config["model"]))
    if depth:
        config.num_hidden_layers = min(depth, config.num_hidden_layers)
    return TransformersBackbone(spec, transformers.AutoModel.from_config(config, trust_remote_code=False).float())


def _without_code_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config without the keys through which a stranger's file could name code to fetch."""
    return {
        key: _without_code_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and "implementation" not in key and key != "auto_map"
    }
