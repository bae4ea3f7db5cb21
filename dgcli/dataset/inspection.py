"""The pass that reads every image once: its hash, and unless skipped, whether it decodes."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dgcli.core.process import usable_cores
from dgcli.core.progress import progress
from dgcli.core.threads import in_threads
from dgcli.dataset.images import Unreadable, decode
from dgcli.dataset.manifest import Dataset

FILE = np.dtype([("size", "<i8"), ("modified", "<i8"), ("digest", "S16")])
"""What is kept about a file. The digest is the first half of its SHA-256."""

_BATCH = 64
_BLOCK = 1 << 20
_MOST_THREADS = 16


@dataclass
class Findings:
    files: np.ndarray
    contents: np.ndarray
    """A digest of each image's pixels, or of its bytes if it was not decoded."""
    unreadable: dict[int, str] = field(default_factory=dict)
    truncated: list[int] = field(default_factory=list)
    sizes: set[tuple[int, int]] = field(default_factory=set)


def describe_file(path: str) -> tuple[int, int, bytes]:
    """One `FILE` record. The time is taken first, so that an edit during the reading is noticed later."""
    status = os.stat(path)  # noqa: PTH116 (pathlib would double the time for small files)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not an ordinary file")
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(min(status.st_size + 1, _BLOCK)):
            digest.update(block)
    return status.st_size, status.st_mtime_ns, digest.digest()[:16]


def in_parallel(work: Callable[[int], None], indices: Sequence[int], label: str) -> None:
    """Reading, hashing and decoding release the interpreter's lock, and threads leave no process behind."""

    def run(batch: Sequence[int]) -> int:
        for index in batch:
            work(index)
        return len(batch)

    batches: Iterator[Sequence[int]] = (indices[start : start + _BATCH] for start in range(0, len(indices), _BATCH))
    with progress(label, len(indices)) as meter:
        for done in in_threads(run, batches, min(usable_cores(), _MOST_THREADS)):
            meter.advance(done)


def inspect(dataset: Dataset, *, verify: bool) -> Findings:
    count, root = len(dataset.samples), str(dataset.root)
    findings = Findings(np.zeros(count, FILE), np.zeros(count, "S16"))

    def examine(index: int) -> None:
        path = f"{root}/{dataset.samples.path[index]}"
        try:
            findings.files[index] = record = describe_file(path)
            findings.contents[index] = _decoded_digest(Path(path), index) if verify else record[2]
        except Unreadable as error:
            findings.unreadable[index] = error.reason
        except (OSError, ValueError) as error:
            findings.unreadable[index] = getattr(error, "strerror", None) or str(error)

    def _decoded_digest(path: Path, index: int) -> bytes:
        image, truncated = decode(path, dataset.decoding)
        if truncated:
            findings.truncated.append(index)
        if len(findings.sizes) < 2:
            findings.sizes.add(image.size)
        digest = hashlib.sha256(repr(image.size).encode())
        digest.update(image.tobytes())
        return digest.digest()[:16]

    in_parallel(examine, range(count), "Checking images" if verify else "Hashing images")
    return findings
