"""Writes out the images that are stored inside Parquet files, as on the Hugging Face Hub."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from builders.fetch.copies import filling, is_finished
from builders.fetch.ledger import read_ledger
from dgcli.core.errors import UserError
from dgcli.core.extras import require_extra
from dgcli.core.files import file_digest
from dgcli.core.progress import progress
from dgcli.core.space import require_space
from dgcli.dataset.sheets import image_columns

UNPACKED_PREFIX = "unpacked-"
"""Starts the name of a folder with the contents of one archive or Parquet file."""

_BATCH_ROWS = 256


def suffix_of(content: bytes) -> str:
    """Returns a file suffix for an encoded image, and `.jpg` for any unknown format.

    A wrong suffix does no harm: decoders go by the content, and verification reports an image that none can read.
    """
    try:
        with Image.open(io.BytesIO(content), formats=["PNG", "BMP", "WEBP", "TIFF"]) as image:
            return f".{image.format}".lower()
    except (OSError, ValueError, Image.DecompressionBombError):
        return ".jpg"


def unpack_images(path: Path, folder: Path) -> dict[int, str]:
    """Writes a Parquet file's images below `folder`, once. Returns their paths by row number, counted from 1.

    An image that the user has deleted since keeps its path, so that it is reported as missing.
    """
    require_extra("parquet", f"Reading {path}")
    import pyarrow.parquet

    with path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        columns = image_columns(parquet.schema_arrow)
        if not columns:
            return {}
        column = next((name for name in columns if name.lower() in ("image", "img")), columns[0])
        destination = folder / f"{UNPACKED_PREFIX}{file_digest(path)[:12]}"
        if not is_finished(destination):
            _write_images(_read_column(parquet, column, path), path, destination)
    root = destination.resolve().as_posix()
    return {int(name.partition(".")[0]): f"{root}/{name}" for name in read_ledger(destination)}


def _read_column(parquet: Any, column: str, path: Path) -> Iterator[Any]:
    import pyarrow

    try:
        for batch in parquet.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False):
            yield from batch[column].to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Download it again.") from None


def _write_images(cells: Iterator[Any], path: Path, destination: Path) -> None:
    with filling(destination) as ledger, progress(f"Unpacking {path.name}", None) as meter:
        if ledger.restore and not ledger.digests:
            require_space(ledger.folder, path.stat().st_size, path.name)
        for number, cell in enumerate(cells, 1):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if isinstance(content, bytes):
                ledger.write(f"{number:08}{suffix_of(content)}", content)
            meter.advance()
