"""Loading pretrained models: quietly, and with an error that says what to do."""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from rich.filesize import decimal

from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import errors_only, say, shows_live_progress

_WEIGHTS = "model.safetensors"


def announce_download(repository: str) -> None:
    """Say how large a model's weights are, if they have yet to be fetched."""
    import huggingface_hub as hub

    with suppress(Exception):  # loading the model explains what is wrong
        if not Path(repository).exists() and hub.try_to_load_from_cache(repository, _WEIGHTS) is None:
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, _WEIGHTS)).size
            say(f"Downloading {repository}: {decimal(size)}.")


@contextmanager
def loading(name: str, flag: str) -> Iterator[None]:
    try:
        with _errors_only("huggingface_hub"):
            yield
    except DgcliError:
        raise
    except Exception as error:  # four libraries and their HTTP clients, each with errors of its own
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(
            f"Cannot load {name!r}: {cause} Check the name and the network, or download the model elsewhere and give "
            f"its folder with {flag}. Nothing else is used in its place."
        ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its loading report and progress bar, or kernels from the Hub. The caller has them back afterwards."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging as output

    with ExitStack() as undo, _errors_only("transformers"), _without_hub_kernels():
        if output.is_progress_bar_enabled():
            if hub_was_quiet := hub.are_progress_bars_disabled():  # transformers switches the hub's bars with its own
                undo.callback(hub.disable_progress_bars)
            output.disable_progress_bar()
            undo.callback(output.enable_progress_bar)
            if shows_live_progress() and not hub_was_quiet:
                hub.enable_progress_bars()  # they give a download's time left
        yield


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """A model loaded without this downloads and runs compiled code once it is on a GPU, and fails if it cannot."""
    before = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        if before is None:
            del os.environ["USE_HUB_KERNELS"]
        else:
            os.environ["USE_HUB_KERNELS"] = before


def _errors_only(library: str) -> AbstractContextManager[None]:
    importlib.import_module(f"{library}.utils.logging")  # which sets the level when it is first imported
    return errors_only(library)
