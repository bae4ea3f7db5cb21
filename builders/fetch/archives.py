"""Unpacking an archive safely, once, and from where a stopped command left off."""

import errno
import hashlib
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from builders.fetch.archive_entries import DAMAGE, Member, format_of, tar_members, zip_members
from dgcli.core.documents import Format
from dgcli.core.errors import UserError
from dgcli.core.files import locked
from dgcli.core.log import say, warn
from dgcli.core.ownership import is_download
from dgcli.core.progress import progress
from dgcli.core.space import require_space
from dgcli.dataset.walk import walk

INDEX = ".unpacked.json"
"""Inside an unpacked folder: which archive it came from, and the size of every file in that archive."""

_FORMAT = Format("dgcli-unpacked", 1, "Delete its folder.")
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
_CLASHES = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL)

Keep = Callable[[str], bool]


def is_archive(path: Path) -> bool:
    """Whether the file is an archive, or is named like one, so that `unpack` can say what is wrong with it."""
    return path.is_file() and (path.name.lower().endswith(_SUFFIXES) or format_of(path) is not None)


def unpack(path: Path, destination: Path, keep: Keep | None = None, *, strip: str = "") -> Path:
    """A folder with the contents of `path`: `path` itself if it is one, or else `destination`.

    `destination` holds this one archive, and appears only when whole. `keep` chooses files by their names, which have
    forward slashes. `strip` is taken off the start of the names first.
    """
    if path.is_dir():
        return path
    _check_readable(path)
    identity = identity_of(path)
    with locked(destination.with_name(f".{destination.name}.lock"), str(destination), wait=True):
        known, sizes = _read_index(destination)
        if known != identity:
            _check_replaceable(destination, path)
            with staged(destination, identity) as staging:
                _FORMAT.write(staging / INDEX, {"archive": identity, "sizes": _extract(path, staging, keep, strip)})
        elif any(_size(destination / name) != size for name, size in sizes.items() if not keep or keep(name)):
            _extract(path, destination, keep, strip)
    return destination


@contextmanager
def staged(destination: Path, identity: str) -> Iterator[Path]:
    """A folder that replaces `destination` when the block ends. A stopped block finds it again by `identity`."""
    staging = destination.with_name(f".{destination.name}.{identity[:12]}.unpacking")
    replaced = destination.with_name(f".{destination.name}.replaced.unpacking")
    staging.mkdir(parents=True, exist_ok=True)
    for other in destination.parent.iterdir():
        if other != staging and other.name.rsplit(".", 2)[::2] == [f".{destination.name}", "unpacking"]:
            shutil.rmtree(other)
    try:
        yield staging
    except UserError:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if destination.exists():
        destination.rename(replaced)
    staging.rename(destination)
    shutil.rmtree(replaced, ignore_errors=True)


def remove_copy(folder: Path) -> None:
    """Remove a copy that dgcli unpacked or converted, but not the files that were added to it since."""
    listed = _read_index(folder)[1]
    for name in listed:
        (folder / name).unlink(missing_ok=True)
    if listed and any(files for parts, files in walk(folder) if parts or files != [INDEX]):
        warn(f"{folder} is no longer used, and was kept for the files in it that dgcli did not unpack.")
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _check_readable(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give the path of an archive or a folder.")
    if format_of(path):
        return
    with path.open("rb") as file:
        start = file.read(200).lstrip()
    if start.startswith(b"<"):
        raise unusable(path, "is a web page, not an archive: a server probably sent an error in place of the file")
    if start.startswith(b"version https://git-lfs"):
        raise unusable(path, "is a Git LFS pointer, not the archive that `git lfs pull` brings")
    raise unusable(path, "is not a zip or tar archive" if start else "is empty")


def unusable(path: Path, problem: str) -> UserError:
    if is_download(path):
        path.unlink()  # or every later command would fail on the same bytes
        return UserError(
            f"The downloaded {path.name} {problem}. Run the same command to download it anew, or use --from."
        )
    return UserError(f"{path} {problem}. Get the file again, or unpack it yourself and pass the folder.")


def identity_of(path: Path) -> str:
    """Tells archives apart without reading 50 GB."""
    if path.is_dir():
        return str(path.resolve())
    status = path.stat()
    with path.open("rb") as file:
        start = file.read(1 << 16)
        file.seek(max(status.st_size - (1 << 16), 0))
        return hashlib.sha256(b"%d %d " % (status.st_size, status.st_mtime_ns) + start + file.read()).hexdigest()


def _read_index(destination: Path) -> tuple[str, dict[str, int]]:
    try:
        index = _FORMAT.read(destination / INDEX)
    except UserError:
        return "", {}  # absent or damaged: the archive is unpacked again
    return index["archive"], index["sizes"]


def _check_replaceable(destination: Path, archive: Path) -> None:
    if archive.resolve().is_relative_to(destination.resolve()):
        raise UserError(f"{archive} lies in {destination}, which unpacking would replace. Move the archive elsewhere.")
    if destination.exists() and not (destination / INDEX).exists() and any(destination.iterdir()):
        raise UserError(f"{destination} holds files that dgcli did not unpack. Move them, or choose another --name.")


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def _extract(path: Path, folder: Path, keep: Keep | None, strip: str) -> dict[str, int]:
    say(f"Unpacking {path.name}")
    writer = _Writer(path, folder, keep)
    try:
        (_extract_zip if format_of(path) == "zip" else _extract_tar)(path, writer, strip)
    except NotImplementedError as error:
        raise unusable(path, f"uses a zip feature that Python cannot read ({error})") from None
    except (*DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno in _CLASHES:
            raise unusable(path, f"has a member that cannot be written ({error.strerror}: {error.filename})") from None
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise unusable(path, f"is cut short or damaged ({str(error).splitlines()[0].rstrip(':')})") from None
    writer.copy_links()
    return writer.sizes


def _extract_zip(path: Path, writer: "_Writer", strip: str) -> None:
    with zipfile.ZipFile(path) as opened:
        members = [member.without(strip) for member in zip_members(opened, path)]
        require_space(writer.folder, sum(member.size for member in members if writer.lacks(member)), path.name)
        with progress(f"Unpacking {path.name}", len(members)) as meter:
            for member in members:
                writer.add(member)
                meter.advance()


def _extract_tar(path: Path, writer: "_Writer", strip: str) -> None:
    size = path.stat().st_size
    if not writer.keep and not any(writer.folder.iterdir()):
        require_space(writer.folder, size, path.name)  # a tar has no list of sizes, but hardly unpacks to less
    with (
        path.open("rb") as file,
        closing(tar_members(file, path)) as members,
        progress(f"Unpacking {path.name}", size) as meter,
    ):
        for member in members:
            writer.add(member.without(strip))
            meter.advance(file.tell() - meter.done)


class _Writer:
    """Writes only plain files and folders, so no later member can be led outside through a link."""

    def __init__(self, archive: Path, folder: Path, keep: Keep | None) -> None:
        self.archive, self.folder, self.keep = archive, folder, keep
        self.sizes: dict[str, int] = {}
        self._links: dict[str, str] = {}
        self._room = 0

    def _wants(self, name: str) -> bool:
        return name not in ("", INDEX) and (not self.keep or self.keep(name))

    def lacks(self, member: Member) -> bool:
        """A file that a stopped command was writing is shorter than it should be. Of two namesakes the last wins."""
        if not self._wants(member.name):
            return False
        return member.name in self.sizes or _size(self.folder / member.name) != member.size

    def add(self, member: Member) -> None:
        if member.kind == "link":
            self._links[member.name] = member.target
        elif member.kind == "folder":
            if not self.keep:
                (self.folder / member.name).mkdir(parents=True, exist_ok=True)
        elif member.name not in ("", INDEX):
            if self.lacks(member):
                self._write(member)
            self.sizes[member.name] = member.size

    def _write(self, member: Member) -> None:
        self._room -= member.size
        if self._room < 0:
            self._room = require_space(self.folder, member.size, self.archive.name)
        target = self.folder / member.name
        if not target.parent.is_dir():
            target.parent.mkdir(parents=True)
        with member.open() as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)

    def copy_links(self) -> None:
        for name, target in self._links.items():
            if not self._wants(name):
                continue
            original = self.folder / target
            if target not in self.sizes or not original.is_file():
                raise UserError(
                    f"{self.archive} has a link {name!r} to {target!r}, which is not one of its files. "
                    "Unpack it yourself, and pass the folder."
                )
            self.add(Member(name, "file", self.sizes[target], partial(original.open, "rb")))
