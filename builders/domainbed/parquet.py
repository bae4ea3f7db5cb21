"""Hugging Face mirrors: Parquet rows of image, domain and label, written out as ordinary files."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from builders.domainbed.benchmark import Benchmark
from builders.fetch.archives import staged, unusable
from builders.own.embedded import suffix_of
from dgcli.core.errors import UserError
from dgcli.core.names import choose
from dgcli.core.progress import progress
from dgcli.core.space import require_space

_LABEL_COLUMNS = ("label", "category")


def assemble(benchmark: Benchmark, files: list[Path], destination: Path) -> Path:
    """The files are numbered by row: a mirror does not promise the original names, nor so their order."""
    if destination.is_dir():
        return destination
    with staged(destination, "parquet") as staging:
        require_space(staging, sum(path.stat().st_size for path in files), benchmark.label)
        for number, path in enumerate(files):
            for row, (folder, content) in enumerate(_rows(benchmark, path)):
                (staging / folder).mkdir(parents=True, exist_ok=True)
                (staging / folder / f"{number:03}-{row:07}{suffix_of(content)}").write_bytes(content)
    return destination


def _rows(benchmark: Benchmark, path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with path.open("rb") as file:
            yield from _read(benchmark, pyarrow.parquet.ParquetFile(file), path)
    except (pyarrow.ArrowException, OSError) as error:
        raise unusable(path, f"is not a whole Parquet file ({error})") from None


def _read(benchmark: Benchmark, table: pyarrow.parquet.ParquetFile, path: Path) -> Iterator[tuple[str, bytes]]:
    schema = table.schema_arrow
    label = next((name for name in _LABEL_COLUMNS if name in schema.names), "label")
    if missing := [name for name in ("image", "domain", label) if name not in schema.names]:
        raise UserError(
            f"{path} has no column {missing[0]!r}, only {', '.join(schema.names)}. "
            "Give --from a mirror with the columns image, domain and label."
        )
    domains = _Names(path, schema, "domain", benchmark.domains, f"{benchmark.label} domain")
    classes = _Names(path, schema, label, benchmark.classes, f"{benchmark.label} class")
    with progress(f"Unpacking {path.name}", table.metadata.num_rows) as meter:
        for batch in table.iter_batches(256, columns=["image", "domain", label], use_threads=False):
            for row in batch.to_pylist():
                content = row["image"].get("bytes") if isinstance(row["image"], dict) else row["image"]
                if not isinstance(content, bytes):
                    raise UserError(f"{path}, row {meter.done + 1}, holds no image. Use a mirror that embeds them.")
                yield f"{domains.of(row['domain'])}/{classes.of(row[label])}", content
                meter.advance()


class _Names:
    """A column's values as published names. A number means what the file's own metadata says, never our index."""

    def __init__(self, path: Path, schema: pyarrow.Schema, column: str, published: list[str], what: str) -> None:
        self._path, self._column, self._published, self._what = path, column, published, what
        try:
            self._numbered = dict(
                enumerate(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"])
            )
        except (KeyError, TypeError, ValueError):
            self._numbered = {}

    def of(self, value: object) -> str:
        name = self._numbered.get(value) if isinstance(value, int) else value
        if not isinstance(name, str):
            raise UserError(
                f"{self._path} does not say what the {self._column} {value!r} stands for. "
                "Use a mirror that stores names, or Hugging Face's class labels."
            )
        try:
            return choose(name, self._published, self._what)
        except UserError as error:
            raise UserError(f"{self._path}: {error}") from None
