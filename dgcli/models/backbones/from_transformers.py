"""Backbones from transformers."""

import inspect
import json
import math
from itertools import groupby
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from dgcli.core.errors import UserError
from dgcli.models.backbones.base import Backbone, BackboneSpec, recorded_outputs, tokens_as_grid
from dgcli.models.hub import quiet_transformers


class TransformersBackbone(Backbone):
    def __init__(self, spec: BackboneSpec, body: nn.Module) -> None:
        super().__init__(spec, body)
        if not spec.config["pooler"] and hasattr(body, "pooler"):
            self.body.pooler = None
        any_size = "interpolate_pos_encoding" in inspect.signature(body.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if any_size else {}

    def forward(self, images: Tensor) -> Tensor:
        return self._pool(self._run(images))

    def forward_with_grid(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self._run(images)
        hidden = output.last_hidden_state
        return self._pool(output), tokens_as_grid(hidden, self._side(images, hidden)) if hidden.ndim == 3 else hidden

    def _run(self, images: Tensor, **options: bool) -> Any:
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
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))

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
    source = name.removeprefix("hf:")
    if Path(source).is_file():
        source = str(Path(source).parent)
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    missing: list[str] = []
    if pretrained:
        body, info = transformers.AutoModel.from_pretrained(
            source, config=config, trust_remote_code=False, output_loading_info=True
        )
        missing = sorted(info["missing_keys"])
    else:
        body = transformers.AutoModel.from_config(config)
    if lacking := [key for key in missing if not key.startswith("pooler.") and "mask_token" not in key]:
        raise UserError(f"{name} has no weights for {lacking[0]} and {len(lacking) - 1} more. Use a complete model.")
    processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
    # A pooler that the checkpoint lacks would be a random layer.
    description = {
        "model": json.loads(config.to_json_string(False)),
        "pooler": not any("pooler." in k for k in missing),
    }
    spec = BackboneSpec(
        name, "transformers", description, tuple(processor["image_mean"]), tuple(processor["image_std"])
    )
    return TransformersBackbone(spec, body.float())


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
