"""`dgcli train`: start a run, resume an unfinished one, or report a finished one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dgcli.algorithms.method_files import MethodError, files_of, pointing_at_method_files
from dgcli.config import no_effect
from dgcli.config.recipe import Defaults, Recipe, default_preset, resolve
from dgcli.config.request import Request
from dgcli.config.settings import AUTO
from dgcli.core import devices
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.files import remove_partials
from dgcli.core.log import say, warn
from dgcli.core.names import as_names
from dgcli.core.paths import StrPath
from dgcli.data.near_copies import describe_near_copies
from dgcli.dataset.manifest import Dataset
from dgcli.runs import identity
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import RunFolder
from dgcli.runs.public import TrainResult, outcome
from dgcli.runs.records import RESULT_FORMAT, Failure, InitialWeights, Purpose, Result
from dgcli.training.listeners import JsonLinesLog, Listener, ProgressBar, StepCallback
from dgcli.training.loop import Diverged, Loop, UnfitBatch
from dgcli.training.new_source import estimate_for_new_source
from dgcli.training.results import conclude, reading_images
from dgcli.training.second_pass import SecondPass, trained_on_validation
from dgcli.training.setup import TrainingSetup
from dgcli.training.trackers import choose_trackers, tracking


@dataclass(frozen=True)
class Launch:
    """Where and how a request is carried out."""

    out: Path | None = None
    device: str = "auto"
    workers: int | None = None
    on_progress: Callable[[int, int], object] | None = None
    restart: bool = False
    log: Sequence[str] = ()
    devices: int = 1
    purpose: Purpose = "result"
    earlier_preset: Mapping[str, Any] = field(default_factory=dict)


def train(
    request: Request | None = None,
    *,
    out: StrPath | None = None,
    device: str = "auto",
    workers: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    restart: bool = False,
    log: str | Sequence[str] = (),
) -> TrainResult:
    """Train one model, select it on the sources, and score it on the target. Returns what `--json` prints.

    The same request again resumes an unfinished run, and reports a finished one, unless `restart` replaces it. `out` is
    the run's folder, `workers` the number of threads that load images, `log` names trackers, and
    `on_progress(done, steps)` is called after each step.
    """
    launch = Launch(Path(out) if out else None, device, workers, on_progress, restart, as_names(log))
    return train_for(request or Request(), launch)


def machine_defaults(dataset: Dataset, device: torch.device) -> Defaults:
    return Defaults(default_preset(dataset.kind, gpu=device.type == "cuda"), devices.fastest_precision(device))


@devices.restoring_torch_state()
@pointing_at_method_files()
def train_for(request: Request, launch: Launch) -> TrainResult:
    if launch.workers is not None and launch.workers < 0:
        raise UserError(f"--workers cannot be negative, as {launch.workers} is.")
    launch = replace(launch, log=choose_trackers(launch.log))
    where = devices.choose_device(launch.device)
    dataset = open_dataset(request.dataset)
    defaults = replace(machine_defaults(dataset, where), earlier_preset=launch.earlier_preset)
    if launch.out:
        RunFolder(launch.out).check_ours()
    run, recipe = identity.locate(request, dataset, defaults, launch.out, afresh=launch.restart)
    with run.claimed():
        resumes = run.record_file.exists() and not launch.restart
        if resumes:
            identity.check_same(run, recipe, dataset, ", or replace it with --restart")
            _warn_of_changed_preset(run, dataset, defaults)
        _announce(recipe, dataset, where, run)
        if resumes and run.result():
            say("This run has already ended. --restart trains it again.")
            with tracking(run, launch.log):
                for warning in outcome(run).get("warnings", []):
                    warn(warning)
        else:
            remove_partials(run.path)
            with devices.explaining_memory_errors():
                setup = TrainingSetup(recipe, dataset, where, launch.workers, run.record.pilot if resumes else None)
                _begin(setup, run, launch, resumes)
                _execute(setup, run, launch)
        run.drop_checkpoints()
    if isinstance(result := run.result(), Failure):
        raise DgcliError(f"{run.path} failed: {result.error}")
    return outcome(run)


def _warn_of_changed_preset(run: RunFolder, dataset: Dataset, defaults: Defaults) -> None:
    record = run.record
    with suppress(UserError):  # today's dgcli may refuse what an earlier one began
        today = replace(identity.defaults_of(record), earlier_preset=defaults.earlier_preset)
        if changed := identity.changed_since(record, resolve(record.request, dataset, today)):
            warn(f"{run.path} keeps what it began with: {identity.describe_changes(changed)}. --restart takes today's.")


def _announce(recipe: Recipe, dataset: Dataset, device: torch.device, run: RunFolder) -> None:
    settings = recipe.settings
    domains = f"{', '.join(recipe.sources) or 'official training split'} -> {', '.join(recipe.targets) or 'no target'}"
    manner = "frozen" if settings.frozen else "fine-tuned" if settings.pretrained else "from scratch"
    backbone = "a backbone that a pilot chooses" if settings.backbone == AUTO else settings.backbone
    say(f"{recipe.label} on {dataset.name}: {domains}, trial {recipe.request.trial}")
    say(
        f"Preset {recipe.preset}: {backbone} ({manner}), {settings.image_size} px, {settings.steps} steps, "
        f"{settings.precision} on {devices.describe(device)}"
    )
    say(f"Run: {run.path}")


def _begin(setup: TrainingSetup, run: RunFolder, launch: Launch, resumes: bool) -> None:
    """Nothing is replaced before this, so that a restart that is refused loses nothing."""
    spec = setup.spec
    weights = InitialWeights(name=spec.backbone.name, digest=spec.backbone_digest, head=setup.head_digest)
    if not resumes:
        if run.record_file.exists():
            say("Restarting: the earlier model and results in this folder are replaced.")
            run.reset()
        machine = {"device": devices.describe(setup.device), "threads": torch.get_num_threads()}
        machine["runtime"] = "+".join(dict.fromkeys(spec.runtimes)) or "torch"
        record = identity.new_record(setup.recipe, setup.dataset, weights, machine, launch.purpose)
        run.write_record(record.model_copy(update={"pilot": setup.pilot} if setup.pilot else {}))
    elif setup.recipe.settings.pretrained and run.record.weights["digest"] != weights["digest"]:
        raise UserError(f"The weights of {weights['name']} have changed since {run.path} began. Choose another --out.")
    for method, file in files_of(setup.recipe.methods).items():
        file.copy_to(run.code_folder / method.name)


def _execute(setup: TrainingSetup, run: RunFolder, launch: Launch) -> None:
    early = [*no_effect.before_training(setup.recipe), *setup.splits.warnings]
    early += setup.pilot.warnings if setup.pilot else []
    early += describe_near_copies(setup.dataset, setup.splits)
    for warning in early:
        warn(warning)
    progress: list[Listener] = [ProgressBar(), *([StepCallback(launch.on_progress)] if launch.on_progress else [])]
    seen = trained_on_validation(setup.splits) if setup.recipe.has_second_pass else setup.splits
    try:
        with tracking(run, launch.log) as trackers, pointing_at_method_files():
            with reading_images(run, setup.dataset, seen):
                result = _fit_and_score(setup, run, [JsonLinesLog(run), *trackers], progress, early)
            RESULT_FORMAT.write(run.result_file, result)
    except (UnfitBatch, MethodError):
        if setup.learner.updates == 0:  # it can never run
            for method, file in files_of(setup.recipe.methods).items():
                file.remove_from(run.code_folder / method.name)
            run.discard()
        raise


def _fit_and_score(
    setup: TrainingSetup, run: RunFolder, logs: list[Listener], progress: list[Listener], warnings: list[str]
) -> Result | Failure:
    loop = Loop(setup, run, [*logs, *progress])
    try:
        # An adapter's steps are too small to share out: more threads only wait, and on a busy machine for long.
        with devices.one_core_per_call() if setup.frozen else nullcontext():
            selection = loop.fit()
            if setup.recipe.has_second_pass:
                loop = SecondPass(loop, selection, run, progress)
                selection = loop.fit()
    except Diverged as error:
        return Failure(status="failed", error=str(error), seconds=loop.elapsed())
    if setup.frozen:
        setup.frozen.share(run.backbone_file)
    network, seconds = loop.setup.network, loop.elapsed()
    result = conclude(run, network, setup.spec, loop.validator, setup.splits, selection, seconds, warnings)
    if estimate := estimate_for_new_source(setup):
        return result.model_copy(update={"new_source": estimate})
    return result
