"""Runs a PyTorch network through OpenVINO, which on a CPU is up to twice as fast. No telemetry is sent."""

import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from dgcli.core.errors import DgcliError

Runtime = Literal["torch", "openvino"]
RuntimeSetting = Literal["torch", "auto", "openvino"]

PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}

_CONVERSION_TOOL = "openvino.tools.ovc"
_LINEAR_LAYERS = {"Convolution", "GroupConvolution", "MatMul"}
_TOKENWISE = {"Add", "Convert", "Gelu", "MatMul", "Multiply", "MVN", "Relu", "Sigmoid", "Slice", "Swish"}


class Unsupported(DgcliError):
    """OpenVINO cannot run a network, for the reason in the message. PyTorch still can."""


@contextmanager
def _attempt(failure: str) -> Iterator[None]:
    """Turns an error in the block into `Unsupported`, with `failure` as the start of its message."""
    try:
        yield
    except (Unsupported, MemoryError):
        raise
    except Exception as error:  # tracing and OpenVINO raise many kinds
        detail = " ".join(str(error).split())[:200]
        raise Unsupported(f"{failure} ({detail})") from error


@cache
def openvino() -> Any:
    """Imports OpenVINO without its conversion tool, the one part with telemetry, which reports even being imported."""
    with _attempt("OpenVINO cannot be imported"):
        if "openvino" in sys.modules:
            return importlib.import_module("openvino")
        sys.modules[_CONVERSION_TOOL] = None  # type: ignore[assignment]
        try:
            module = importlib.import_module("openvino")
        finally:
            del sys.modules[_CONVERSION_TOOL]

    def convert_model(*arguments: Any, **options: Any) -> Any:
        """Imports the tool on demand, for a calling program that uses OpenVINO itself."""
        return importlib.import_module(_CONVERSION_TOOL).convert_model(*arguments, **options)

    vars(module).setdefault("convert_model", convert_model)
    return module


def convert(network: nn.Module, example: Tensor) -> Any:
    """Converts a float32 network for input shaped like `example`. The result shares the network's weights."""
    ov = openvino()
    with _attempt("the conversion failed"), warnings.catch_warnings(action="ignore"), torch.no_grad():
        from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder
        from openvino.passes import ConstantFolding

        frontend = ov.frontend.FrontEndManager().load_by_framework("pytorch")
        decoder = TorchScriptPythonDecoder(network, example_input=(example,))
        model = frontend.convert(frontend.load(decoder))
        model.input().get_node().set_element_type(ov.Type.f32)
        model.reshape(list(example.shape))
        model.validate_nodes_and_infer_types()
        ConstantFolding().run_on_model(model)
        _skip_unread_tokens(model)
    return model


def _skip_unread_tokens(model: Any) -> None:
    """Gives the class token its own copy of the layers after the last attention, which then skip the other tokens.

    The originals stay only if the patches are read too. Either way the class token is rounded alike.
    """
    copies = model.clone().get_ordered_ops()
    originals = {copy.name: node for copy, node in zip(copies, model.get_ordered_ops(), strict=True)}
    narrowed: dict[str, Any] = {}
    for node in reversed(copies):
        readers = [target.get_node() for output in node.outputs() for target in output.get_target_inputs()]
        pooling = [reader for reader in readers if _reads_first_token(reader)]
        # PyTorch's `x[:, 0]` can be a slice that keeps everything, and then a gather.
        is_pooled = pooling or any(reader.name in narrowed and reader.get_type_name() == "Slice" for reader in readers)
        if _is_tokenwise(node) and (is_pooled or all(reader.name in narrowed for reader in readers)):
            narrowed[node.name] = node
            for reader in pooling:
                originals[reader.name].input(0).replace_source_output(node.output(0))
    for node in narrowed.values():
        for port in node.inputs():
            source = port.get_source_output()
            if source.get_node().name not in narrowed:
                source = originals[source.get_node().name].output(source.get_index())
                if len(source.get_partial_shape()) == 3:
                    source = openvino().opset13.slice(source, start=[0], stop=[1], step=[1], axes=[1]).output(0)
                port.replace_source_output(source)
    model.validate_nodes_and_infer_types()


def _is_tokenwise(node: Any) -> bool:
    """Returns whether the node treats each token of a batch × tokens × channels tensor by itself."""
    kind = node.get_type_name()
    if kind not in _TOKENWISE or any(port.get_partial_shape().is_dynamic for port in (*node.inputs(), *node.outputs())):
        return False
    output_shape = list(node.get_output_shape(0))
    input_shapes = [list(port.get_shape()) for port in node.inputs()]
    if len(output_shape) != 3:
        return False
    if kind == "MatMul":
        return len(input_shapes[1]) == 2 and not node.get_attributes()["transpose_a"]
    if kind == "MVN":
        return _constant(node, 1) in ([-1], [2])
    if kind == "Slice":
        return input_shapes[0] == output_shape
    return all(len(shape) != 2 for shape in input_shapes)


def _reads_first_token(node: Any) -> bool:
    return node.get_type_name() == "Gather" and _constant(node, 1) == [0] and _constant(node, 2) == [1]


def _constant(node: Any, port: int) -> list[int] | None:
    source = node.input_value(port).get_node()
    return source.get_data().ravel().tolist() if source.get_type_name() == "Constant" else None


def _split_off_embedding(model: Any) -> list[Any]:
    """Splits a model at its first layer norm, into the patch embedding and the rest. Any other model stays whole."""
    ov = openvino()
    whole = model.clone()
    nodes = model.get_ordered_ops()
    kinds = [node.get_type_name() for node in nodes]
    if "MVN" not in kinds:
        return [whole]
    first_norm = kinds.index("MVN")
    if sum(kind in _LINEAR_LAYERS for kind in kinds[:first_norm]) != 1:
        return [whole]
    tokens = nodes[first_norm].input_value(0)
    parameter = ov.opset13.parameter(tokens.get_partial_shape(), tokens.get_element_type())
    for reader in tokens.get_target_inputs():
        reader.replace_source_output(parameter.output(0))
    try:
        return [ov.Model([tokens], model.get_parameters()), ov.Model(model.get_results(), [parameter])]
    except RuntimeError:  # a later layer reads the image too
        return [whole]


class Compiled:
    """A converted model that `threads` threads can call at once. Each call takes one core, whatever their number.

    A patch embedding stays in float32. In bfloat16, SigLIP's alone lowers its features' cosine to 0.994 on sketches.
    """

    def __init__(self, model: Any, precision: str, threads: int) -> None:
        options = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": threads, "ENABLE_CPU_PINNING": False}
        with _attempt("it does not compile for this processor"):
            core = openvino().Core()
            parts = _split_off_embedding(model.clone())
            hints = ["f32", PRECISIONS[precision]] if len(parts) == 2 else [PRECISIONS[precision]]
            self._parts = [
                core.compile_model(part, "CPU", {**options, "INFERENCE_PRECISION_HINT": hint})
                for part, hint in zip(parts, hints, strict=True)
            ]
        self._per_thread = threading.local()

    def __call__(self, batch: Tensor) -> Tensor:
        if not hasattr(self._per_thread, "requests"):
            self._per_thread.requests = [part.create_infer_request() for part in self._parts]
        values = batch.contiguous().numpy()
        for request in self._per_thread.requests:
            values = request.infer(values)[0]
        return torch.from_numpy(values)

    def check(self, probe: Tensor, expected: Tensor, tolerance: float) -> None:
        """Raises `Unsupported` if the output's relative distance from PyTorch's exceeds `tolerance`."""
        with _attempt("the converted model does not run"):
            error = float((self(probe) - expected).norm() / expected.norm())
        if not error <= tolerance:  # NaN fails too
            raise Unsupported(f"the converted model's output is {error:.1%} away from PyTorch's")


def probe_image(height: int, width: int) -> Tensor:
    """Returns a fixed 1 × 3 × height × width image of smooth colours, with values of 0 to 1."""
    patches = torch.from_numpy(np.random.default_rng(0).random((1, 3, 6, 6), np.float32))
    return nn.functional.interpolate(patches, (height, width), mode="bilinear")
