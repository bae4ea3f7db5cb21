"""The folder data/NAME: naming it, locking it, and telling it from a folder of the user's own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from builders.options import Options
from dgcli.core.errors import UserError
from dgcli.core.files import locked, remove_partials
from dgcli.core.names import find, fold, slug
from dgcli.core.paths import data_dir
from dgcli.dataset import manifest

UNREADABLE = "unreadable.txt"
OWNED_MARKER = ".dgcli"
"""Marks a folder that `prepare` made, and may write images into."""
_IN_PLACE_MARKER = ".dgcli-guest"
"""Marks a user's own folder, to which `prepare` adds only its manifest and inventory."""

_ALWAYS_WRITE_IMAGES = ("cub-dg", "colored-mnist", "rotated-mnist")
_UNSAFE = re.compile(r'^(con|prn|aux|nul|com\d|lpt\d)(\.|$)|^[-. ]|[<>:"/\\|?*]|[. ]$', re.IGNORECASE)


def dataset_folder(name: str) -> Path:
    """Names match whatever their case or separators, so another spelling means the dataset that is already there."""
    if not name.isprintable() or not 0 < len(name.encode()) <= 100 or _UNSAFE.search(name):
        raise UserError(f"{name!r} cannot be a folder name on every system. Try --name {slug(name)[:30]}-data.")
    return data_dir() / (find(name, [folder.name for folder in manifest.prepared()]) or name)


@contextmanager
def claimed(folder: Path, kind: str, options: Options) -> Iterator[None]:
    """Lock `folder` for `prepare`. If that fails before it has written anything, no folder is left."""
    with locked(folder.parent / f".{fold(folder.name)}.lock", str(folder), wait=True):
        marker = folder / (_IN_PLACE_MARKER if _is_users(folder) else OWNED_MARKER)
        if marker.name == _IN_PLACE_MARKER:
            _check_in_place(folder, kind, options)
        else:
            _check_same_kind(folder, kind)
        folder.mkdir(exist_ok=True)
        marker.touch()
        for name in (manifest.MANIFEST, UNREADABLE):
            remove_partials(folder, name)
        for scratch in folder.glob(".inventory-*.partial"):
            scratch.unlink()
        try:
            yield
        finally:
            with suppress(OSError):
                if marker.name == _IN_PLACE_MARKER and not (folder / manifest.MANIFEST).exists():
                    marker.unlink()
                elif list(folder.iterdir()) == [marker]:
                    marker.unlink()
                    folder.rmdir()


def _is_users(folder: Path) -> bool:
    if not folder.exists() or (folder / OWNED_MARKER).exists():
        return False
    if not folder.is_dir() or (folder / _IN_PLACE_MARKER).exists():
        return True
    return any(folder.iterdir()) and not manifest.is_manifest(folder / manifest.MANIFEST)


def _check_in_place(folder: Path, kind: str, options: Options) -> None:
    """A user's folder is accepted only as the very place that --from names, by a builder that writes no images."""
    source, path = options.source, folder / manifest.MANIFEST
    inside = source is not None and source.resolve().is_relative_to(folder.resolve())
    if kind in _ALWAYS_WRITE_IMAGES:
        raise UserError(
            f"{folder} already exists and dgcli did not make it, so it is left alone. Choose another --name."
        )
    if not (inside and folder.is_dir() and (kind == "folder" or (source and source.is_dir()))):
        raise UserError(
            f"{folder} already exists and dgcli did not make it, so it is left alone. Choose another --name, or "
            f"give --from {folder} to use the images in it."
        )
    if path.exists() and not (folder / _IN_PLACE_MARKER).exists() and not manifest.is_manifest(path):
        raise UserError(f"{path} is not dgcli's, and preparing here would replace it. Choose another --name.")


def _check_same_kind(folder: Path, kind: str) -> None:
    try:
        old = manifest.load(folder)
    except UserError:  # none yet, or a damaged one, which preparing again fixes
        return
    if old.kind != kind and old.root.absolute().is_relative_to(folder.absolute()):
        raise UserError(
            f"{folder} holds the images of a {old.kind!r} dataset, which {kind!r} would be mixed with. "
            "Choose another --name, or delete that folder first."
        )
