"""The unit of work that an executor runs, in the same way on a local worker and in a Slurm job."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dgcli.config.request import Request
from dgcli.core.errors import DgcliError
from dgcli.core.files import Busy, digest_of, write_text
from dgcli.core.log import warn
from dgcli.core.space import DISK_FULL, describe_full_disk
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import Purpose
from dgcli.sweep.precision import shared_precision
from dgcli.sweep.pruning import Contest

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Task:
    """Training one job of a sweep, or adapting or explaining its run."""

    sweep: Path
    job: str
    """The run's folder inside the sweep's."""
    request: Request | None
    """What to train, or None to adapt or explain the finished run."""
    contest: Contest | None = None
    purpose: Purpose = "result"
    log: Sequence[str] = ()
    preset_changes: Mapping[str, Any] = field(default_factory=dict)
    adapt: str | None = None
    """The method by which to adapt the finished run to its target."""

    @property
    def name(self) -> str:
        return self.job if self.request else f"{self.job} ({self.adapt or 'explain'})"

    @property
    def run(self) -> RunFolder:
        """The run that the task makes or explains."""
        return RunFolder(self.sweep / (f"{self.job}-{self.adapt}" if self.adapt else self.job))

    @property
    def error_file(self) -> Path:
        return self.sweep / "sweep.errors" / f"{digest_of(self.name)[:12]}.txt"

    def has_ended(self) -> bool:
        return (self.run.result_file if self.request or self.adapt else self.run.explanation_file).exists()

    def perform(self, device: str, loaders: int | None, on_progress: Progress | None = None, devices: int = 1) -> None:
        """Does the task, and leaves any failure in `error_file`. Only an interruption and `Busy` are raised."""
        try:
            self._work(device, loaders, on_progress, devices)
        except Busy:
            raise
        except (DgcliError, OSError) as error:
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                self._record_failure(describe_full_disk(error))
            else:
                self._record_failure(str(error))
        except Exception as error:
            cause = f"{type(error).__name__}: {error} (details in {self.error_file})"
            self._record_failure(cause, traceback.format_exc())

    def _record_failure(self, cause: str, details: str = "") -> None:
        write_text(self.error_file, f"{' '.join(cause.split())}\n{self.name}\n{details}")

    def failure(self) -> str | None:
        """Returns why this task, which has been tried, did not succeed, or None if it did."""
        try:
            result = self.run.result() if self.request else None
        except DgcliError as error:
            return str(error)
        if result is not None:
            return None if result.status == "done" else result.error
        if self.has_ended():
            return None
        if self.error_file.exists():
            return self.error_file.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
        return "It ended without a result."

    def _work(self, device: str, loaders: int | None, on_progress: Progress | None, devices: int) -> None:
        self.error_file.unlink(missing_ok=True)
        if self.adapt:
            from dgcli.adaptation.adapt import adapt

            adapt(self.sweep / self.job, method=self.adapt, out=self.run, device=device)
            return
        if self.request is None:
            from dgcli.explain.explain import explain_run

            if not self.has_ended():
                explain_run(self.run, device=device)
            return
        from dgcli.training.train import TrainOptions, train_on_devices

        options = TrainOptions(
            out=self.run.path,
            device=device,
            workers=loaders,
            log=self.log,
            devices=devices,
            purpose=self.purpose,
            preset_changes={**self._precision_override(self.request, device), **self.preset_changes},
        )
        train_on_devices(self.request, options, on_progress)
        if self.contest:
            self.contest.prune()

    def _precision_override(self, request: Request, device: str) -> dict[str, str]:
        """Returns the sweep's precision in place of `auto`, unless the run has begun and so has its own."""
        from dgcli.core import devices

        if request.overrides.get("precision", "auto") != "auto" or self.run.record_file.exists():
            return {}
        torch_device = devices.find_device(device)
        fastest = devices.fastest_precision(torch_device)
        precision = shared_precision(self.sweep, fastest)
        if precision != fastest:
            warn(
                f"This sweep's jobs all use {precision}, although {fastest} is the fastest on "
                f"{devices.describe(torch_device)}. --set precision={fastest} makes separate runs in that."
            )
        return {"precision": precision}
