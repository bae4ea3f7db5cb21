"""Moving one address into one file, across cut connections and stopped commands."""

import html
import itertools
import math
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import requests
import urllib3

from dgcli.core.errors import UserError
from dgcli.core.files import write_text
from dgcli.core.log import say
from dgcli.core.progress import long_work
from dgcli.core.space import require_space

DRIVE = "https://drive.google.com/uc"
_CHUNK = 1 << 16
_LONGEST_WAIT = 120.0
_TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}


@dataclass(frozen=True)
class RetryPolicy:
    timeout: float
    """Seconds of silence after which a connection counts as stalled."""
    retries: int
    """Further attempts in a row that bring no new byte."""
    backoff: float
    """Seconds before the first retry; each later one waits twice as long."""

    @classmethod
    def from_environment(cls) -> "RetryPolicy":
        return cls(
            timeout=_setting("DGCLI_DOWNLOAD_TIMEOUT", 60, least=0.001),
            retries=int(_setting("DGCLI_DOWNLOAD_RETRIES", 4, least=0)),
            backoff=_setting("DGCLI_DOWNLOAD_BACKOFF", 1, least=0),
        )


def _setting(variable: str, default: float, least: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= 1e6:
        raise UserError(f"{variable} is {text!r}. Set it to a number from {least:g} to 1000000, or unset it.")
    return value


class Failure(Exception):
    """Why an address failed. `transient` says that another attempt may go better, `busy` that it should wait."""

    def __init__(self, cause: str, *, transient: bool = False, busy: bool = False, wait: float = 0) -> None:
        super().__init__(cause)
        self.transient, self.busy, self.wait = transient, busy, wait


def transfer(url: str, partial: Path, name: str, size: int | None, policy: RetryPolicy) -> None:
    """Complete `partial` from `url`, or raise Failure. What arrived stays there for the next call."""
    furthest, failures, resume = _length(partial), 0, True
    while True:
        asks_for_range = resume and _length(partial) > 0
        try:
            return _attempt(url, partial, name, size, policy.timeout, resume=resume)
        except Failure as failure:
            # A 50 GB file may be cut many times, so only attempts that gain nothing use up the retries.
            failures = 1 if _length(partial) > furthest else failures + 1
            gained, furthest = _length(partial) > furthest, max(furthest, _length(partial))
            resume = failure.transient and failures <= policy.retries and failure.wait <= _LONGEST_WAIT
            if resume:
                wait = max(failure.wait, min(policy.backoff * 2 ** min(failures - 1, 20), _LONGEST_WAIT))
                say(f"{name}: {failure}. Trying again in {wait:g} s")
                time.sleep(wait)
            elif asks_for_range and not gained and not failure.busy:
                # The part stays until the server does send the whole file.
                say(f"{name}: {failure}, when asked for the rest. Asking for the whole file")
            else:
                raise


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _attempt(url: str, partial: Path, name: str, size: int | None, timeout: float, *, resume: bool) -> None:
    version_file = partial.with_suffix(".version")
    version = version_file.read_text(encoding="utf-8", errors="replace") if version_file.exists() else None
    offset = _length(partial) if resume and version is not None else 0
    headers = {"Accept-Encoding": "identity"}  # ranges must count the bytes that are on the disk
    if offset:
        headers["Range"] = f"bytes={offset}-"
    try:
        with requests.Session() as session:
            response, chunks = _open(session, url, headers, timeout)
            with response:
                start, total = _extent(response)
                if response.status_code == 416 and total == offset:
                    return
                if response.status_code != 200 and (start != offset or _version(response) != (version or "")):
                    partial.unlink(missing_ok=True)
                    raise Failure("the server's file no longer continues the part that was downloaded", transient=True)
                if not start:
                    partial.unlink(missing_ok=True)
                    write_text(version_file, _version(response))
                require_space(partial.parent, (total or size or 0) - (start or 0), name)
                _receive(chunks, partial, name, total)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _explain(error, timeout) from None


def _version(response: requests.Response) -> str:
    """What tells this file from a later one at the same address."""
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""


def _extent(response: requests.Response) -> tuple[int | None, int | None]:
    """Where the body starts in the file, and the file's whole length."""
    if response.status_code == 200:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else None
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)", response.headers.get("Content-Range", ""))
    start, total = match.groups() if match else (None, None)
    return int(start) if start else None, int(total) if total else None


def _receive(chunks: Iterator[bytes], partial: Path, name: str, total: int | None) -> None:
    with partial.open("ab") as file, long_work(f"Downloading {name}", "byte", total, file.tell()) as meter:
        for chunk in chunks:
            file.write(chunk)
            meter.advance(len(chunk))
        file.flush()
        os.fsync(file.fileno())
    if total is not None and meter.done < total:
        raise Failure("the connection was cut before the end of the file", transient=True)
    if not meter.done:
        raise Failure("the server sent an empty file")


def _drive_address(url: str) -> str | None:
    """The download address for `drive:ID`, or for a link copied from Google Drive."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    if parts.scheme == "drive":
        query["id"] = parts.path
    elif parts.hostname != "drive.google.com":
        return None
    elif shared := re.search(r"/file/d/([^/]+)", parts.path):
        query["id"] = shared[1]
    kept = {key: value for key, value in sorted(query.items()) if key in ("id", "resourcekey")}
    return f"{DRIVE}?{urlencode(kept)}"


def _open(
    session: requests.Session, url: str, headers: dict[str, str], timeout: float
) -> tuple[requests.Response, Iterator[bytes]]:
    """A response that holds the file itself. Google Drive first shows pages that ask for confirmation."""
    drive = _drive_address(url)
    address = drive or url
    for _ in range(3):
        response = session.get(address, headers=headers, stream=True, timeout=timeout)
        if response.status_code == 416 and "Range" in headers:
            return response, iter(())
        _check_status(response)
        chunks = response.raw.stream(_CHUNK, decode_content=False)
        first = next(chunks, b"")
        if response.status_code == 206 or not _is_page(first, response):
            return response, itertools.chain([first], chunks)
        page = b"".join([first, *itertools.islice(chunks, 32)]).decode("utf-8", "replace")
        response.close()
        if not drive:
            break
        address = _confirmed(page)
    raise Failure(f"the server sent a web page{_title(page)} in place of the file")


def _check_status(response: requests.Response) -> None:
    status = response.status_code
    if status in (200, 206):
        return
    response.close()
    asked = response.headers.get("Retry-After", "")
    wait = int(asked) if asked.isdecimal() else 0
    cause = f"the server answered {status} {response.reason}" + (f" and asks for a wait of {wait} s" if wait else "")
    raise Failure(cause, transient=status in _TRANSIENT_STATUSES, busy=status in (429, 503), wait=wait)


def _is_page(start: bytes, response: requests.Response) -> bool:
    """Judged by the content too, since servers mislabel both pages and archives."""
    text = start[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    labelled = "html" in response.headers.get("Content-Type", "")
    return text.startswith(b"<") and (labelled or b"<html" in text or b"<!doctype html" in text)


def _title(page: str) -> str:
    match = re.search(r"<title[^<>]*>([^<]{1,200})", page, re.IGNORECASE)
    return f" titled {' '.join(html.unescape(match[1]).split())!r}" if match else ""


def _confirmed(page: str) -> str:
    from gdown.download import get_url_from_gdrive_confirmation
    from gdown.exceptions import FileURLRetrievalError

    try:
        return str(get_url_from_gdrive_confirmation(page))
    except FileURLRetrievalError as error:
        raise Failure(f"Google Drive sent a web page{_title(page)} in place of the file: {error}".rstrip(".")) from None


def _explain(error: Exception, timeout: float) -> Failure:
    if isinstance(error, requests.Timeout | urllib3.exceptions.TimeoutError):
        return Failure(f"the server stalled: nothing came for {timeout:g} s", transient=True)
    if isinstance(error, urllib3.exceptions.ProtocolError | urllib3.exceptions.SSLError):
        return Failure("the connection was cut before the end of the file", transient=True)
    root: BaseException = error
    while deeper := root.__cause__ or root.__context__:
        root = deeper
    reason = getattr(root, "strerror", None) or str(root)
    if isinstance(error, requests.exceptions.SSLError):
        return Failure(f"no secure connection could be made ({reason})")
    if isinstance(error, requests.ConnectionError):
        whom = "proxy" if isinstance(error, requests.exceptions.ProxyError) else "server"
        return Failure(f"the {whom} could not be reached ({reason})", transient=True)
    return Failure(f"the request failed ({reason})")
