"""Work that does not fit on the disk: refusing it beforehand, and saying which disk it was."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.filesize import decimal

from dgcli.core.errors import UserError
from dgcli.core.paths import folders

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_space(folder: Path, needed: int, what: str) -> int:
    """The bytes that will still be free once `needed` more are written under `folder`."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{what} will not fit on the disk: it needs at least {decimal(needed)} more in {folder}, where "
            f"{decimal(free)} is free. {make_room(folder)}, then run the same command."
        )
    return free - needed


def make_room(path: Path) -> str:
    """The remedy for a lack of space at `path`."""
    for subject, folder, variable in sorted(folders(), key=lambda named: -len(named[1].resolve().parts)):
        if path.resolve().is_relative_to(folder.resolve()):
            how = " (see `dgcli cache`)" if subject == "cache" else ""
            return f"Free some space for the {subject} folder {folder}{how}, or point {variable} at a larger disk"
    return "Free some space there, or choose another --out"


@contextmanager
def locating_full_disk(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL and not error.filename:
            error.filename = str(path)
        raise


def describe_full_disk(error: OSError) -> str:
    if not error.filename:
        return f"The disk is full ({error.strerror}). `dgcli doctor` shows the free space of dgcli's folders."
    path = Path(error.filename)
    return f"The disk is full at {path} ({error.strerror}). {make_room(path)}, then run the same command again."
