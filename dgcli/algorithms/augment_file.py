"""Loads the user's own augmentation, as in `--augment ./augment.py`."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from dgcli.algorithms.lazy import torch
from dgcli.algorithms.method_files import MethodError, MethodFile, load_file, pointing_at_method_files
from dgcli.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_CONTRACT = "takes a float tensor of N x 3 x H x W values from 0 to 1, and returns another like it"


def is_augment_file(augment: str) -> bool:
    """Returns whether a value of `augment` names a file, and not built-in augmentations."""
    return augment.lower().endswith(".py")


class AugmentFile:
    """The function `augment` of a user's file, called with a seed so that a run can be repeated and resumed."""

    def __init__(self, name: str) -> None:
        self.file: MethodFile = load_file(name, "Give the path of a file that defines augment(images).")
        if not callable(getattr(self.file.module, "augment", None)):
            raise UserError(f"{name} must define a function augment(images), which {_CONTRACT}.")

    def __call__(self, images: Tensor, seed: int) -> Tensor:
        with pointing_at_method_files(), _seeded(seed, images.device):
            result = self.file.module.augment(images)
        if not isinstance(result, torch.Tensor):
            raise self._refusal(f"a {type(result).__name__}")
        if result.shape != images.shape or not result.is_floating_point():
            raise self._refusal(f"{result.dtype} of shape {tuple(result.shape)} for {tuple(images.shape)}")
        # Noise may overshoot a little. Anything far outside has been normalized, or scaled to 255.
        if not ((result > -1) & (result < 2)).all():
            raise self._refusal(f"values from {result.min().item():.3g} to {result.max().item():.3g}")
        return result.as_subclass(torch.Tensor).detach().to(images).clamp(0, 1)

    def _refusal(self, what: str) -> MethodError:
        return MethodError(f"augment in {self.file.path.name} returned {what}. Make it a function that {_CONTRACT}.")


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators of PyTorch, NumPy and Python, and restores them afterwards."""
    from dgcli.core.devices import seed_torch

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            seed_torch(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
