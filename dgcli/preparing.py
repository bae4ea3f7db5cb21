"""The way into the `builders` package, whose name a user's own module can hide."""

import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from dgcli.core.errors import UserError


def import_builders(module: str) -> ModuleType:
    found = importlib.util.find_spec("builders")
    if found and found.origin and Path(found.origin).parents[1].resolve() != Path(__file__).parents[1].resolve():
        raise UserError(
            f"{found.origin} hides dgcli's own package `builders`. Rename it, or use the `dgcli` command, "
            "which does not import from the working folder."
        )
    return importlib.import_module(f"builders.{module}")
