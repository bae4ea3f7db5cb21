"""`dgcli train`: start a run, go on with an unfinished one, or report a finished one."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from builders.base.errors import DgcliError, UserError
from builders.base.files import remove_partials
from builders.base.hardware import one_core_per_call
from builders.base.progress import say
from builders.manifest import Dataset
from dgcli.algorithms.hparams import build
from dgcli.models import devices
from dgcli.runs import record
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import RESULT_FORMAT, RUN_FORMAT, Run
from dgcli.runs.recipe import Recipe, resolve
from dgcli.runs.request import Request
from dgcli.runs.settings import Settings
from dgcli.training.job import Job
from dgcli.training.loop import Diverged, Loop
from dgcli.training.results import conclude, outcome


def train(
    request: Request,
    *,
    out: Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    if workers is not None and workers < 0:
        raise UserError(f"--workers cannot be negative, as {workers} is.")
    where = devices.choose_device(device)
    dataset = open_dataset(request.dataset)
    recipe = resolve(request, dataset, gpu=where.type != "cpu")
    run = Run(out or record.default_folder(recipe, dataset))
    with run.claimed():
        recipe = _as_stored(recipe, run, dataset, where)
        _announce(recipe, dataset, where, run)
        if run.result() is None:
            remove_partials(run.path)
            with devices.explaining_memory_errors():
                _execute(Job(recipe, dataset, where, workers), run, on_progress)
        else:
            say("This run has already ended.")
        run.checkpoint_file.unlink(missing_ok=True)
    result = outcome(run)
    if result["status"] == "failed":
        raise DgcliError(f"{run.path} failed: {result['error']}")
    return result


def _as_stored(recipe: Recipe, run: Run, dataset: Dataset, device: torch.device) -> Recipe:
    """What depends on the device or the release is decided once, when the run starts."""
    stored = run.record if run.record_file.exists() else None
    asked = recipe.request
    if stored and (recipe.algorithm, recipe.preset) != (stored["algorithm"], stored["preset"]):
        algo = stored["algorithm"] if asked.algo is None and stored["request"]["algo"] is None else asked.algo
        as_begun = replace(asked, algo=algo, preset=asked.preset or stored["preset"])
        recipe = replace(resolve(as_begun, dataset, gpu=False), request=asked)
    if stored and record.is_same_request(run, asked):
        # The very same command goes on as it began, even if a later release has changed the preset.
        settings = build(Settings, {**asdict(recipe.settings), **stored["settings"]})
        recipe = replace(recipe, settings=settings, hparams={**recipe.hparams, **stored["hparams"]})
    if recipe.settings.precision == "auto":
        precision = stored["settings"]["precision"] if stored else devices.fastest_precision(device)
        recipe = replace(recipe, settings=build(Settings, {**asdict(recipe.settings), "precision": precision}))
    if stored:
        record.check_same(run, record.describe(recipe, dataset))
    return recipe


def _announce(recipe: Recipe, dataset: Dataset, device: torch.device, run: Run) -> None:
    settings = recipe.settings
    domains = f"{', '.join(recipe.sources) or 'official training split'} -> {', '.join(recipe.targets) or 'no target'}"
    manner = "frozen" if settings.frozen else "fine-tuned" if settings.pretrained else "from scratch"
    say(f"{recipe.label} on {dataset.name}: {domains}, trial {recipe.request.trial}")
    say(
        f"Preset {recipe.preset}: {settings.backbone} ({manner}), {settings.image_size} px, {settings.steps} steps, "
        f"{settings.precision} on {devices.describe(device)}"
    )
    say(f"Run: {run.path}")


def _execute(job: Job, run: Run, on_progress: Callable[[int, int], None] | None) -> None:
    weights = {"name": job.card.backbone.name, "digest": job.card.backbone_digest, "head": job.initialisation}
    if not run.record_file.exists():
        environment = {"device": devices.describe(job.device), "threads": torch.get_num_threads(), **record.versions()}
        RUN_FORMAT.write(
            run.record_file,
            {**record.describe(job.recipe, job.dataset), "weights": weights, "environment": environment},
        )
    elif job.recipe.settings.pretrained and run.record["weights"]["digest"] != weights["digest"]:
        raise UserError(f"The weights of {weights['name']} have changed since {run.path} began. Choose another --out.")
    loop = Loop(job, run)
    try:
        # An adapter's steps are too small to share out: more threads only wait, and on a busy machine for long.
        with one_core_per_call() if job.frozen else nullcontext():
            selected = loop.fit(on_progress)
    except Diverged as error:
        RESULT_FORMAT.write(run.result_file, {"status": "failed", "error": str(error), "seconds": loop.elapsed()})
        return
    if job.frozen:
        job.frozen.share(run.backbone_file)
    conclude(run, job.network, job.card, loop.validator, job.splits, selected, loop.elapsed())
