"""Reading zip and tar archives as one stream of members, under names that cannot leave a folder."""

import lzma
import os
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

from dgcli.core import limits
from dgcli.core.errors import UserError

DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError)
"""What the readers raise on a cut or corrupt archive, besides an OSError without a number."""

_TAR_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\x00")


@dataclass(frozen=True)
class Member:
    name: str
    kind: Literal["file", "folder", "link"]
    size: int
    open: Callable[[], Any]
    target: str = ""
    """The member that a link points to."""

    def without(self, folder: str) -> "Member":
        """The same member, if `folder` were the top of the archive."""
        if not folder:
            return self
        name, target = (f"{path}/".removeprefix(f"{folder}/")[:-1] for path in (self.name, self.target))
        return replace(self, name=name, target=target)


def format_of(path: Path) -> Literal["zip", "tar"] | None:
    """Judged by the first bytes, since a download's name often says nothing."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if start.startswith(_TAR_STARTS) or start[257:262] == b"ustar" else None


def check_count(count: int, archive: Path) -> None:
    if count > limits.ARCHIVE_MEMBERS:
        raise UserError(
            f"{archive} holds more than the limit of {limits.ARCHIVE_MEMBERS:,} members. "
            "Unpack the part you need yourself, and pass that folder."
        )


def _outside(archive: Path, what: str) -> UserError:
    return UserError(f"{archive} is unsafe: {what} outside its folder. Get the archive from a source you trust.")


def _is_absolute(name: str) -> bool:
    return bool(re.match(r"/|[A-Za-z]:", name))


def _safe_name(raw: str, archive: Path) -> str:
    name = raw.replace("\\", "/")
    parts = [part for part in name.split("/") if part not in ("", ".")]
    # Windows drops trailing dots and spaces, and reads a colon as a drive or a stream.
    reinterpreted = os.name == "nt" and any(":" in part or not part.rstrip(". ") for part in parts)
    if _is_absolute(name) or ".." in parts or "\0" in name or reinterpreted:
        raise _outside(archive, f"its member {raw!r} would land")
    return "/".join(parts)


def _link(name: str, raw_target: str, base: str, archive: Path) -> Member:
    target = raw_target.replace("\\", "/")
    resolved = posixpath.normpath(posixpath.join(base, target))
    if _is_absolute(target) or resolved.split("/")[0] == "..":
        raise _outside(archive, f"its link {name!r} points to {raw_target!r},")
    return Member(name, "link", 0, bytes, resolved)


def _zip_name(info: zipfile.ZipInfo) -> str:
    # macOS and Info-ZIP write UTF-8 without setting the flag that says so.
    if not info.flag_bits & 0x800:
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode("utf-8")
    return info.filename


def zip_members(opened: zipfile.ZipFile, archive: Path) -> list[Member]:
    check_count(len(opened.infolist()), archive)
    members = []
    for info in opened.infolist():
        if info.flag_bits & 1:
            raise UserError(f"{archive} is protected by a password. Unpack it yourself, and pass the folder.")
        name = _safe_name(_zip_name(info), archive)
        if stat.S_ISLNK(info.external_attr >> 16):
            with opened.open(info) as file:
                target = file.read(4096).decode("utf-8", "replace")
            members.append(_link(name, target, posixpath.dirname(name), archive))
        elif info.filename.endswith(("/", "\\")):
            members.append(Member(name, "folder", 0, bytes))
        else:
            members.append(Member(name, "file", info.file_size, partial(opened.open, info)))
    return members


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a cut or corrupt header for the end of the archive, which would silently lose the rest."""

    @classmethod
    def fromtarfile(cls, opened: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(opened)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def tar_members(file: IO[bytes], archive: Path) -> Generator[Member, None, None]:
    """Each member can be opened only until the next is asked for."""
    with tarfile.open(fileobj=file, tarinfo=_StrictHeader, encoding="utf-8") as opened:
        for count, info in enumerate(iter(opened.next, None), 1):
            check_count(count, archive)
            opened.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            name = _safe_name(info.name, archive)
            if info.issym() or info.islnk():
                yield _link(name, info.linkname, posixpath.dirname(name) if info.issym() else "", archive)
            elif info.isdir():
                yield Member(name, "folder", 0, bytes)
            elif info.isfile():
                yield Member(name, "file", info.size, partial(opened.extractfile, info))
        while opened.fileobj and opened.fileobj.read(1 << 20):
            pass  # the compression's checksum is tested only at the very end
