"""Features kept by the content of their image, so that no image is computed twice, whichever dataset holds it.

A file is a series of records, and only ever grows at its end or is replaced whole. So it is read without a lock, and a
stop at any moment or later damage costs only the records that it touched.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from dgcli.core.files import locked, remove_partials, replacing
from dgcli.core.log import warn
from dgcli.core.ownership import cache_entry
from dgcli.core.space import require_space

Compute = Callable[[np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]]
"""From the samples that are missing to batches of them, each with its features."""


@dataclass(frozen=True)
class StoredRows:
    """Reads like an array with a row for each sample. A row that was not asked for is an IndexError."""

    values: np.ndarray
    positions: np.ndarray

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.values[self.positions[indices]]


class FeatureCache:
    def __init__(self, key: object, width: int, kind: str = "features", dtype: str = "<f4") -> None:
        self.path = cache_entry(kind, [key, width], ".features")
        self.record = np.dtype([("digest", "S16"), ("values", dtype, (width,)), ("checksum", "<u4")])

    def filled(self, digests: np.ndarray, needed: np.ndarray, compute: Compute) -> StoredRows:
        """The features of the samples in `needed`. `digests` has an entry for every sample."""
        wanted, first, repeats = np.unique(digests[needed], return_index=True, return_inverse=True)
        records = self._records()
        found = _find(records, wanted)
        if (found < 0).any():
            with self._locked():
                missing = np.sort(needed[first[_find(self._repaired(), wanted) < 0]])
                if len(missing):
                    self._require_space(len(missing))
                    for rows, features in compute(missing):
                        self._append(digests[rows], features)
                records = self._records()
                found = _find(records, wanted)
        positions = np.full(len(digests), len(records))
        positions[needed] = np.where(found < 0, len(records), found)[repeats]
        return StoredRows(records["values"], positions)

    @contextmanager
    def appending(self, count: int) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
        """For up to `count` records that are computed on the way to something else. It takes digests and values."""
        with self._locked():
            self._repaired()
            self._require_space(count)
            yield self._append

    def _locked(self) -> AbstractContextManager[object]:
        return locked(self.path.with_suffix(".lock"), f"the cache {self.path}", wait=True)

    def _require_space(self, count: int) -> None:
        require_space(self.path.parent, count * self.record.itemsize, f"The cache {self.path.name}")

    def _records(self) -> np.ndarray:
        try:
            with self.path.open("rb") as file:
                if count := file.seek(0, 2) // self.record.itemsize:
                    return np.asarray(np.memmap(file, self.record, "r", shape=count))
        except FileNotFoundError:
            pass
        return np.zeros(0, self.record)

    def _repaired(self) -> np.ndarray:
        remove_partials(self.path.parent, self.path.name)
        records = self._records()
        whole = np.flatnonzero(_are_whole(records, np.arange(len(records))))
        if not self.path.exists() or 0 < len(whole) * self.record.itemsize == self.path.stat().st_size:
            return records
        warn(f"The cache {self.path} is damaged; the damaged part is being rebuilt.")
        with replacing(self.path, durable=False) as scratch, scratch.open("wb") as file:
            file.writelines(records[position].tobytes() for position in whole)
            del records  # Windows does not replace a file that is mapped
        return self._records()

    def _append(self, digests: np.ndarray, features: np.ndarray) -> None:
        records = np.zeros(len(digests), self.record)
        records["digest"], records["values"] = digests, features
        records["checksum"] = _checksums(records, np.arange(len(records)))
        with self.path.open("ab") as file:
            file.write(records.tobytes())


def _find(records: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """The position of each digest's record, or -1 if it has none that is whole."""
    if not len(records):
        return np.full(len(digests), -1)
    stored = records["digest"].copy()
    order = np.argsort(stored)
    nearest = order[np.searchsorted(stored, digests, sorter=order).clip(max=len(order) - 1)]
    return np.where((stored[nearest] == digests) & _are_whole(records, nearest), nearest, -1)


def _are_whole(records: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return _checksums(records, positions) == records["checksum"][positions]


def _checksums(records: np.ndarray, positions: np.ndarray) -> np.ndarray:
    contents = records.view(np.uint8).reshape(len(records), records.itemsize)[:, :-4]
    return np.array([zlib.crc32(contents[position].data) for position in positions.tolist()], np.uint32)
