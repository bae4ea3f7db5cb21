"""Helpers for loading pretrained models quietly, and with errors that say what to do."""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from rich.filesize import decimal

from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import errors_only, say, shows_live_progress
from dgcli.models.size_guard import OversizedNetwork

_WEIGHTS_FILE = "model.safetensors"


class Unloadable(UserError):
    """A model cannot be fetched or built. The model search goes on without it."""


def announce_download(repository: str) -> None:
    """Says how large a model's weights are, if they have yet to be fetched."""
    import huggingface_hub as hub

    with suppress(Exception):  # loading the model explains what is wrong
        if not Path(repository).exists() and hub.try_to_load_from_cache(repository, _WEIGHTS_FILE) is None:
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, _WEIGHTS_FILE)).size
            say(f"Downloading {repository}: {decimal(size)}.")


def brief(error: Exception) -> str:
    """Returns the start of a library's message, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def loading(name: str, flag: str) -> Iterator[None]:
    """Turns any failure to load the model `name` into an `Unloadable`. `flag` is the option that named it."""
    try:
        with _errors_only("huggingface_hub"):
            yield
    except UserError as error:
        raise Unloadable(str(error)) from error.__cause__
    except DgcliError:
        raise
    except OversizedNetwork as error:
        raise Unloadable(f"Cannot load {name!r}: {error} Restore its configuration or its weights.") from None
    except Exception as error:  # four libraries and their HTTP clients, each with errors of its own
        raise Unloadable(
            f"Cannot load {name!r}: {brief(error)} Check the name and the network, or download the model elsewhere "
            f"and give its folder with {flag}. Nothing else is used in its place."
        ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turns off transformers' loading report, its progress bar and kernels from the Hub, and restores them after."""
    from huggingface_hub import utils as hub_utils
    from transformers.utils import logging as transformers_logging

    with ExitStack() as undo, _errors_only("transformers"), _without_hub_kernels():
        if transformers_logging.is_progress_bar_enabled():
            # transformers switches the hub's bars together with its own.
            hub_was_quiet = hub_utils.are_progress_bars_disabled()
            if hub_was_quiet:
                undo.callback(hub_utils.disable_progress_bars)
            transformers_logging.disable_progress_bar()
            undo.callback(transformers_logging.enable_progress_bar)
            if shows_live_progress() and not hub_was_quiet:
                hub_utils.enable_progress_bars()  # they show a download's remaining time
        yield


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Keeps a model from downloading and running compiled code once it is on a GPU, and from failing if it cannot."""
    previous = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        if previous is None:
            del os.environ["USE_HUB_KERNELS"]
        else:
            os.environ["USE_HUB_KERNELS"] = previous


def _errors_only(library: str) -> AbstractContextManager[None]:
    importlib.import_module(f"{library}.utils.logging")  # which sets the level when it is first imported
    return errors_only(library)
