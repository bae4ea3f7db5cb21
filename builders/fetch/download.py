"""Downloads files into the cache, from the first address that works, and verifies their checksums."""

import hashlib
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from builders.fetch.ledger import set_aside
from dgcli.core.cache import DOWNLOADS
from dgcli.core.documents import Format
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.extras import require_extra
from dgcli.core.files import digest_of, locked, remove_partials
from dgcli.core.log import say, warn
from dgcli.core.progress import progress

# A receipt lies beside each finished download. It records the address, size, modification time and checksums.
_RECEIPT_FORMAT = Format("dgcli-download", 1, "Delete it.")
_RECEIPT_NAME = ".receipt.json"

Checksums = dict[str, int | str]
"""Any of a file's `size`, `sha256`, `md5` and `git_blob`."""


@dataclass(frozen=True)
class Source:
    """A file to download, its addresses and its published checksums. A Google Drive address is `drive:ID`."""

    name: str
    urls: tuple[str, ...]
    size: int | None = None
    sha256: str | None = None
    md5: str | None = None
    git_blob: str | None = None
    from_user: bool = False
    """Whether the addresses came from --url. Such a copy may be repacked, so a wrong checksum is only a warning."""

    def checksums(self) -> Checksums:
        published = {"size": self.size, "sha256": self.sha256, "md5": self.md5, "git_blob": self.git_blob}
        return {key: value for key, value in published.items() if value is not None}


def fetch(source: Source, remedy: str = "--from") -> Path:
    """Returns the file's path in the cache, and downloads it first if it is missing or damaged.

    Args:
        source: The file to download.
        remedy: The flag that takes a local copy, which the error suggests if every address fails.
    """
    if source.name.endswith(".parquet"):
        require_extra("parquet", f"The download {source.name}")
    path = _cache_path(source)
    with locked(path.parent / ".lock", f"the download of {source.name}", wait=True):
        if not _is_intact(path):
            _download(source, path, remedy)
        if source.from_user:
            mismatch = _describe_mismatch(source.checksums(), _read_receipt(path))
            if mismatch:
                warn(f"This {source.name} is not the published file: {mismatch}. Continuing, since --url chose it.")
    return path


def is_cached(source: Source) -> bool:
    return _cache_path(source).exists()


def is_published_file(path: Path, source: Source) -> bool:
    """Returns whether a file of any name has the size and the checksums that were published for `source`."""
    if path.stat().st_size != source.size:
        return False
    return not _describe_mismatch(source.checksums(), _compute_checksums(path, path.name, also=source.checksums()))


def origin(path: Path) -> dict[str, Any]:
    """Describes where a file or folder came from, for a manifest: a download's address, or else its path."""
    in_cache = path.absolute().is_relative_to(DOWNLOADS.folder.absolute())
    receipt = _read_receipt(path) if in_cache else {}
    if not receipt:
        return {"path": str(path.absolute())}
    return {"name": path.name, "url": receipt["url"], "size": receipt["size"], "sha256": receipt["sha256"]}


def with_urls(sources: Sequence[Source], urls: Sequence[str]) -> list[Source]:
    """Returns the sources with the addresses from --url in place of their own.

    For a dataset of one file, each URL is that file's address. For one of several, it is the address of their folder.
    """
    if not urls:
        return list(sources)
    several_files = len(sources) > 1
    for url in urls:
        _check_url(url, several_files)
    return [
        replace(source, urls=tuple(_file_url(url, source.name, several_files) for url in urls), from_user=True)
        for source in sources
    ]


def _is_valid_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    if parts.scheme == "drive":
        return bool(parts.path)
    return parts.scheme in ("http", "https") and bool(parts.hostname)


def _check_url(url: str, several_files: bool) -> None:
    if not _is_valid_url(url):
        raise UserError(f"--url {url!r} is not an http://, https:// or drive:ID address. For a local copy, use --from.")
    parts = urlsplit(url)
    if parts.fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", parts.fragment):
        raise UserError(f"--url ends in #{parts.fragment}. Only #sha256= and 64 hexadecimal digits can go there.")
    if several_files and (parts.fragment or parts.scheme == "drive"):
        raise UserError(
            f"--url {_redact(url)} names one file, and this dataset has several. Give the address of their folder."
        )


def _file_url(url: str, name: str, several_files: bool) -> str:
    """Appends the file's name to `url` if that is the address of a folder, or only a host."""
    parts = urlsplit(url)
    if not several_files and (parts.path.strip("/") or parts.query):
        return url  # even with a trailing slash, as CodaLab's addresses have
    return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name)}").geturl()


def _redact(url: str) -> str:
    """Removes a URL's password and signature, which must reach neither logs nor manifests."""
    parts = urlsplit(url)
    is_drive = parts.scheme == "drive" or parts.hostname == "drive.google.com"
    host = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=host, query=parts.query if is_drive else "", fragment="").geturl()


def _cache_path(source: Source) -> Path:
    key: str | Sequence[str]
    if source.from_user:
        key = source.urls
    else:
        # A published checksum names the content, so a release that adds a mirror downloads nothing again.
        checksum = source.sha256 or source.md5 or source.git_blob
        # Drive addresses that differ only in their resource key are one file.
        distinct_urls = dict.fromkeys(url.split("?resourcekey")[0] for url in source.urls)
        key = checksum or list(distinct_urls)
    return DOWNLOADS.folder / digest_of([source.name, key])[:16] / Path(source.name).name


def _read_receipt(path: Path) -> dict[str, Any]:
    try:
        return _RECEIPT_FORMAT.read(path.with_name(_RECEIPT_NAME))
    except UserError:
        return {}  # absent or damaged: the file is downloaded again


def _is_intact(path: Path) -> bool:
    """Returns whether a cached file matches its receipt. It is hashed only if its size or time has changed."""
    receipt = _read_receipt(path)
    if not receipt or not path.is_file():
        return False
    status = path.stat()
    if status.st_size == receipt["size"] and status.st_mtime_ns == receipt["modified"]:
        return True
    return _compute_checksums(path, path.name)["sha256"] == receipt["sha256"]


def _download(source: Source, path: Path, remedy: str) -> None:
    """Tries each address in turn. If all fail, the error lists every cause."""
    from builders.fetch.transfer import RetryPolicy, TransferError, transfer  # imports requests, which is slow

    policy = RetryPolicy.from_environment()
    if path.is_file():
        set_aside(path)
    remove_partials(path.parent)
    causes = []
    for url in source.urls:
        say(f"Downloading {source.name} from {_redact(url)}")
        partial = path.with_name(f".{digest_of(url)[:12]}.part")
        # If a resumed download fails its checksum, the part from an earlier command may be at fault: start afresh.
        attempts = 2 if partial.exists() else 1
        try:
            for _ in range(attempts):
                transfer(url, partial, source.name, source.size, policy)
                mismatch = _verify_and_store(source, url, partial, path)
                if not mismatch:
                    return
            causes.append(f"{_redact(url)}: the file failed its checksum ({mismatch})")
        except TransferError as error:
            causes.append(f"{_redact(url)}: {error}")
        if url != source.urls[-1]:
            warn(f"{causes[-1]}. Trying the next address.")
    cause_lines = "".join(f"\n  {cause}" for cause in causes)
    error_type = UserError if source.from_user else DgcliError
    raise error_type(
        f"Could not download {source.name}.{cause_lines}\n"
        f"Run the same command to try again from where it stopped, or get the file another way and pass it with "
        f"{remedy}."
    )


def _verify_and_store(source: Source, url: str, partial: Path, path: Path) -> str:
    """Moves a complete download to `path` and returns "". If a checksum is wrong, deletes it and returns which."""
    required = {} if source.from_user else source.checksums()
    pinned_sha256 = urlsplit(url).fragment.partition("sha256=")[2]
    if pinned_sha256:
        required["sha256"] = pinned_sha256.lower()
    actual = _compute_checksums(partial, source.name, also=source.checksums())
    mismatch = _describe_mismatch(required, actual)
    if mismatch:
        partial.unlink()
        return mismatch
    receipt = {"url": _redact(url), "modified": partial.stat().st_mtime_ns, **actual}
    _RECEIPT_FORMAT.write(path.with_name(_RECEIPT_NAME), receipt)
    partial.replace(path)
    for leftover in (*path.parent.glob(".*.part"), *path.parent.glob(".*.version")):
        leftover.unlink()
    return ""


def _compute_checksums(path: Path, name: str, also: Container[str] = ()) -> Checksums:
    """Returns a file's size, its SHA-256 and the checksums named in `also`, from one pass over it."""
    size = path.stat().st_size
    hashers = {"sha256": hashlib.sha256()}
    if "md5" in also:
        hashers["md5"] = hashlib.md5(usedforsecurity=False)
    if "git_blob" in also:
        hashers["git_blob"] = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    with path.open("rb") as file, progress(f"Checking {name}", size) as meter:
        while chunk := file.read(1 << 20):
            for hasher in hashers.values():
                hasher.update(chunk)
            meter.advance(len(chunk))
    return {"size": size, **{key: hasher.hexdigest() for key, hasher in hashers.items()}}


def _describe_mismatch(expected: Checksums, actual: Checksums) -> str:
    """Describes the first checksum that differs, or returns "" if none does."""
    for key, value in expected.items():
        if key in actual and actual[key] != value:
            return f"its {key.replace('_', ' ')} is {actual[key]}, where {value} was expected"
    return ""
