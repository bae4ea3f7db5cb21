"""An HDF5 cache of one row per item, filled piece by piece.

The file's layout is fixed when it is made. Pieces are then written straight to their place, each followed by its
checksum, so a stop at any moment or later damage costs only the pieces it touched.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dgcli.core.files import locked, remove_partials, replacing
from dgcli.core.log import warn
from dgcli.core.ownership import cache_entry
from dgcli.core.progress import progress
from dgcli.core.space import require_space
from dgcli.core.threads import in_threads
from dgcli.dataset.manifest import Dataset

Compute = Callable[[np.ndarray], np.ndarray]

PIECE_IMAGES = 32
_HEADER_BYTES = 8192
_WRITTEN = 1 << 32


def image_pieces(dataset: Dataset) -> list[np.ndarray]:
    """Fixed batches that never mix domains or splits, so that a run computes only what it needs."""
    cells: dict[tuple[int, str], list[int]] = {}
    splits = dataset.samples.split or [""] * len(dataset.samples)
    for index, cell in enumerate(zip(dataset.samples.domain, splits, strict=True)):
        cells.setdefault(cell, []).append(index)
    return [piece for rows in cells.values() for piece in in_batches(np.asarray(rows), PIECE_IMAGES)]


def in_batches(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


class RowCache:
    def __init__(self, kind: str, key: Any, pieces: Sequence[np.ndarray], row: tuple[int, ...], dtype: type) -> None:
        self.pieces = pieces
        self.shape = (sum(map(len, pieces)), *row)
        self.dtype: np.dtype = np.dtype(dtype)
        self.row_bytes = int(np.prod(row)) * self.dtype.itemsize
        self.path = cache_entry(kind, [key, self.shape], ".h5")

    def filled(self, needed: np.ndarray, compute: Compute, label: str, threads: int = 1) -> np.ndarray:
        """All rows, memory-mapped. Those in `needed` are sure to be right. Each thread computes whole pieces."""
        wanted = np.zeros(self.shape[0], bool)
        wanted[needed] = True
        with locked(self.path.with_suffix(".lock"), f"the cache {self.path}", wait=True):
            values_at, sums_at = self._open()
            values = np.memmap(self.path, self.dtype, "r", values_at, self.shape)
            sums = np.fromfile(self.path, "<u8", len(self.pieces), offset=sums_at)
            stale = [
                number
                for number, piece in enumerate(self.pieces)
                if wanted[piece].any() and (not sums[number] or sums[number] != _checksum(values[piece]))
            ]
            if sums[stale].any():
                warn(f"The cache {self.path} is damaged; the damaged part is being rebuilt.")
            if stale:
                pieces = [self.pieces[number] for number in stale]
                results = in_threads(compute, pieces, threads) if threads > 1 else map(compute, pieces)
                self._fill(stale, results, label, values_at, sums_at)
                values = np.memmap(self.path, self.dtype, "r", values_at, self.shape)
        return values

    def _fill(self, stale: list[int], results: Iterable[np.ndarray], label: str, values_at: int, sums_at: int) -> None:
        rows = sum(len(self.pieces[number]) for number in stale)
        require_space(self.path.parent, rows * self.row_bytes, f"The cache {self.path.name}")
        # Ordinary writes, because a full disk kills a process that writes through a memory map.
        with self.path.open("rb+") as file, progress(label, rows) as meter:
            for number, result in zip(stale, results, strict=True):
                piece = self.pieces[number]
                computed = np.ascontiguousarray(result, self.dtype)
                for index, row in zip(piece.tolist(), computed, strict=True):
                    file.seek(values_at + index * self.row_bytes)
                    file.write(row.tobytes())
                file.seek(sums_at + 8 * number)
                file.write(_checksum(computed).to_bytes(8, "little"))
                file.flush()
                meter.advance(len(piece))

    def _open(self) -> tuple[int, int]:
        if self.path.exists():
            try:
                return self._offsets()
            except Exception:  # h5py reports damage through many kinds of error
                warn(f"The cache {self.path} is damaged, and is being rebuilt.")
        remove_partials(self.path.parent, self.path.name)
        with replacing(self.path, durable=False) as scratch:
            self._create(scratch)
        return self._offsets()

    def _create(self, path: Path) -> None:
        # A rehearsal, because HDF5 cannot close a file on a full disk, and hides the cause.
        with path.open("wb") as trial:
            trial.write(bytes(_HEADER_BYTES + 8 * len(self.pieces)))
            trial.truncate(trial.tell() + self.shape[0] * self.row_bytes)
        early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        early.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        with h5py.File(path, "w", locking=False) as file:
            file.create_dataset("checksums", data=np.zeros(len(self.pieces), "<u8"))
            file.create_dataset("values", self.shape, self.dtype, dcpl=early)

    def _offsets(self) -> tuple[int, int]:
        with h5py.File(self.path, "r", locking=False) as file:
            values_at, sums_at = file["values"].id.get_offset(), file["checksums"].id.get_offset()
        sums_end, values_end = sums_at + 8 * len(self.pieces), values_at + self.shape[0] * self.row_bytes
        overlap = sums_at < values_end and values_at < sums_end
        if overlap or max(sums_end, values_end) > self.path.stat().st_size:
            raise ValueError("the layout is not the one that was written")
        return values_at, sums_at


def _checksum(rows: np.ndarray) -> int:
    return _WRITTEN | zlib.crc32(np.ascontiguousarray(rows).data)
