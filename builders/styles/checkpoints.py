"""Reading a publisher's PyTorch file into one of our networks."""

import warnings
from pathlib import Path

import torch
from torch import nn

from dgcli.core.errors import UserError

REMEDY = "Replace it with the publisher's file, or leave out --weights to download that."


def load_checkpoint(network: nn.Module, path: Path, what: str, unused: tuple[str, ...]) -> None:
    """Load every weight of `network`. Only keys that end in one of `unused` may be left over."""
    try:
        with warnings.catch_warnings(action="ignore"):
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored = stored.get("model", stored)
        network.load_state_dict({key: value for key, value in stored.items() if not key.endswith(unused)})
    except OSError:
        raise
    except Exception as error:  # the unpickler has no error type of its own for a damaged file
        raise UserError(f"{path} does not hold the weights of {what} ({type(error).__name__}). {REMEDY}") from None
    check_finite(network, path)


def check_finite(network: nn.Module, path: Path) -> None:
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise UserError(f"{path} is damaged: some of its weights are not finite numbers. {REMEDY}")
