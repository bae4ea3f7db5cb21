"""A run on disk. Reading one needs no torch."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dgcli.core.errors import UserError
from dgcli.core.files import locked
from dgcli.core.log import warn
from dgcli.core.ownership import check_record, remove_outputs
from dgcli.core.paths import StrPath, runs_dir
from dgcli.runs.records import (
    EXPLANATION_FORMAT,
    LOG_FORMAT,
    RESULT_FORMAT,
    RUN_FORMAT,
    Failure,
    LogLine,
    Result,
    RunRecord,
)

RECORD = "run.json"


@dataclass(frozen=True)
class RunFolder:
    """The files of one run; docs/formats.md describes their contents."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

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
    def claims_file(self) -> Path:
        return self.path / "claims.safetensors"

    @property
    def seen_file(self) -> Path:
        return self.path / "seen.npy"

    @property
    def trained_file(self) -> Path:
        return self.path / "trained.npy"

    @property
    def calibration_file(self) -> Path:
        return self.path / "calibration.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def second_checkpoint_file(self) -> Path:
        return self.path / "checkpoint-2.pt"

    @property
    def code_folder(self) -> Path:
        return self.path / "code"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    @property
    def explanation_file(self) -> Path:
        return self.path / "explain" / "summary.json"

    @property
    def is_writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self.path, self.lock_file) if path.exists())

    def check_ours(self) -> None:
        if self.path.is_file() or (not self.record_file.exists() and any(self.path.glob("[!.]*"))):
            raise UserError(f"{self.path} is not empty and is not a run. Choose another --out.")
        check_record(self.record_file, self.lock_file)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out. A folder that holds something else is refused, and an unused one is not left."""
        self.check_ours()
        made = [path for path in (self.lock_file, self.path) if not path.exists()]
        with locked(self.lock_file, f"The run {self.path}", wait=False):
            try:
                yield
            finally:
                if not self.record_file.exists():
                    with suppress(OSError):
                        for path in made:
                            path.rmdir() if path.is_dir() else path.unlink()

    @cached_property
    def record(self) -> RunRecord:
        """Settings, dataset and environment, written once when the run starts."""
        return RUN_FORMAT.read(self.record_file)

    def result(self) -> Result | Failure | None:
        """How the run ended, or None while it is unfinished."""
        return RESULT_FORMAT.read(self.result_file) if self.result_file.exists() else None

    def explanation(self) -> dict[str, Any] | None:
        return EXPLANATION_FORMAT.read(self.explanation_file) if self.explanation_file.exists() else None

    def log(self) -> list[LogLine]:
        """One entry per evaluation. A half-written last line is skipped with a warning."""
        file = self.log_file
        if not file.exists():
            return []
        *lines, tail = file.read_bytes().split(b"\n")
        entries = [line for line in lines if line.strip()]
        if tail.strip():
            try:
                json.loads(tail)
            except (ValueError, RecursionError):
                warn(f"{file} ends in a half-written line, which was skipped.")
            else:
                entries.append(tail)
        return [LOG_FORMAT.parse(LOG_FORMAT.format.loads(line, file), file) for line in entries]

    def drop_weights(self) -> None:
        """Free the disk of a finished run; its results stay."""
        weights = (self.model_file, self.backbone_file, *self.path.glob("backbone-[0-9].safetensors"))
        learnt = (self.generator_file, self.claims_file, self.calibration_file, self.seen_file, self.trained_file)
        for file in (*weights, *learnt):
            file.unlink(missing_ok=True)

    def drop_checkpoints(self) -> None:
        for file in (self.second_checkpoint_file, self.checkpoint_file):
            file.unlink(missing_ok=True)

    def reset(self) -> None:
        """Leave only the record, of a run that has yet to take a step. Files that the user put here stay."""
        self.drop_checkpoints()
        self.result_file.unlink(missing_ok=True)
        self.drop_weights()
        remove_outputs(self.explanation_file.parent)
        patterns = ("predictions/*_pred.csv", "tensorboard/events.out.tfevents.*", "wandb/id")
        for file in (self.log_file, self.explanation_file, *(f for p in patterns for f in self.path.glob(p))):
            file.unlink(missing_ok=True)
        for name in ("predictions", "tensorboard", "explain", "code"):
            for folder, _, _ in os.walk(self.path / name, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()

    def discard(self) -> None:
        """The record stays if anything else does, since it marks the folder as a run."""
        self.reset()
        if [*self.path.glob("[!.]*")] == [self.record_file]:
            self.record_file.unlink()

    def write_record(self, record: RunRecord) -> None:
        RUN_FORMAT.write(self.record_file, record)
        vars(self)["record"] = record


def runs_under(folder: Path) -> Iterator[RunFolder]:
    return (RunFolder(record.parent) for record in sorted(folder.rglob(RECORD)))


def find_run(path: StrPath | None) -> RunFolder:
    """The run at `path`, or by default the newest one that holds a model."""
    if path is None:
        finished = [run for run in runs_under(runs_dir()) if run.result_file.exists() and run.model_file.exists()]
        if not finished:
            raise UserError(f"There is no finished run under {runs_dir().absolute()}. Run `dgcli train` first.")
        return max(finished, key=lambda run: run.result_file.stat().st_mtime_ns)
    for folder in (Path(path), runs_dir() / path):
        if (folder / RECORD).is_file():
            return RunFolder(folder)
    raise UserError(f"{Path(path)} is not a run: it has no {RECORD}. `dgcli list runs` shows the runs there are.")
