"""Reads MNIST in the forms that it is published in: IDX files, Keras's mnist.npz, and Parquet."""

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
from dgcli.core.extras import require_extra

SIDE = 28

_GZIP_MAGIC = b"\x1f\x8b"
_IDX_MAGICS = (b"\0\0\x08\x01", b"\0\0\x08\x03")
"""An IDX file of unsigned bytes begins so. The last byte is its number of dimensions."""
_MAX_DIGITS = 1_000_000
_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error, struct.error, zipfile.BadZipFile)


@dataclass(frozen=True)
class Digits:
    """Images (N × 28 × 28) and their labels (N), both as uint8."""

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def digest(self) -> str:
        """Returns the SHA-256 of the images and labels."""
        return hashlib.sha256(self.images.tobytes() + self.labels.tobytes()).hexdigest()


def pool(parts: Sequence[Digits]) -> Digits:
    """Joins the parts and sorts them by their pixels, so that every copy of the same digits gives the same dataset."""
    images = np.concatenate([part.images for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    order = sorted(range(len(labels)), key=lambda row: (images[row].tobytes(), labels[row]))
    return Digits(images[order], labels[order])


def read_idx(images: Path, labels: Path) -> Digits:
    """Reads a pair of IDX files, gzipped or not."""
    return _validate(_read_idx_array(images), _read_idx_array(labels), f"{images} and {labels.name}")


def _read_idx_array(path: Path) -> np.ndarray:
    with path.open("rb") as raw:
        # The content decides, since browsers unpack these files and keep the name.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        try:
            magic = file.read(4)
            if magic not in _IDX_MAGICS:
                raise ValueError("it does not begin as an IDX file of images or labels does")
            dimensions = magic[3]
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            size = math.prod(shape)
            if size > _MAX_DIGITS * SIDE**2:
                raise ValueError(f"it announces more than {_MAX_DIGITS:,} digits")
            content = file.read(size + 1)  # one more, to notice a file that is too long
            if len(content) != size:
                raise ValueError(f"it does not hold the {size:,} bytes that it announces")
        except _READ_ERRORS as error:
            raise _unreadable_error(path, error) from None
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_npz(path: Path) -> list[Digits]:
    """Reads the training digits and the test digits of Keras's mnist.npz."""
    if not zipfile.is_zipfile(path):
        raise _unreadable_error(path, "it is not a whole NumPy archive")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            pairs = [(arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test")]
    except KeyError:
        raise UserError(f"{path} lacks x_train, y_train, x_test or y_test. Give --from Keras's mnist.npz.") from None
    except _READ_ERRORS as error:
        raise _unreadable_error(path, error) from None
    return [_validate(images, labels, str(path)) for images, labels in pairs]


def read_parquet(path: Path) -> Digits:
    """Reads one of Hugging Face's Parquet files, whose rows hold an encoded image and a label."""
    require_extra("parquet", f"Reading {path}")
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
        cells = table["image"].to_pylist()
        labels = table["label"].to_numpy()
        decoded = (Image.open(io.BytesIO(cell["bytes"])).convert("L") for cell in cells)
        images = np.stack([np.asarray(image) for image in decoded])
    except (KeyError, TypeError):
        raise UserError(f"{path} lacks the columns image and label. Give --from MNIST's own Parquet files.") from None
    except (*_READ_ERRORS, pyarrow.ArrowException) as error:
        raise _unreadable_error(path, error) from None
    return _validate(images, labels, str(path))


def _validate(images: np.ndarray, labels: np.ndarray, source: str) -> Digits:
    """Returns the arrays as `Digits`, or raises a `UserError` that says why they cannot be MNIST's."""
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
    raise UserError(f"In {source}, {problem}. Give --from MNIST as it was published, or leave --from out.")


def _unreadable_error(path: Path, reason: object) -> UserError:
    return UserError(f"{path} cannot be read: {reason}. Get the file again.")
