"""`dgcli train`: one run, on one device or several, in pieces that shrink until they fit."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from dgcli.algorithms.method_files import pointing_at_method_files
from dgcli.config.request import Request
from dgcli.core.devices import choose_device, find_device, release_memory, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.group import joined_group, torchrun_size
from dgcli.core.log import say
from dgcli.core.names import as_names
from dgcli.core.paths import StrPath
from dgcli.runs.public import TrainResult
from dgcli.training.execute import execute, plan
from dgcli.training.launch import Launch
from dgcli.training.members import take_part
from dgcli.training.pieces import PieceTooLarge
from dgcli.training.processes import train_in_processes
from dgcli.training.trackers import choose_trackers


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
    """Train one model, select it on the sources, and score it on the target. Returns what `--json` prints.

    The same request again resumes an unfinished run, and reports a finished one, unless `restart` replaces it. `out` is
    the run's folder, `workers` the number of threads that load images, `log` names trackers, and
    `on_progress(done, steps)` is called after each step. `devices` GPUs or CPU processes share the run; under torchrun
    it is the world size.
    """
    launch = Launch(Path(out) if out else None, device, workers, on_progress, restart, as_names(log), devices)
    return train_for(request or Request(), launch)


@restoring_torch_state()
@pointing_at_method_files()
def train_for(request: Request, launch: Launch) -> TrainResult:
    if launch.workers is not None and launch.workers < 0:
        raise UserError(f"--workers cannot be negative, as {launch.workers} is.")
    if launch.devices < 1:
        raise UserError(f"--devices must be 1 or more, not {launch.devices}.")
    launch, device = replace(launch, log=choose_trackers(launch.log)), find_device(launch.device)
    if launch.devices > 1 and torchrun_size() > 1:
        return _under_torchrun(request, launch, device)
    while True:
        try:
            if launch.devices > 1 and _needs_processes(request, launch, device):
                return train_in_processes(request, launch, device.type)
            return execute(request, launch, choose_device(launch.device))
        except PieceTooLarge as error:
            # A step that stopped half way may have changed a method's state, so the last checkpoint is taken up.
            say(f"{error} Resuming with that.")
            launch = replace(launch, piece_size=error.smaller, restart=False)
        finally:
            release_memory(device)


def _check_devices(launch: Launch, device: torch.device, count: int) -> None:
    if device.type == "mps" or ":" in launch.device:
        raise UserError(
            f"--device {device} is one device, and the run has {launch.devices} processes. Give --device cuda or cpu; "
            "CUDA_VISIBLE_DEVICES chooses among GPUs."
        )
    if device.type == "cuda" and (present := torch.cuda.device_count()) < count:
        raise UserError(
            f"{count} processes need a GPU each, and this machine has {present}. Use fewer, or --device cpu."
        )


def _needs_processes(request: Request, launch: Launch, device: torch.device) -> bool:
    _check_devices(launch, device, launch.devices)
    _, _, run, recipe = plan(request, launch, device)
    return not recipe.settings.frozen and (launch.restart or not run.result_file.exists())


def _under_torchrun(request: Request, launch: Launch, device: torch.device) -> TrainResult:
    size = torchrun_size()
    here, rank = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    if launch.devices not in (size, here):
        raise UserError(f"torchrun started {size} processes, but --devices is {launch.devices}. Leave out --devices.")
    _check_devices(launch, device, max(here, rank + 1))
    device = choose_device(f"cuda:{rank}" if device.type == "cuda" else "cpu")
    with joined_group(device) as group:
        return take_part(request, replace(launch, devices=size), device, group)
