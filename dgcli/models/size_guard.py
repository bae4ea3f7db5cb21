"""Stops the building of a network that is far larger than the weights that a file has for it.

A file's description of its network takes a few bytes, whatever size it declares.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dgcli.models.tensors import Weights

# Libraries also build what is not stored: a classifier for ImageNet-21k that is then dropped, masks and indices.
_SPARE_NUMBERS = 64_000_000
_SPARE_TENSORS = 1000
_NUMBERS_FACTOR = 3
_TENSORS_FACTOR = 10

_FROM_SHAPE = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_FROM_LENGTH = {torch.arange, torch.linspace}
_BROADCASTING = re.compile(r"(__r?)?(add|sub|mul|div|truediv)(__)?")
_SIZE_KEY = re.compile(r"num_|layers|depth|blocks|repeats|(image|patch|window)_size")
_MAX_DECLARED_SIZE = 100_000


class OversizedNetwork(ValueError):
    def __init__(self, detail: str) -> None:
        super().__init__(f"it describes a network far larger than its weights ({detail}).")


class SizeGuard(TorchFunctionMode):
    """A context that raises `OversizedNetwork` before this thread makes far more tensors or numbers than are stored."""

    def __init__(self, *, tensors: int, numbers: int) -> None:
        super().__init__()
        self._max_tensors = _SPARE_TENSORS + _TENSORS_FACTOR * tensors
        self._max_numbers = _SPARE_NUMBERS + _NUMBERS_FACTOR * numbers
        self._tensors = 0
        self._numbers = 0

    @classmethod
    def fitting(cls, weights: Weights) -> Self:
        return cls(tensors=len(weights), numbers=sum(tensor.numel() for tensor in weights.values()))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FROM_SHAPE or func in _FROM_LENGTH:
            self._tensors += 1
            self._numbers += _requested_numbers(func, args or [kwargs.get("size", ())])
        shapes = [tuple(value.shape) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if _BROADCASTING.fullmatch(getattr(func, "__name__", "")):
            shapes = [np.broadcast_shapes(*shapes)]
        if self._tensors > self._max_tensors:
            raise OversizedNetwork(f"over {self._max_tensors:,} tensors")
        if max([self._numbers, *map(math.prod, shapes)]) > self._max_numbers:
            raise OversizedNetwork(f"over {self._max_numbers:,} numbers")
        if func is torch.linspace:  # models read their drop-path rates from it, which the meta device cannot give
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


def _requested_numbers(constructor: Callable[..., Any], args: Sequence[Any]) -> int:
    sizes = args[0] if isinstance(args[0], Sequence) else args
    lengths = [abs(int(size)) for size in sizes if isinstance(size, int | float | np.integer)]
    return max(lengths, default=1) if constructor in _FROM_LENGTH else math.prod(lengths)


def check_declared_sizes(config: object, key: str = "") -> None:
    """Raises `OversizedNetwork` for a count or side that a library would make lists of before it makes any tensor."""
    if isinstance(config, dict):
        for name, value in config.items():
            check_declared_sizes(value, name)
    elif isinstance(config, list):
        for value in config:
            check_declared_sizes(value, key)
    elif isinstance(config, int | float) and config > _MAX_DECLARED_SIZE and _SIZE_KEY.search(key):
        raise OversizedNetwork(f"{key} is {config:,}")
