"""Reading MNIST in the forms that it is published in: IDX files, Keras's archive of arrays, and Parquet."""

import gzip
import hashlib
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dgcli.core.errors import UserError

SIDE = 28

_UNSIGNED_BYTES = b"\0\0\x08"
_MOST_DIGITS = 1_000_000
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, struct.error, zipfile.BadZipFile)


@dataclass(frozen=True)
class Digits:
    images: np.ndarray
    """N x 28 x 28 bytes."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def digest(self) -> str:
        return hashlib.sha256(self.images.tobytes() + self.labels.tobytes()).hexdigest()


def pooled(parts: Sequence[Digits]) -> Digits:
    """Sorted by their pixels, so that every copy of the same digits gives the same dataset."""
    images, labels = np.concatenate([p.images for p in parts]), np.concatenate([p.labels for p in parts])
    order = sorted(range(len(labels)), key=lambda row: (images[row].tobytes(), labels[row]))
    return Digits(images[order], labels[order])


def read_idx(images: Path, labels: Path) -> Digits:
    return _checked(_idx_array(images), _idx_array(labels), f"{images} and {labels.name}")


def _idx_array(path: Path) -> np.ndarray:
    with path.open("rb") as raw:
        # By content, since browsers unpack these files and keep the name.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            start = file.read(4)
            if start[:3] != _UNSIGNED_BYTES or start[3:] not in (b"\x01", b"\x03"):
                raise ValueError("it does not begin as an IDX file of images or labels does")
            shape = struct.unpack(f">{start[3]}I", file.read(4 * start[3]))
            if (size := math.prod(shape)) > _MOST_DIGITS * SIDE**2:
                raise ValueError(f"it announces more than {_MOST_DIGITS:,} digits")
            if len(content := file.read(size + 1)) != size:
                raise ValueError(f"it does not hold the {size:,} bytes that it announces")
        except _DAMAGE as error:
            raise _damaged(path, error) from None
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_npz(path: Path) -> list[Digits]:
    if not zipfile.is_zipfile(path):
        raise _damaged(path, "it is not a whole NumPy archive")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            pairs = [(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test")]
    except KeyError:
        raise UserError(f"{path} lacks x_train, y_train, x_test or y_test. Give --from Keras's mnist.npz.") from None
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    return [_checked(images, labels, str(path)) for images, labels in pairs]


def read_parquet(path: Path) -> Digits:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
        cells, labels = table["image"].to_pylist(), table["label"].to_numpy()
        images = np.stack([np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("L")) for cell in cells])
    except (KeyError, TypeError):
        raise UserError(f"{path} lacks the columns image and label. Give --from MNIST's own Parquet files.") from None
    except (*_DAMAGE, pyarrow.ArrowException) as error:
        raise _damaged(path, error) from None
    return _checked(images, labels, str(path))


def _checked(images: np.ndarray, labels: np.ndarray, where: str) -> Digits:
    if images.shape[1:] not in ((SIDE, SIDE), (SIDE * SIDE,), (SIDE, SIDE, 1)):
        problem = f"the images have the shape {images.shape}, not N × {SIDE} × {SIDE}"
    elif images.dtype != np.uint8:
        problem = f"the pixels are {images.dtype}, not bytes from 0 to 255"
    elif labels.shape != (len(images),):
        problem = f"there are {len(images):,} images and {labels.size:,} labels"
    elif labels.dtype.kind not in "iuf" or not np.isin(labels, range(10)).all():
        problem = "not all the labels are numbers from 0 to 9"
    else:
        return Digits(images.reshape(-1, SIDE, SIDE), labels.astype(np.uint8))
    raise UserError(f"In {where}, {problem}. Give --from MNIST as it was published, or leave --from out.")


def _damaged(path: Path, reason: object) -> UserError:
    return UserError(f"{path} cannot be read: {reason}. Get the file again.")
