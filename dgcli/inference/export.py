"""Exports a run's model as one ONNX file, and checks that the file computes what the model does."""

import json
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from dgcli.core.devices import restoring_torch_state
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.extras import require_extra
from dgcli.core.files import replacing
from dgcli.core.log import errors_only, say
from dgcli.core.ownership import check_outputs, writing_outputs
from dgcli.core.paths import StrPath
from dgcli.core.runtime import probe_image
from dgcli.core.space import require_space
from dgcli.data.transforms import CROP_MARGIN, Preprocessing
from dgcli.dataset.splits import joined
from dgcli.inference.calibration import Calibration, thresholds_of
from dgcli.inference.images import GivenImage, Pixels
from dgcli.inference.loading import load_model
from dgcli.models.confidence import Thresholds
from dgcli.models.model import Model
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder, find_run

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_OUTPUTS = ["probability", "confidence", "abstain"]
_OPSET = 18
"""The exporter's default rises with PyTorch's version, and with it the ONNX Runtime that a server would need."""
_TOLERANCE = 1e-3
_BEFORE_RESIZING = "First turn it upright by its EXIF tag, convert it to 8-bit sRGB, and put any transparency on white."
_REAL_IMAGES = 6
_MAX_BYTES = 2_000_000_000


class Export(TypedDict):
    """The result of `export`."""

    file: str
    run: str
    bytes: int
    classes: list[str]
    resize: dict[str, Any]
    outputs: list[str]
    checked_images: int
    largest_difference: float


class _ServingModel(nn.Module):
    """The module that is exported: from uint8 pixels to `_OUTPUTS`."""

    def __init__(self, model: Model, thresholds: Thresholds) -> None:
        super().__init__()
        self.model = model.load_backbone()
        self.thresholds = thresholds

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.model.logits(self.model.features(self.model.crop(pixels)))
        return logits.softmax(1), *self.thresholds.judge(logits)


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """Turns off ONNX Runtime's telemetry, through a variable that it reads when it starts."""
    before = os.environ.get(_NO_TELEMETRY)
    os.environ[_NO_TELEMETRY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_TELEMETRY]
        else:
            os.environ[_NO_TELEMETRY] = before


@_without_telemetry()
@restoring_torch_state()
def export(
    run: StrPath | None = None,
    *,
    out: StrPath = "model.onnx",
    abstain_rate: float | None = None,
    min_confidence: float = 0.0,
) -> Export:
    """Writes a run's model as one ONNX file, from uint8 pixels to probabilities. Returns what `--json` prints."""
    require_extra("export", "Exporting")
    run = find_run(run)
    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out {out} must be a .onnx file.")
    check_outputs([out])
    model = load_model(run, "cpu", "float32")
    if model.architecture.support:
        raise UserError(
            f"{run.path} cannot be exported: {run.record.label} is transductive, so its answer for an image "
            "depends on which others are in the batch. Train the model to deploy with another method."
        )
    thresholds = thresholds_of(Calibration.of(run, model), abstain_rate, min_confidence)
    # PyTorch 2.6 can trace SigLIP's pooling for any batch size only if its weights require gradients.
    serving = _ServingModel(model, thresholds).eval().requires_grad_()
    pixels = _images_to_check(run, model)
    size = sum(weight.nbytes for weight in serving.parameters())
    if size > _MAX_BYTES:
        raise UserError(
            f"{run.path} has {size / 1e9:.1f} GB of weights, and one ONNX file holds 2. Use a smaller backbone."
        )

    say(f"Exporting {run.path}")
    graph = _to_onnx(serving, example=pixels[:2])
    resize = _resize_rule(model.preprocessing.uncropped)
    metadata = {"classes": model.classes, "resize": resize}
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    graph.producer_name = "dgcli"
    graph.producer_version = version("dgcli")
    with writing_outputs([out]):
        require_space(out.parent, size, str(out))
        with replacing(out) as scratch:
            scratch.write_bytes(graph.SerializeToString())
            difference = _check_against_model(scratch, serving, pixels)
    return {
        "file": str(out),
        "run": str(run.path),
        "bytes": out.stat().st_size,
        "classes": model.classes,
        "resize": resize,
        "outputs": _OUTPUTS,
        "checked_images": len(pixels),
        "largest_difference": difference,
    }


def _resize_rule(preprocessing: Preprocessing) -> dict[str, Any]:
    """Describes the resizing that the caller of the ONNX file must do, as data and in words."""
    size = preprocessing.size
    if preprocessing.transform == "crop":
        short_side = round(size * CROP_MARGIN)
        method = {"method": "center-crop", "short_side": short_side}
        rule = f"Resize the short side to {short_side}, and take the central {size} × {size}"
    else:
        method = {"method": "squash"}
        rule = f"Resize the whole image to {size} × {size}"
    return {
        "size": size,
        "filter": "bilinear",
        **method,
        "rule": f"{rule}, with Pillow's bilinear filter, which antialiases. {_BEFORE_RESIZING}",
        "scale": asdict(preprocessing.scale) if preprocessing.scale else None,
    }


def _images_to_check(run: RunFolder, model: Model) -> Tensor:
    """Returns three synthetic images, and a few validation images if the dataset is available."""
    preprocessing = model.preprocessing.uncropped
    size = preprocessing.size
    synthetic = (255 * probe_image(size, size)).byte().permute(0, 2, 3, 1)
    pixels = [synthetic, 255 - synthetic.flip(2), synthetic.flip(3) // 2]
    with suppress(UserError):
        dataset = dataset_of(run)
        rows = joined(splits_of(run, dataset).validation)
        stride = math.ceil(len(rows) / _REAL_IMAGES)
        files = [GivenImage(dataset.image_path(row)) for row in rows[::stride]]
        pixels.append(Pixels(files, preprocessing, model.device).load(np.arange(len(files))))
    return torch.cat(pixels).contiguous()


def _to_onnx(serving: _ServingModel, example: Tensor) -> Any:
    """Traces the model into an ONNX `ModelProto` that takes any batch size."""
    try:
        with (
            errors_only("torch.onnx"),
            errors_only("onnxscript"),
            errors_only("onnx_ir"),
            warnings.catch_warnings(action="ignore"),
        ):
            program = torch.onnx.export(
                serving,
                (example,),
                input_names=["pixels"],
                output_names=_OUTPUTS,
                # PyTorch 2.6 refuses a size without a limit.
                dynamic_shapes=({0: torch.export.Dim("N", max=2**20)},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
            assert program is not None
            graph: Any = program.model_proto
    except MemoryError:
        raise
    except Exception as error:  # tracing and translating raise many kinds
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        raise UserError(
            f"{serving.model.backbone_spec.name} cannot be exported by this PyTorch ({reason}). "
            "Upgrade torch and onnxscript together, train with another --backbone, or serve the run with dgcli.load."
        ) from error
    for part in (graph, graph.graph, *graph.graph.node):  # the exporter's notes hold this machine's paths
        del part.metadata_props[:]
    return graph


def _check_against_model(file: Path, serving: _ServingModel, pixels: Tensor) -> float:
    """Runs the file at two batch sizes that were not traced, and returns its largest difference from the model."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    with torch.no_grad():
        expected_probability, expected_confidence, _ = serving(pixels)
    try:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        outputs = [session.run(None, {"pixels": batch.numpy()}) for batch in (pixels, pixels[:1])]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise DgcliError(f"The exported model does not run, so no file was written: {str(error)[:300]}") from error
    differences = []
    for probability, confidence, _ in outputs:
        count = len(probability)
        differences.append(np.abs(probability - expected_probability[:count].numpy()).max())
        differences.append(np.abs(confidence - expected_confidence[:count].numpy()).max())
    difference = float(np.max(differences))
    if math.isnan(difference) or difference > _TOLERANCE:
        raise DgcliError(
            f"The exported model's probabilities differ from the run's by {difference:.2g}, so no file was written. "
            "Serve the run with dgcli.load."
        )
    return difference
