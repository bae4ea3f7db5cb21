"""Reaching a backbone's inner layers for the length of a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


def stages_of(featurizer: Any) -> list[nn.Module]:
    return featurizer.stages()


@contextmanager
def hooked(layers: Iterable[nn.Module], hook: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Call `hook` on each layer's output; what it returns, if anything, takes the output's place."""
    handles = [layer.register_forward_hook(lambda _layer, _inputs, output: hook(output)) for layer in layers]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
