"""Safetensors files with a checked description in their header. Reading one runs no code."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dgcli.core.documents import Format
from dgcli.core.errors import UserError
from dgcli.core.files import replacing

Weights = dict[str, Tensor]


def snapshot(weights: Mapping[str, Tensor]) -> Weights:
    """A copy on the CPU that later updates do not reach."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
    }


def digest_weights(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_weights(path: Path, form: Format, weights: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    weights = snapshot(weights)
    header = form.dumps({**description, "digest": digest_weights(weights)}, indent=None)
    with replacing(path) as scratch:
        # Through bytes, so that a full disk is an ordinary OSError.
        scratch.write_bytes(safetensors.torch.save(weights, {"dgcli": header}))


def read_description(path: Path, form: Format) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is missing. {form.remedy}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("dgcli", "")
    except (safetensors.SafetensorError, OSError) as error:
        raise form.damaged(path, str(error)) from None
    return form.loads(header, path)


def read_weights(path: Path, form: Format) -> tuple[Weights, dict[str, Any]]:
    description = read_description(path, form)
    weights = snapshot(safetensors.torch.load_file(path))
    if digest_weights(weights) != description.get("digest"):
        raise form.damaged(path, "its weights do not match their checksum")
    return weights, description
