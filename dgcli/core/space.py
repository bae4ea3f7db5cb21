"""Refusing work that will not fit on the disk."""

import shutil
from pathlib import Path

from rich.filesize import decimal

from dgcli.core.errors import UserError


def require_space(folder: Path, needed: int, what: str) -> int:
    """The bytes that will still be free once `needed` more are written under `folder`."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{what} will not fit on the disk: it needs at least {decimal(needed)} more in {folder}, where "
            f"{decimal(free)} is free. Free some space (see `dgcli cache`), or point DGCLI_CACHE (downloads, caches) "
            "and DGCLI_DATA (datasets) at a larger disk, then run the same command."
        )
    return free - needed
