"""`dgcli train`: start a run, resume an unfinished one, or report a finished one."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch

from dgcli.config import no_effect
from dgcli.config.recipe import Defaults, Recipe, default_preset
from dgcli.config.request import Request
from dgcli.config.settings import AUTO
from dgcli.core import devices
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.files import remove_partials
from dgcli.core.log import say, warn
from dgcli.core.paths import StrPath
from dgcli.data.near_copies import describe_near_copies
from dgcli.dataset.manifest import Dataset
from dgcli.runs import identity
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import RunFolder
from dgcli.runs.public import TrainResult, outcome
from dgcli.runs.records import RESULT_FORMAT, RUN_FORMAT, Failure, InitialWeights, Purpose, Result
from dgcli.training.listeners import JsonLinesLog, Listener, ProgressBar, StepCallback
from dgcli.training.loop import Diverged, Loop, UnfitBatch
from dgcli.training.new_source import estimate_for_new_source
from dgcli.training.results import conclude, reading_images
from dgcli.training.setup import TrainingSetup


def train(
    request: Request | None = None,
    *,
    out: StrPath | None = None,
    device: str = "auto",
    workers: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> TrainResult:
    """Train one model, select it on the sources, and score it on the target. Returns what `--json` prints.

    The same request again resumes an unfinished run, and reports a finished one. `out` is the run's folder, `workers`
    the number of threads that load images, and `on_progress(done, steps)` is called after each step.
    """
    return train_for("result", request or Request(), out, device, workers, on_progress)


@devices.restoring_torch_state()
def train_for(
    purpose: Purpose,
    request: Request,
    out: StrPath | None,
    device: str,
    workers: int | None,
    on_progress: Callable[[int, int], object] | None,
) -> TrainResult:
    if workers is not None and workers < 0:
        raise UserError(f"--workers cannot be negative, as {workers} is.")
    where = devices.choose_device(device)
    dataset = open_dataset(request.dataset)
    defaults = Defaults(default_preset(dataset.kind, gpu=where.type == "cuda"), devices.fastest_precision(where))
    if out:
        RunFolder(Path(out)).check_ours()
    run, recipe = identity.locate(request, dataset, defaults, Path(out) if out else None)
    with run.claimed():
        if run.record_file.exists():
            identity.check_same(run, recipe, dataset)
        _announce(recipe, dataset, where, run)
        if run.result() is None:
            remove_partials(run.path)
            listeners = [JsonLinesLog(run), ProgressBar(), *([StepCallback(on_progress)] if on_progress else [])]
            with devices.explaining_memory_errors():
                pilot = run.record.pilot if run.record_file.exists() else None
                _execute(TrainingSetup(recipe, dataset, where, workers, pilot), run, listeners, purpose)
        else:
            say("This run has already ended.")
            for warning in outcome(run).get("warnings", []):
                warn(warning)
        run.checkpoint_file.unlink(missing_ok=True)
    if isinstance(result := run.result(), Failure):
        raise DgcliError(f"{run.path} failed: {result.error}")
    return outcome(run)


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


def _execute(setup: TrainingSetup, run: RunFolder, listeners: list[Listener], purpose: Purpose) -> None:
    spec = setup.spec
    weights = InitialWeights(name=spec.backbone.name, digest=spec.backbone_digest, head=setup.head_digest)
    if not run.record_file.exists():
        machine = {"device": devices.describe(setup.device), "threads": torch.get_num_threads()}
        machine["runtime"] = "+".join(dict.fromkeys(spec.runtimes)) or "torch"
        record = identity.new_record(setup.recipe, setup.dataset, weights, machine, purpose)
        RUN_FORMAT.write(run.record_file, record.model_copy(update={"pilot": setup.pilot} if setup.pilot else {}))
    elif setup.recipe.settings.pretrained and run.record.weights["digest"] != weights["digest"]:
        raise UserError(f"The weights of {weights['name']} have changed since {run.path} began. Choose another --out.")
    early = [*no_effect.before_training(setup.recipe), *setup.splits.warnings]
    early += setup.pilot.warnings if setup.pilot else []
    early += describe_near_copies(setup.dataset, setup.splits)
    for warning in early:
        warn(warning)
    try:
        with reading_images(run, setup.dataset, setup.splits):
            result = _fit_and_score(setup, run, listeners, early)
    except UnfitBatch:
        for file in (run.record_file, run.log_file, run.seen_file, run.trained_file):  # it can never run
            file.unlink()
        raise
    RESULT_FORMAT.write(run.result_file, result)


def _fit_and_score(
    setup: TrainingSetup, run: RunFolder, listeners: list[Listener], warnings: list[str]
) -> Result | Failure:
    loop = Loop(setup, run, listeners)
    try:
        # An adapter's steps are too small to share out: more threads only wait, and on a busy machine for long.
        with devices.one_core_per_call() if setup.frozen else nullcontext():
            selection = loop.fit()
    except Diverged as error:
        return Failure(status="failed", error=str(error), seconds=loop.elapsed())
    if setup.frozen:
        setup.frozen.share(run.backbone_file)
    result = conclude(run, setup.network, setup.spec, loop.validator, setup.splits, selection, loop.elapsed(), warnings)
    if estimate := estimate_for_new_source(setup):
        return result.model_copy(update={"new_source": estimate})
    return result
