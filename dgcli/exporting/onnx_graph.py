"""Tracing a model into an ONNX graph, shrinking its weights, and running it."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import errors_only
from dgcli.data.transforms import CROP_MARGIN, Preprocessing
from dgcli.models.confidence import Thresholds
from dgcli.models.model import Model

OUTPUTS = ["probability", "confidence", "abstain"]

Runner = Callable[[Tensor], list[np.ndarray]]
"""Takes pixels, and returns the `OUTPUTS`."""

_NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_OPSET = 18
"""The exporter's default rises with PyTorch's version, and with it the ONNX Runtime that a server would need."""
_TOLERANCE = 1e-3
_BEFORE_RESIZING = "First turn it upright by its EXIF tag, convert it to 8-bit sRGB, and put any transparency on white."
_FEWEST_NUMBERS_TO_QUANTIZE = 4096


class ServingModel(nn.Module):
    """The module that is exported: from uint8 pixels to `OUTPUTS`."""

    def __init__(self, model: Model, thresholds: Thresholds) -> None:
        super().__init__()
        self.model = model.load_backbone()
        self.thresholds = thresholds

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.model.logits(self.model.features(self.model.crop(pixels)))
        return self.thresholds.decide(logits).softmax(1), *self.thresholds.judge(logits)


@contextmanager
def without_telemetry() -> Iterator[None]:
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


def resize_rule(preprocessing: Preprocessing) -> dict[str, Any]:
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


def to_onnx(serving: ServingModel, example: Tensor) -> Any:
    """Traces the model into an ONNX `ModelProto` that takes any batch size, and has its classes as metadata."""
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
                output_names=OUTPUTS,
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
    model = serving.model
    for key, value in {"classes": model.classes, "resize": resize_rule(model.preprocessing.uncropped)}.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    graph.producer_name = "dgcli"
    graph.producer_version = version("dgcli")
    return graph


def quantized(graph: Any) -> Any:
    """Returns a copy whose large weights are stored as bytes, with a scale for each output channel.

    They become floats again when the file is loaded. ONNX Runtime's own dynamic quantization scales the activations
    by their range over the batch, so an image's answer would depend on the others.
    """
    from onnx import TensorProto, helper, numpy_helper

    copy = deepcopy(graph)
    right_hand_sides = {node.input[1] for node in copy.graph.node if node.op_type == "MatMul"}
    for weight in list(copy.graph.initializer):
        values = numpy_helper.to_array(weight)
        if values.dtype != np.float32 or values.ndim not in (2, 4) or values.size < _FEWEST_NUMBERS_TO_QUANTIZE:
            continue
        name = weight.name
        inputs = (0,) if name in right_hand_sides else tuple(range(1, values.ndim))
        scale = np.abs(values).max(inputs, keepdims=True).clip(min=1e-12) / np.float32(127)
        weight.CopyFrom(numpy_helper.from_array((values / scale).round().astype(np.int8), f"{name}.bytes"))
        copy.graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        copy.graph.node.insert(0, helper.make_node("Mul", [f"{name}.floats", f"{name}.scale"], [name]))
        copy.graph.node.insert(0, helper.make_node("Cast", [f"{name}.bytes"], [f"{name}.floats"], to=TensorProto.FLOAT))
    return copy


def runner_of(graph: Any) -> Runner:
    """Loads a graph into ONNX Runtime."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels.contiguous().numpy()})


def check_against_model(graph: Any, serving: ServingModel, pixels: Tensor) -> float:
    """Runs the graph at two batch sizes that were not traced, and returns its largest difference from the model."""
    with torch.no_grad():
        expected_probability, expected_confidence, _ = serving(pixels)
    try:
        outputs = list(map(runner_of(graph), (pixels, pixels[:1])))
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
