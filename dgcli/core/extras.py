"""Checks that an optional part of the installation is present."""

import sys
from importlib.util import find_spec

from dgcli.core.errors import UserError
from dgcli.core.shell import shell_command

EXTRAS = {
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
    "parquet": ("pyarrow",),
    "heic": ("pillow_heif",),
}
"""The packages of each extra in pyproject.toml. Each is imported under its own name."""


def require_extra(extra: str, purpose: str) -> None:
    """Raises a `UserError` with the install command if the extra is missing. `purpose` says what needs it."""
    missing = [name for name in EXTRAS[extra] if not _is_installed(name)]
    if missing:
        raise UserError(f"{purpose} needs the extra '{extra}'. Install it with: {_install_command(missing)}")


def _is_installed(name: str) -> bool:
    # A folder of that name, as W&B leaves in projects, passes for a package with no origin.
    spec = find_spec(name)
    return bool(spec and spec.origin)


def _install_command(packages: list[str]) -> str:
    """Returns a command that names this interpreter, since a bare `pip` may belong to another."""
    if _is_installed("pip"):
        words = [sys.executable, "-m", "pip", "install", *packages]
    else:  # uv's environments have no pip
        words = ["uv", "pip", "install", "-p", sys.executable, *packages]
    return shell_command(words)
