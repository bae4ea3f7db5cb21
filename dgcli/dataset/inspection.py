"""The pass that reads every image once: its hash, and unless skipped, whether it decodes."""

import hashlib
import os
import stat
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from dgcli.core.process import usable_cores
from dgcli.core.progress import progress
from dgcli.core.threads import in_threads
from dgcli.dataset.faultless import Faultless, FaultlessImages
from dgcli.dataset.images import Unreadable, decode, may_exceed_eight_bits
from dgcli.dataset.intensity import LEAST_CONTRAST, Extent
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
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    extents: dict[int, Extent] = field(default_factory=dict)
    """Of the images with more than 8 bits, which are decoded in any case, since they decide the dataset's scale."""
    no_contrast: list[int] = field(default_factory=list)
    more_pages: list[int] = field(default_factory=list)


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


def is_blank(image: Image.Image) -> bool:
    """Whether no channel has contrast. A sample of the pixels settles it for nearly every image."""
    views = (image.resize((8, 8), Image.Resampling.NEAREST), image)
    return all(np.ptp(pixels.getextrema(), axis=1).max() < LEAST_CONTRAST for pixels in views)


def inspect(dataset: Dataset, *, verify: bool) -> Findings:
    """An image that an earlier `prepare` found faultless is not decoded again, wherever it lies now."""
    cache = FaultlessImages(dataset.decoding) if verify else None
    count, root = len(dataset.samples), str(dataset.root)
    findings = Findings(np.zeros(count, FILE), np.zeros(count, "S16"))
    faithful, counting = dataset.decoding == "faithful", threading.Lock()

    def examine(index: int) -> None:
        path = f"{root}/{dataset.samples.path[index]}"
        try:
            findings.files[index] = record = describe_file(path)
            findings.contents[index] = record[2]
            if cache and (known := cache.get(record[2])):
                findings.contents[index] = known.pixels
                with counting:
                    findings.sizes[known.size] += 1
            elif cache:
                examine_pixels(Path(path), index, cache, record[2])
            elif faithful and may_exceed_eight_bits(path):
                with suppress(Unreadable):
                    if extent := decode(Path(path), "faithful").extent:
                        findings.extents[index] = extent
        except Unreadable as error:
            findings.unreadable[index] = error.reason
        except (OSError, ValueError) as error:
            findings.unreadable[index] = getattr(error, "strerror", None) or str(error)

    def examine_pixels(path: Path, index: int, cache: FaultlessImages, file_digest: bytes) -> None:
        image, truncated, extent, more_pages = decode(path, dataset.decoding)
        with counting:
            findings.sizes[image.size] += 1
        if truncated:
            findings.truncated.append(index)
        if more_pages:
            findings.more_pages.append(index)
        if extent:  # its pixels depend on a scale that is not chosen yet
            findings.extents[index] = extent
            return
        if blank := faithful and is_blank(image):
            findings.no_contrast.append(index)
        digest = hashlib.sha256(repr(image.size).encode())
        digest.update(image.tobytes())
        findings.contents[index] = pixels = digest.digest()[:16]
        if not (truncated or more_pages or blank) and describe_file(str(path))[2] == file_digest:
            cache.add(file_digest, Faultless(pixels, image.size))

    try:
        in_parallel(examine, range(count), "Checking images" if verify else "Hashing images")
    finally:
        if cache:
            cache.save()
    return findings
