"""The folder of a run. Reading one needs no torch."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.files import locked, replacing
from dgcli.core.log import warn
from dgcli.core.ownership import check_record, remove_outputs
from dgcli.core.paths import StrPath, runs_dir
from dgcli.runs import migrate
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
    def site_labelled_file(self) -> Path:
        return self.path / "site-labelled.npy"

    @property
    def site_unlabelled_file(self) -> Path:
        return self.path / "site-unlabelled.npy"

    @property
    def near_copies_file(self) -> Path:
        return self.path / "near-copies.npy"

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
        """Raises `UserError` unless the folder is absent, empty, or a run that dgcli wrote."""
        if self.path.is_file() or (not self.record_file.exists() and any(self.path.glob("[!.]*"))):
            raise UserError(f"{self.path} is not empty and is not a run. Choose another --out.")
        check_record(self.record_file, self.lock_file)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Checks and locks the folder. If the block writes no record, what was created for the lock is removed."""
        self.check_ours()
        is_new_folder = not self.path.exists()
        is_new_lock = not self.lock_file.exists()

        def remove_lock() -> None:
            with suppress(OSError):
                self.lock_file.unlink()
                if is_new_folder:
                    self.path.rmdir()

        with ExitStack() as after_release, locked(self.lock_file, f"The run {self.path}", wait=False):
            try:
                yield
            finally:
                if is_new_lock and not self.record_file.exists():
                    remove_lock()
                    if self.lock_file.exists():  # Windows removes no open file
                        after_release.callback(remove_lock)

    @cached_property
    def record(self) -> RunRecord:
        """Settings, dataset and environment, written once when the run starts."""
        return RUN_FORMAT.read(self.record_file)

    def result(self) -> Result | Failure | None:
        """Returns how the run ended, or None while it is unfinished."""
        return RESULT_FORMAT.read(self.result_file) if self.result_file.exists() else None

    def explanation(self) -> dict[str, Any] | None:
        """Returns the summary that `explain` wrote, or None."""
        return EXPLANATION_FORMAT.read(self.explanation_file) if self.explanation_file.exists() else None

    def log(self) -> list[LogLine]:
        """Returns one entry for each evaluation. A half-written last line is skipped with a warning."""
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

    def near_copies(self) -> np.ndarray | None:
        """Returns the pairs of images that the run's stratified split kept together, or None if it stored none."""
        if not self.near_copies_file.exists():
            return None
        with suppress(ValueError, EOFError):
            pairs = np.load(self.near_copies_file, allow_pickle=False)
            if pairs.dtype == np.int64 and pairs.shape[1:] == (2,):
                return pairs
        raise RUN_FORMAT.format.damaged(self.near_copies_file, "it is not a list of pairs")

    def write_near_copies(self, pairs: np.ndarray) -> None:
        with replacing(self.near_copies_file) as scratch, scratch.open("wb") as file:
            np.save(file, pairs)

    def drop_weights(self) -> None:
        """Deletes the model and the files that only serve it. The results stay."""
        backbones = [self.path / "backbone.safetensors", *self.path.glob("backbone-[0-9].safetensors")]
        companions = [self.generator_file, self.claims_file, self.calibration_file, self.seen_file, self.trained_file]
        for file in (self.model_file, *backbones, *companions, self.site_labelled_file, self.site_unlabelled_file):
            file.unlink(missing_ok=True)

    def drop_checkpoints(self) -> None:
        for file in (self.second_checkpoint_file, self.checkpoint_file):
            file.unlink(missing_ok=True)

    def reset(self) -> None:
        """Deletes all that the run has produced, except its record. Files that the user put here stay."""
        self.drop_checkpoints()
        self.result_file.unlink(missing_ok=True)
        self.drop_weights()
        explanations = self.explanation_file.parent
        migrate.explanation_folders(explanations)
        for outputs in (*explanations.glob("files-*"), explanations):
            remove_outputs(outputs)
        files = [self.log_file, self.near_copies_file, self.explanation_file]
        for pattern in ("predictions/*_pred.csv", "tensorboard/events.out.tfevents.*", "wandb/id"):
            files.extend(self.path.glob(pattern))
        for file in files:
            file.unlink(missing_ok=True)
        for name in ("predictions", "tensorboard", "explain", "code"):
            for folder, _, _ in os.walk(self.path / name, topdown=False):
                with suppress(OSError):  # it is not empty
                    Path(folder).rmdir()

    def discard(self) -> None:
        """Resets the run, and deletes its record too, unless other files remain for it to mark as a run's."""
        self.reset()
        if list(self.path.glob("[!.]*")) == [self.record_file]:
            self.record_file.unlink()

    def write_record(self, record: RunRecord) -> None:
        RUN_FORMAT.write(self.record_file, record)
        vars(self)["record"] = record  # updates the cached property


def runs_under(folder: Path) -> Iterator[RunFolder]:
    """Returns the runs in a folder, at any depth, in the order of their paths."""
    return (RunFolder(record.parent) for record in sorted(folder.rglob(RECORD)))


def find_run(path: StrPath | None) -> RunFolder:
    """Returns the run at `path`, which may be relative to the runs folder; by default, the newest with a model."""
    if path is None:
        finished = [run for run in runs_under(runs_dir()) if run.result_file.exists() and run.model_file.exists()]
        if not finished:
            raise UserError(f"There is no finished run under {runs_dir().absolute()}. Run `dgcli train` first.")
        return max(finished, key=lambda run: run.result_file.stat().st_mtime_ns)
    for folder in (Path(path), runs_dir() / path):
        if (folder / RECORD).is_file():
            return RunFolder(folder)
    raise UserError(f"{Path(path)} is not a run: it has no {RECORD}. `dgcli list runs` shows the runs there are.")
