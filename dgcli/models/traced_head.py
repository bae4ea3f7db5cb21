"""A method's own `predict`, recorded as a list of PyTorch's core operators.

A saved model then predicts as the method does, and loading it still runs no stored code. PyTorch's own file for a
traced program holds pickles, and need not open in a later release.
"""

import json
import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

_ON_SIZES = {
    function.__name__: function
    for function in (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv)
}
_LARGEST_TENSOR = 2**27
"""The most values that an operator may give for one image."""


class TracedHead(nn.Module):
    """Takes N x D features, and returns N x C logits. Its buffers hold its operators and all its constants."""

    operators: Tensor

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self._program = json.loads(self.operators.cpu().numpy().tobytes())

    @classmethod
    def trace(cls, predict: Callable[[Tensor], Tensor], features: Tensor) -> Self:
        """Records `predict` on some features, with copies of the tensors that it reads."""
        batch = {0: torch.export.Dim("images")}
        exported = torch.export.export(_Function(predict), (features,), dynamic_shapes=(batch,), strict=False)
        traced = exported.run_decompositions().module()
        buffers = {}
        program = []
        for node in traced.graph.nodes:
            if node.op == "get_attr" and node.users:
                buffers[node.name] = operator.attrgetter(node.target)(traced).detach().clone()
            elif node.op == "output" or (node.op == "call_function" and node.users):
                name = "return" if node.op == "output" else node.target.__name__
                keywords = {key: _encoded(value) for key, value in node.kwargs.items()}
                program.append([node.name, name, _encoded(node.args), keywords])
        operators = torch.frombuffer(bytearray(json.dumps(program).encode()), dtype=torch.uint8)
        return cls({**buffers, "operators": operators.to(features.device)})

    def forward(self, features: Tensor) -> Tensor:
        return self._run({**dict(self.named_buffers()), "features": features}, features.device)

    def check(self, features: int, classes: int) -> None:
        """Raises `ValueError` unless it gives a logit for each class, at a modest cost. Nothing is computed."""
        values = {name: buffer.to("meta") for name, buffer in self.named_buffers()}
        values["features"] = torch.empty(1, features, device="meta")
        logits = self._run(values, torch.device("meta"))
        if logits.shape != (1, classes):
            raise ValueError(f"predict gives the shape {tuple(logits.shape)} for one image and {classes} classes")
        if any(isinstance(value, Tensor) and value.numel() > _LARGEST_TENSOR for value in values.values()):
            raise ValueError(f"predict makes a tensor of over {_LARGEST_TENSOR:,} values for one image")

    def _run(self, values: dict[str, Any], device: torch.device) -> Tensor:
        def decoded(value: Any) -> Any:
            match value:
                case [*items]:
                    return [decoded(item) for item in items]
                case {"value": name}:
                    return values[name]
                case {"torch": name}:
                    return device if name == "device" else _torch_constant(name)
            return value

        *steps, (_, _, returned, _) = self._program
        for result, name, arguments, keywords in steps:
            values[result] = _operator(name)(*decoded(arguments), **{k: decoded(v) for k, v in keywords.items()})
        ((logits,),) = decoded(returned)
        return logits


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, features: Tensor) -> Tensor:
        return self.function(features)


def _encoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, torch.fx.Node):
        return {"value": value.name}
    if isinstance(value, torch.device):
        return {"torch": "device"}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    return value


def _torch_constant(name: str) -> object:
    constant = vars(torch).get(name)
    if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"torch.{name} is not a type or a layout")
    return constant


def _operator(name: str) -> Callable[..., Any]:
    """Returns an operator that only computes. Others can read files, or change their arguments."""
    if name in _ON_SIZES:
        return _ON_SIZES[name]
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops.aten, packet), overload)
    if not {torch.Tag.core, torch.Tag.pointwise}.intersection(found.tags) and packet != "linalg_vector_norm":
        raise ValueError(f"predict uses {packet}, which is not one of PyTorch's core operators")
    return found
