"""Reaching a backbone's inner layers for the length of a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

_ALL = slice(None)


def hooked_stages(
    featurizer: Any, hook: Callable[[Tensor], Tensor | None], which: slice = _ALL
) -> AbstractContextManager[None]:
    """`hooked` on a backbone's stages, with maps that are N x C x H x W whatever the backbone's own order."""

    def channels_first(maps: Tensor) -> Tensor | None:
        changed = hook(maps.permute(0, 3, 1, 2))
        return None if changed is None else changed.permute(0, 2, 3, 1).contiguous()

    return hooked(featurizer.stages()[which], channels_first if getattr(featurizer, "channels_last", False) else hook)


@contextmanager
def hooked(layers: Iterable[nn.Module], hook: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Call `hook` on each layer's output; what it returns, if anything, takes the output's place."""
    handles = [layer.register_forward_hook(lambda _layer, _inputs, output: hook(output)) for layer in layers]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
