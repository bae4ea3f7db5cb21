"""`dgcli train`: start a run, resume an unfinished one, or report a finished one."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch

from dgcli.config.recipe import Defaults, Recipe, default_preset
from dgcli.config.request import Request
from dgcli.core import devices
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.files import remove_partials
from dgcli.core.log import say
from dgcli.core.paths import StrPath
from dgcli.dataset.manifest import Dataset
from dgcli.runs import identity
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import RunFolder
from dgcli.runs.public import TrainResult, outcome
from dgcli.runs.records import RESULT_FORMAT, RUN_FORMAT, Failure, InitialWeights
from dgcli.training.listeners import JsonLinesLog, Listener, ProgressBar, StepCallback
from dgcli.training.loop import Diverged, Loop
from dgcli.training.results import conclude
from dgcli.training.setup import TrainingSetup


@devices.restoring_torch_state()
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
    if workers is not None and workers < 0:
        raise UserError(f"--workers cannot be negative, as {workers} is.")
    request, where = request or Request(), devices.choose_device(device)
    dataset = open_dataset(request.dataset)
    defaults = Defaults(default_preset(dataset.kind, gpu=where.type != "cpu"), devices.fastest_precision(where))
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
                _execute(TrainingSetup(recipe, dataset, where, workers), run, listeners)
        else:
            say("This run has already ended.")
        run.checkpoint_file.unlink(missing_ok=True)
    if isinstance(result := run.result(), Failure):
        raise DgcliError(f"{run.path} failed: {result.error}")
    return outcome(run)


def _announce(recipe: Recipe, dataset: Dataset, device: torch.device, run: RunFolder) -> None:
    settings = recipe.settings
    domains = f"{', '.join(recipe.sources) or 'official training split'} -> {', '.join(recipe.targets) or 'no target'}"
    manner = "frozen" if settings.frozen else "fine-tuned" if settings.pretrained else "from scratch"
    say(f"{recipe.label} on {dataset.name}: {domains}, trial {recipe.request.trial}")
    say(
        f"Preset {recipe.preset}: {settings.backbone} ({manner}), {settings.image_size} px, {settings.steps} steps, "
        f"{settings.precision} on {devices.describe(device)}"
    )
    say(f"Run: {run.path}")


def _execute(setup: TrainingSetup, run: RunFolder, listeners: list[Listener]) -> None:
    spec = setup.spec
    weights = InitialWeights(name=spec.backbone.name, digest=spec.backbone_digest, head=setup.head_digest)
    if not run.record_file.exists():
        machine = {"device": devices.describe(setup.device), "threads": torch.get_num_threads()}
        RUN_FORMAT.write(run.record_file, identity.new_record(setup.recipe, setup.dataset, weights, machine))
    elif setup.recipe.settings.pretrained and run.record.weights["digest"] != weights["digest"]:
        raise UserError(f"The weights of {weights['name']} have changed since {run.path} began. Choose another --out.")
    loop = Loop(setup, run, listeners)
    try:
        # An adapter's steps are too small to share out: more threads only wait, and on a busy machine for long.
        with devices.one_core_per_call() if setup.frozen else nullcontext():
            step, validation = loop.fit()
    except Diverged as error:
        RESULT_FORMAT.write(run.result_file, Failure(status="failed", error=str(error), seconds=loop.elapsed()))
        return
    if setup.frozen:
        setup.frozen.share(run.backbone_file)
    conclude(run, setup.network, spec, loop.validator, setup.splits, step, validation, loop.elapsed())
