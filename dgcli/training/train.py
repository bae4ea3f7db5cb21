"""`dgcli train`: from a request to a finished run, whether that is new, half done or done already."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dgcli.algorithms.method_files import pointing_at_method_files
from dgcli.config.request import Request
from dgcli.config.run_config import AUTO, RunConfig
from dgcli.core import devices as hardware
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import say, warn
from dgcli.core.names import as_names
from dgcli.core.paths import StrPath
from dgcli.distributed import launch
from dgcli.distributed.group import Group
from dgcli.distributed.micro_batches import MicroBatchTooLarge
from dgcli.runs import identity
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import RunFolder
from dgcli.runs.public import TrainResult, train_result
from dgcli.runs.records import RESULT_FORMAT, Failure, Purpose, Result
from dgcli.training import recording, replicas
from dgcli.training.listeners import JsonLinesLog, Listener, ProgressBar
from dgcli.training.losses import Diverged
from dgcli.training.planning import planned_trainer
from dgcli.training.results import finalize_training
from dgcli.training.trackers import choose_trackers, tracking
from dgcli.training.trainer import Trainer


@dataclass(frozen=True)
class TrainOptions:
    """Where and how a request is carried out: the keyword arguments of `train`, and two that only a sweep sets."""

    out: Path | None = None
    device: str = "auto"
    workers: int | None = None
    restart: bool = False
    log: Sequence[str] = ()
    devices: int = 1
    purpose: Purpose = "result"
    preset_changes: Mapping[str, Any] = field(default_factory=dict)
    """Values that take the place of the preset's, so that all the jobs of a sweep's row share them."""
    micro_batch_size: int | None = None
    """After running out of memory: the size to try next."""


def train(
    request: Request | None = None,
    *,
    out: StrPath | None = None,
    device: str = "auto",
    workers: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    restart: bool = False,
    log: str | Sequence[str] = (),
    devices: int = 1,
) -> TrainResult:
    """Trains one model, selects it on the sources, and scores it on the target. Returns what `--json` prints.

    The same request again resumes an unfinished run, and reports a finished one.

    Args:
        out: The run's folder. By default, one under `runs/` that is named after the request.
        workers: The number of threads that load images.
        on_progress: Called after each step, with the steps done and their total.
        restart: Replace the run, and train it from its first step.
        log: Trackers: "tensorboard", "wandb" or both.
        devices: The number of GPUs or CPU processes that share the run. Under torchrun, the world size.
    """
    folder = Path(out) if out else None
    options = TrainOptions(
        out=folder, device=device, workers=workers, restart=restart, log=as_names(log), devices=devices
    )
    return train_on_devices(request or Request(), options, on_progress)


@hardware.restoring_torch_state()
def train_on_devices(request: Request, options: TrainOptions, on_progress: launch.Progress | None) -> TrainResult:
    """Calls `train_run` in this process or on several, and again with smaller micro-batches if memory runs out."""
    if options.workers is not None and options.workers < 0:
        raise UserError(f"--workers cannot be negative, as {options.workers} is.")
    if options.devices < 1:
        raise UserError(f"--devices must be 1 or more, not {options.devices}.")
    options = replace(options, log=choose_trackers(options.log))
    device = hardware.find_device(options.device)
    while True:
        job = launch.Job(
            lead=partial(train_run, request, options),
            follow=partial(replicas.train_replica, options.workers, options.micro_batch_size),
        )
        if options.devices > 1 and launch.torchrun_size() > 1:
            return launch.run_under_torchrun(job, options.device, options.devices, on_progress)
        try:
            if options.devices > 1 and _needs_several_devices(request, options, device):
                return launch.run_in_children(job, device.type, options.devices, on_progress)
            return train_run(request, options, hardware.choose_device(options.device), Group(), on_progress)
        except MicroBatchTooLarge as error:
            # A step that stopped half way may have changed a method's state, so the last checkpoint is taken up.
            say(f"{error} Resuming with that.")
            options = replace(options, micro_batch_size=error.smaller, restart=False)
        finally:
            hardware.release_memory(device)


@pointing_at_method_files()
def train_run(
    request: Request, options: TrainOptions, device: torch.device, group: Group, on_progress: launch.Progress | None
) -> TrainResult:
    """Trains the request's run, unless it has ended. Of several processes, this is the one that writes the run."""
    run, config = _locate(request, options, device)
    with run.claimed():
        resumes = run.record_file.exists() and not options.restart
        if resumes:
            identity.check_same_run(run, config, "Choose another --out, or replace it with --restart.")
            _warn_of_changed_preset(run, config, options)
        _announce(config, device, run)

        if resumes and run.result():
            _report_again(run, options.log)
        else:
            with hardware.explaining_memory_errors():
                begun = run if resumes else None
                trainer = planned_trainer(config, device, options.workers, begun, options.micro_batch_size)
                if options.devices > 1 and trainer.config.frozen:
                    say(f"A frozen run is too small to share out, so it uses one of the {options.devices} devices.")
                    group = Group()
                replicas.start_replicas(trainer, group, options.micro_batch_size)
                warnings = recording.begin(run, config, trainer, options.purpose, resumes=resumes)
            with tracking(run, options.log) as trackers:
                with recording.guarding(run, trainer):
                    outcome = _fit_and_score(trainer, run, trackers, on_progress, warnings)
                RESULT_FORMAT.write(run.result_file, outcome)
        run.drop_checkpoints()
    result = run.result()
    if isinstance(result, Failure):
        raise DgcliError(f"{run.path} failed: {result.error}")
    return train_result(run)


def _fit_and_score(
    trainer: Trainer,
    run: RunFolder,
    trackers: Sequence[Listener],
    on_progress: launch.Progress | None,
    warnings: list[str],
) -> Result | Failure:
    try:
        selection = trainer.fit(run, logs=[JsonLinesLog(run), *trackers], progress=[ProgressBar(on_progress)])
    except Diverged as error:
        return Failure(status="failed", error=str(error), seconds=trainer.elapsed())
    return finalize_training(run, trainer, selection, warnings)


def _locate(request: Request, options: TrainOptions, device: torch.device) -> tuple[RunFolder, RunConfig]:
    dataset = open_dataset(request.dataset)
    return identity.locate_run(
        request, dataset, device, out=options.out, restart=options.restart, preset_changes=options.preset_changes
    )


@pointing_at_method_files()
def _needs_several_devices(request: Request, options: TrainOptions, device: torch.device) -> bool:
    launch.check_devices(options.device, options.devices)
    run, config = _locate(request, options, device)
    has_ended = run.result_file.exists() and not options.restart
    return not config.frozen and not has_ended


def _warn_of_changed_preset(run: RunFolder, config: RunConfig, options: TrainOptions) -> None:
    record = run.record
    with suppress(UserError):  # today's dgcli may refuse what an earlier one began
        today = identity.resolve_like(record, record.request, config.dataset, options.preset_changes)
        changes = identity.changed_settings(record, today)
        if changes:
            warn(f"{run.path} keeps what it began with: {identity.describe_changes(changes)}. --restart takes today's.")


def _announce(config: RunConfig, device: torch.device, run: RunFolder) -> None:
    sources = ", ".join(config.sources) or "official training split"
    targets = ", ".join(config.targets) or "no target"
    say(f"{config.label} on {config.dataset.name}: {sources} -> {targets}, trial {config.request.trial}")
    say(f"Preset {config.preset}: {_recipe(config)}, {config.precision} on {hardware.describe(device)}")
    say(f"Run: {run.path}")


def _recipe(config: RunConfig) -> str:
    backbone = "a backbone that the model search chooses" if config.backbone == AUTO else config.backbone
    if config.frozen is None:
        return f"{backbone} (frozen or fine-tuned)"
    if config.model_search and not config.frozen:
        return f"{backbone} (fine-tuned)"
    manner = "fine-tuned" if config.pretrained else "from scratch"
    if config.frozen:
        manner = "frozen"
    return f"{backbone} ({manner}), {config.image_size} px, {config.steps} steps"


def _report_again(run: RunFolder, trackers: Sequence[str]) -> None:
    """Repeats the warnings of a run that has ended, and sends its log to any tracker that lacks it."""
    say("This run has already ended. --restart trains it again.")
    with tracking(run, trackers):
        for warning in train_result(run).get("warnings", []):
            warn(warning)
