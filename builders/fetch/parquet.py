"""Reads the Parquet files in which the Hugging Face Hub stores image datasets."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from builders.fetch.archives import unusable
from dgcli.core.errors import UserError
from dgcli.core.extras import require_extra
from dgcli.core.progress import progress

_BATCH_ROWS = 256


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix == ".parquet"


def column_names(path: Path) -> list[str]:
    with _opened(path) as table:
        return table.schema_arrow.names


def read_rows(path: Path, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields these columns of each row. A class number becomes its name, where the file's metadata gives one.

    A column can be `image.path`, which reads the images' names without the images.
    """
    with _opened(path) as table, progress(f"Reading {path.name}", table.metadata.num_rows) as meter:
        schema = table.schema_arrow
        needed = [column.partition(".")[0] for column in columns]
        for name in needed:
            if name not in schema.names:
                raise UserError(
                    f"{path} has no column {name!r}, only {', '.join(schema.names)}. "
                    f"Give --from a mirror with the columns {', '.join(needed)}."
                )
        class_names = {column: _class_names(schema, column) for column in columns}
        for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            for row in batch.to_pylist():
                for column, names in class_names.items():
                    if names and isinstance(row[column], int):
                        row[column] = names.get(row[column], row[column])
                yield row
                meter.advance()


def image_of(row: dict[str, Any], path: Path, number: int) -> bytes:
    """Returns the encoded image of a row. `number` counts the rows of the file `path` from 1."""
    image = row["image"]
    content = image.get("bytes") if isinstance(image, dict) else image
    if not isinstance(content, bytes):
        raise UserError(f"{path}, row {number}, holds no image. Use a mirror that embeds them.")
    return content


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require_extra("parquet", f"Reading {path}")
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise unusable(path, f"is not a whole Parquet file ({error})") from None


def _class_names(schema: Any, column: str) -> dict[int, str]:
    try:
        return dict(enumerate(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]))
    except (KeyError, TypeError, ValueError):
        return {}
