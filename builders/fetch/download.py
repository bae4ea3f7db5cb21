"""Verified files in the cache, from the first address that works."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from dgcli.core.documents import Format
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.files import digest_of, locked, remove_partials
from dgcli.core.log import say, warn
from dgcli.core.paths import cache_dir
from dgcli.core.progress import progress

_RECEIPT = Format("dgcli-download", 1, "Delete it.")
_RECEIPT_NAME = ".receipt.json"


@dataclass(frozen=True)
class Source:
    """One file, and the addresses that hold it. A Google Drive file is `drive:ID`."""

    name: str
    urls: tuple[str, ...]
    size: int | None = None
    sha256: str | None = None
    md5: str | None = None
    git_blob: str | None = None
    from_user: bool = False
    """The addresses came from --url. Such a copy may be packed anew, so other checksums only earn a warning."""

    def expected(self) -> dict[str, int | str]:
        known = {"size": self.size, "sha256": self.sha256, "md5": self.md5, "git_blob": self.git_blob}
        return {key: value for key, value in known.items() if value is not None}


def with_urls(sources: Sequence[Source], urls: Sequence[str]) -> list[Source]:
    """Apply --url: the address of a lone file, or the base address under which each of several has its name."""
    if not urls:
        return list(sources)
    for url in urls:
        _check_address(url, several=len(sources) > 1)
    return [
        replace(source, urls=tuple(_address_of(source, url, len(sources) > 1) for url in urls), from_user=True)
        for source in sources
    ]


def _check_address(url: str, several: bool) -> None:
    try:
        parts = urlsplit(url)
        valid = (parts.scheme in ("http", "https") and parts.hostname) or (parts.scheme == "drive" and parts.path)
    except ValueError:
        valid = False
    if not valid:
        raise UserError(f"--url {url!r} is not an http://, https:// or drive:ID address. For a local copy, use --from.")
    if parts.fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", parts.fragment):
        raise UserError(f"--url ends in #{parts.fragment}. Only #sha256= and 64 hexadecimal digits can go there.")
    if several and (parts.fragment or parts.scheme == "drive"):
        raise UserError(
            f"--url {_shown(url)} names one file, and this dataset has several. Give the address of their folder."
        )


def _address_of(source: Source, url: str, several: bool) -> str:
    parts = urlsplit(url)
    if not several and (parts.path.strip("/") or parts.query):
        return url  # even with a last slash, as CodaLab's addresses have
    return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(source.name)}").geturl()


def _shown(url: str) -> str:
    """Without the password or signature, which must reach neither logs nor manifests."""
    parts = urlsplit(url)
    query = parts.query if parts.scheme == "drive" or parts.hostname == "drive.google.com" else ""
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()


def downloads_dir() -> Path:
    return cache_dir() / "downloads"


def _cache_path(source: Source) -> Path:
    # A published checksum names the content, so a release that adds a mirror downloads nothing again.
    pinned = not source.from_user and (source.sha256 or source.md5 or source.git_blob)
    urls = source.urls if source.from_user else list(dict.fromkeys(url.split("?resourcekey")[0] for url in source.urls))
    return downloads_dir() / digest_of([source.name, pinned or urls])[:16] / Path(source.name).name


def is_cached(source: Source) -> bool:
    return _cache_path(source).exists()


def fetch(source: Source, remedy: str = "--from") -> Path:
    """The file in the cache, downloaded if need be. `remedy` is the flag that takes a local copy."""
    path = _cache_path(source)
    with locked(path.parent / ".lock", f"the download of {source.name}", wait=True):
        if not _is_intact(path):
            _download(source, path, remedy)
        if source.from_user and (difference := _difference(source.expected(), _receipt(path))):
            warn(f"This {source.name} is not the published file: {difference}. Continuing, since --url chose it.")
    return path


def origin(path: Path) -> dict[str, Any]:
    """Where a file or folder came from, for a manifest."""
    if not path.absolute().is_relative_to(downloads_dir().absolute()) or not (receipt := _receipt(path)):
        return {"path": str(path.absolute())}
    return {"name": path.name, **{key: receipt[key] for key in ("url", "size", "sha256")}}


def _receipt(path: Path) -> dict[str, Any]:
    try:
        return _RECEIPT.read(path.with_name(_RECEIPT_NAME))
    except UserError:
        return {}  # only a cache: the file is downloaded again


def _is_intact(path: Path) -> bool:
    receipt = _receipt(path)
    if not receipt or not path.is_file():
        return False
    status = path.stat()
    if (status.st_size, status.st_mtime_ns) == (receipt["size"], receipt["modified"]):
        return True
    if _measure(path, path.name, {})["sha256"] == receipt["sha256"]:
        return True
    warn(f"{path} has changed since it was downloaded. Downloading it again.")
    return False


def _download(source: Source, path: Path, remedy: str) -> None:
    from builders.fetch.transfer import Failure, RetryPolicy, transfer

    policy, causes = RetryPolicy.from_environment(), []
    path.unlink(missing_ok=True)
    remove_partials(path.parent)
    for url in source.urls:
        say(f"Downloading {source.name} from {_shown(url)}")
        partial = path.with_name(f".{digest_of(url)[:12]}.part")
        try:
            resumed = partial.exists()
            transfer(url, partial, source.name, source.size, policy)
            difference = _accept(source, url, partial, path)
            if difference and resumed:  # the damage may lie in the part that an earlier command left
                transfer(url, partial, source.name, source.size, policy)
                difference = _accept(source, url, partial, path)
            if not difference:
                return
            causes.append(f"{_shown(url)}: the file failed its checksum ({difference})")
        except Failure as failure:
            causes.append(f"{_shown(url)}: {failure}")
        if url != source.urls[-1]:
            warn(f"{causes[-1]}. Trying the next address.")
    listed = "".join(f"\n  {cause}" for cause in causes)
    raise (UserError if source.from_user else DgcliError)(
        f"Could not download {source.name}.{listed}\n"
        f"Run the same command to try again from where it stopped, or get the file another way and pass it with "
        f"{remedy}."
    )


def _accept(source: Source, url: str, partial: Path, path: Path) -> str:
    """Give a complete download its name if it is the right file. If not, delete it and say how it differs."""
    required = {} if source.from_user else source.expected()
    if pin := urlsplit(url).fragment.partition("sha256=")[2]:
        required["sha256"] = pin.lower()
    measured = _measure(partial, source.name, source.expected())
    if difference := _difference(required, measured):
        partial.unlink()
        return difference
    receipt = {"url": _shown(url), "modified": partial.stat().st_mtime_ns, **measured}
    _RECEIPT.write(path.with_name(_RECEIPT_NAME), receipt)
    partial.replace(path)
    for leftover in (*path.parent.glob(".*.part"), *path.parent.glob(".*.version")):
        leftover.unlink()
    return ""


def _measure(path: Path, name: str, wanted: dict[str, int | str]) -> dict[str, int | str]:
    size = path.stat().st_size
    hashes = {"sha256": hashlib.sha256()}
    if "md5" in wanted:
        hashes["md5"] = hashlib.md5(usedforsecurity=False)
    if "git_blob" in wanted:
        hashes["git_blob"] = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    with path.open("rb") as file, progress(f"Checking {name}", size) as meter:
        while block := file.read(1 << 20):
            for running in hashes.values():
                running.update(block)
            meter.advance(len(block))
    return {"size": size, **{key: running.hexdigest() for key, running in hashes.items()}}


def _difference(expected: dict[str, int | str], measured: dict[str, Any]) -> str:
    for key, value in expected.items():
        if measured.get(key, value) != value:
            return f"its {key.replace('_', ' ')} is {measured[key]}, where {value} was expected"
    return ""
