"""Frozen backbones converted for OpenVINO, kept in the cache so that each is converted once."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from dgcli.core.documents import Format, RecordFormat
from dgcli.core.errors import UserError
from dgcli.core.files import file_digest, locked
from dgcli.core.log import say, warn
from dgcli.core.ownership import cache_entry
from dgcli.core.runtime import Compiled, Unsupported, convert, openvino, probe_image
from dgcli.core.space import require_space
from dgcli.models.hub import quiet_transformers

_RECORD, _MODEL = "conversion.json", "model.xml"
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.045}  # the second is a cosine of 0.999


class _Conversion(BaseModel):
    """Written last, so a folder without it is the remains of a stopped conversion."""

    digests: dict[str, str] = {}
    expected: list[list[float]] = []
    """PyTorch's float32 features of the probe."""
    failure: str = ""
    """Remembered, or every run of a sweep would try again."""


_FORMAT = RecordFormat[_Conversion](Format("dgcli-conversion", 1, "Run `dgcli cache --clear converted`."), _Conversion)


def compiled_backbone(
    name: str, identity: str, load: Callable[[], nn.Module], image_size: int, precision: str, threads: int
) -> Compiled:
    """It takes one image at a time, and has just matched PyTorch's float32 on a probe. Raises `Unsupported`."""
    folder = cache_entry("converted", [identity, image_size, openvino().__version__, torch.__version__])
    probe = probe_image(image_size, image_size) * 4 - 2
    with locked(folder.with_suffix(".lock"), f"the conversion of {name}", wait=True):
        if not (conversion := _read(folder)):
            say(f"Converting {name} for OpenVINO, which is done once.")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            _FORMAT.write(folder / _RECORD, conversion := _convert(load(), probe, folder))
        if conversion.failure:
            raise Unsupported(conversion.failure)
        compiled = Compiled(openvino().Core().read_model(folder / _MODEL), precision, threads)
    compiled.check(probe, torch.tensor(conversion.expected), _TOLERANCE[precision])
    return compiled


def _read(folder: Path) -> _Conversion | None:
    if not (folder / _RECORD).exists():
        return None
    with suppress(UserError, OSError):
        conversion = _FORMAT.read(folder / _RECORD)
        if all(file_digest(folder / name) == digest for name, digest in conversion.digests.items()):
            return conversion
    warn(f"The cache {folder} is damaged, and is being rebuilt.")
    return None


def _convert(backbone: nn.Module, probe: Tensor, folder: Path) -> _Conversion:
    require_space(folder, sum(weight.nbytes for weight in backbone.parameters()), "The converted backbone")
    with torch.no_grad(), quiet_transformers():
        expected = backbone(probe).tolist()
        try:
            # Traced on another image than the probe, so that a value which the trace took for a constant shows.
            model = convert(backbone, -probe.flip(3))
        except Unsupported as error:
            return _Conversion(failure=str(error))
    openvino().save_model(model, folder / _MODEL, compress_to_fp16=False)
    return _Conversion(digests={file.name: file_digest(file) for file in folder.iterdir()}, expected=expected)
