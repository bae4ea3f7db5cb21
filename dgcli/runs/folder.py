"""A run on disk. Reading one needs no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from builders.base.errors import UserError
from builders.base.files import Format, locked, write_text
from builders.base.places import runs_dir
from builders.base.progress import warn

_REMEDY = "Restore it from a copy, or delete the run's folder and train again."
RUN_FORMAT = Format("dgcli-run", 1, _REMEDY)
RESULT_FORMAT = Format("dgcli-result", 1, _REMEDY)
LOG_FORMAT = Format("dgcli-log", 1, _REMEDY)
EXPLANATION_FORMAT = Format("dgcli-explanation", 1, "Run `dgcli explain` again.")

RECORD = "run.json"


@dataclass(frozen=True)
class Run:
    """The files of one run; docs/formats.md describes their contents."""

    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / RECORD

    @property
    def log_file(self) -> Path:
        return self.path / "log.jsonl"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def model_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def backbone_file(self) -> Path:
        return self.path / "backbone.safetensors"

    @property
    def generator_file(self) -> Path:
        return self.path / "generator.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    @property
    def explanation_file(self) -> Path:
        return self.path / "explain" / "summary.json"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out. A folder that holds something else is refused, and an unused one is not left."""
        if self.path.is_file() or (not self.record_file.exists() and any(self.path.glob("[!.]*"))):
            raise UserError(f"{self.path} is not empty and is not a run. Choose another --out.")
        with locked(self.lock_file, f"The run {self.path}", wait=False):
            try:
                yield
            finally:
                if not self.record_file.exists():
                    with suppress(OSError):
                        self.lock_file.unlink()
                        self.path.rmdir()

    @cached_property
    def record(self) -> dict[str, Any]:
        """Settings, dataset and environment, written once when the run starts."""
        return RUN_FORMAT.read(self.record_file)

    def result(self) -> dict[str, Any] | None:
        """How the run ended, or None while it is unfinished."""
        return RESULT_FORMAT.read(self.result_file) if self.result_file.exists() else None

    def explanation(self) -> dict[str, Any] | None:
        return EXPLANATION_FORMAT.read(self.explanation_file) if self.explanation_file.exists() else None

    def log(self) -> list[dict[str, Any]]:
        """One entry per evaluation. A half-written last line is skipped with a warning."""
        file = self.log_file
        if not file.exists():
            return []
        *lines, tail = file.read_bytes().split(b"\n")
        entries = [LOG_FORMAT.loads(line, file) for line in lines if line.strip()]
        if tail.strip():
            try:
                json.loads(tail)
            except (ValueError, RecursionError):
                warn(f"{file} ends in a half-written line, which was skipped.")
            else:
                entries.append(LOG_FORMAT.loads(tail, file))
        return entries

    def write_log(self, entries: list[dict[str, Any]]) -> None:
        write_text(self.log_file, "".join(LOG_FORMAT.dumps(entry, indent=None) + "\n" for entry in entries))

    def append_log(self, entry: dict[str, Any]) -> None:
        with self.log_file.open("a", encoding="utf-8", newline="\n") as file:
            file.write(LOG_FORMAT.dumps(entry, indent=None) + "\n")

    def drop_weights(self) -> None:
        """Free the disk of a finished run; its results stay."""
        for file in (self.model_file, self.backbone_file, self.generator_file):
            file.unlink(missing_ok=True)


def runs_under(folder: Path) -> Iterator[Run]:
    return (Run(record.parent) for record in sorted(folder.rglob(RECORD)))


def open_run(path: Path | str | None) -> Run:
    """The run at `path`, or by default the newest one that holds a model."""
    if path is None:
        finished = [run for run in runs_under(runs_dir()) if run.result_file.exists() and run.model_file.exists()]
        if not finished:
            raise UserError(f"There is no finished run under {runs_dir().absolute()}. Run `dgcli train` first.")
        return max(finished, key=lambda run: run.result_file.stat().st_mtime_ns)
    for folder in (Path(path), runs_dir() / path):
        if (folder / RECORD).is_file():
            return Run(folder)
    raise UserError(f"{path} is not a run: it has no {RECORD}. `dgcli list runs` shows the runs there are.")
