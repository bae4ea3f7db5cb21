"""Frozen backbones converted for OpenVINO, kept in the cache so that each is converted once."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from dgcli.core.documents import Format
from dgcli.core.errors import UserError
from dgcli.core.files import locked, remove_partials
from dgcli.core.log import say, warn
from dgcli.core.ownership import cache_entry
from dgcli.core.runtime import Compiled, Unsupported, convert, openvino, probe_image
from dgcli.models.hub import quiet_transformers
from dgcli.models.tensors import Weights, read_weights, write_weights

_FORMAT = Format("dgcli-converted", 1, "Run `dgcli cache --clear converted`.")
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.045}  # the second is a cosine of 0.999


def compiled_backbone(
    name: str, identity: str, load: Callable[[], nn.Module], image_size: int, precision: str, threads: int
) -> Compiled:
    """It takes one image at a time, and has just matched PyTorch's float32 on a probe. Raises `Unsupported`."""
    key = [identity, image_size, openvino().__version__, torch.__version__]
    file = cache_entry("converted", key, ".safetensors")
    probe = probe_image(image_size, image_size) * 4 - 2
    with locked(file.with_suffix(".lock"), f"the conversion of {name}", wait=True):
        if not (stored := _read(file)):
            say(f"Converting {name} for OpenVINO, which is done once.")
            remove_partials(file.parent, file.name)
            try:
                stored = _convert(load(), probe), ""
            except Unsupported as error:  # remembered, or every run of a sweep would try again
                stored = {}, str(error)
            write_weights(file, _FORMAT, stored[0], {"failure": stored[1]})
    parts, failure = stored
    if failure:
        raise Unsupported(failure)
    weights = openvino().Tensor(parts["bin"].numpy())
    compiled = Compiled(openvino().Core().read_model(parts["xml"].numpy().tobytes(), weights), precision, threads)
    compiled.check(probe, parts["expected"], _TOLERANCE[precision])
    return compiled


def _read(file: Path) -> tuple[Weights, str] | None:
    if not file.exists():
        return None
    try:
        parts, description = read_weights(file, _FORMAT)
    except UserError:
        warn(f"The cache {file} is damaged, and is being rebuilt.")
        return None
    return parts, description["failure"]


def _convert(backbone: nn.Module, probe: torch.Tensor) -> Weights:
    with torch.no_grad():
        expected = backbone(probe)
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        # Traced on another image than the probe, so that a value which the trace took for a constant shows.
        openvino().save_model(convert(backbone, -probe.flip(3)), Path(folder, "model.xml"), compress_to_fp16=False)
        parts = {part: torch.from_numpy(np.fromfile(f"{folder}/model.{part}", np.uint8)) for part in ("xml", "bin")}
    return {**parts, "expected": expected}
