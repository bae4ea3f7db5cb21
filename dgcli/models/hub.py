"""Loading pretrained models: quietly, and with an error that says what to do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from dgcli.core.errors import DgcliError, UserError


@contextmanager
def loading(name: str, flag: str) -> Iterator[None]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        yield
    except DgcliError:
        raise
    except Exception as error:  # four libraries and their HTTP clients, each with errors of its own
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(
            f"Cannot load {name!r}: {cause} Check the name and the network, or download the model elsewhere and give "
            f"its folder with {flag}. Nothing else is used in its place."
        ) from error


def quiet_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
