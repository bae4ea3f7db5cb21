"""Images that lie inside Parquet files, as on the Hugging Face Hub, written out as ordinary files."""

import io
from pathlib import Path

from PIL import Image

from builders.fetch.archives import staged
from dgcli.core.errors import UserError
from dgcli.core.files import file_digest
from dgcli.core.progress import progress
from dgcli.core.space import require_space
from dgcli.dataset.sheets import image_columns

UNPACKED = "unpacked-"


def suffix_of(content: bytes) -> str:
    """Decoders go by the content, and the check of all images reports one that none can read."""
    try:
        with Image.open(io.BytesIO(content), formats=["PNG", "BMP", "WEBP", "TIFF"]) as image:
            return f".{image.format}".lower()
    except (OSError, ValueError, Image.DecompressionBombError):
        return ".jpg"


def unpack_images(path: Path, folder: Path) -> dict[int, str]:
    """The file of each row that holds an image, by row number from 1."""
    import pyarrow.parquet

    with path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        columns = image_columns(parquet.schema_arrow)
        if not columns:
            return {}
        column = next((name for name in columns if name.lower() in ("image", "img")), columns[0])
        destination = folder / f"{UNPACKED}{file_digest(path)[:12]}"
        if not destination.is_dir():
            with staged(destination, "parquet") as staging, progress(f"Unpacking {path.name}", None) as meter:
                require_space(staging, path.stat().st_size, path.name)
                try:
                    batches = parquet.iter_batches(256, columns=[column], use_threads=False)
                    for number, image in enumerate((image for b in batches for image in b[column].to_pylist()), 1):
                        if isinstance(content := image.get("bytes") if isinstance(image, dict) else image, bytes):
                            (staging / f"{number:08}{suffix_of(content)}").write_bytes(content)
                        meter.advance()
                except pyarrow.ArrowException as error:
                    raise UserError(f"{path} is not a whole Parquet file ({error}). Download it again.") from None
    return {int(image.stem): image.as_posix() for image in destination.resolve().glob("[0-9]*")}
