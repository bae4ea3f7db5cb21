"""The time and disk that a sweep still needs. Nothing is run, downloaded or written to find them."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.auto.budget import DEFAULT_MINUTES
from dgcli.core.errors import UserError
from dgcli.core.messages import counted, first_few
from dgcli.core.sample_sizes import CALIBRATION_IMAGES
from dgcli.data.image_cache import cached_image_size
from dgcli.models.backbone_sizes import backbone_size
from dgcli.runs.folder import RunFolder
from dgcli.sweep.jobs import Job
from dgcli.sweep.splits import NO_TARGET
from dgcli.sweep.sweep import Outcome

# Each pair is the fastest and the slowest case. The CPU's follow from docs/performance.md and docs/results.md.
_STEP_SECONDS = (0.003, 0.015)
_TRAINING_GMACS_PER_CORE = (27, 7)
_EXTRACTION_GMACS_PER_CORE = (200, 20)
_TRAINING_GMACS_PER_GPU = (8000, 800)
_EXTRACTION_GMACS_PER_GPU = (24000, 2400)

_RUNS_READ_PER_ROW = 3
_RECORD_BYTES = 30_000
_ADAPTER_BYTES = 1_000_000
_SEARCHED_MODEL_BYTES = 90_000_000
_MODELS_IN_A_CHECKPOINT = 4  # the weights, the best weights, and Adam's two moments

_ASSUMED_AT_ONCE = 32

_MEASURED = "Time is scaled from this folder's finished runs of the same method, or else of ERM, on their hardware."
_CPU_RATES = "Time rests on ERM's speed on the CPUs in docs/performance.md, scaled by backbone, images and cores."
_GPU_RATES = "Time assumes that a GPU trains ResNet-50 on 200 to 2,000 images a second. That is not a measurement."
_SEARCH = "Jobs take seconds if the model search chooses frozen features, and most of --minutes if it fine-tunes."
_FEATURES = "It includes computing the frozen features once, which takes no time if they are cached."
_UNPREPARED = "The features and caches of a dataset that is not prepared yet are left out."
_NOT_COUNTED = (
    "Disk is for the kept models, the checkpoints of {running} at once, and whole caches. "
    "Not counted: downloads, start-up, a method's own networks, --adapt, --explain and any queue."
)


@dataclass
class Cost:
    """Seconds in the fastest and the slowest case, and bytes."""

    seconds: tuple[float, ...] = (0.0, 0.0)
    disk: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        seconds = tuple(a + b for a, b in zip(self.seconds, other.seconds, strict=True))
        return Cost(seconds, self.disk + other.disk)


@dataclass
class Estimate:
    """The cost of the unfinished jobs, with their times added up as if they ran one after another."""

    rows: dict[str, Cost | None] = field(default_factory=dict)
    """None for a row about whose backbone nothing is known."""
    total: Cost | None = None
    at_once: int | None = None
    """How many jobs run at a time, or None if a cluster decides that."""
    basis: list[str] = field(default_factory=list)


class _Sample(NamedTuple):
    """What a finished run cost."""

    seconds_per_unit: float
    model_bytes: int


def estimate(outcome: Outcome, *, gpu: bool, cores: int, at_once: int | None) -> Estimate:
    """Estimates each row from finished runs like it, or else from its backbone's size. A job has so many `cores`."""
    jobs_by_row: dict[str, list[Job]] = {job.row: [] for job in outcome.jobs}
    for job in outcome.jobs:
        if job.folder not in outcome.done and job.folder not in outcome.failures:
            jobs_by_row[job.row].append(job)
    samples = _finished_runs(outcome.folder, gpu)
    training_rates = _TRAINING_GMACS_PER_GPU if gpu else [cores * rate for rate in _TRAINING_GMACS_PER_CORE]
    extraction_rates = _EXTRACTION_GMACS_PER_GPU if gpu else [cores * rate for rate in _EXTRACTION_GMACS_PER_CORE]

    rows: dict[str, Cost | None] = {}
    caches: dict[tuple, Cost] = {}
    basis = []
    largest_model = 0
    for row, jobs in jobs_by_row.items():
        if not jobs:
            rows[row] = Cost()
            continue
        config = jobs[0].config
        values = outcome.values_of(jobs[0])
        size = backbone_size(config.backbone, config.image_size)
        kind = _kind(config.dataset.name, config.preset, config.overrides)
        alike = samples.get((*kind, config.algorithm)) or samples.get((*kind, "erm"))
        units = sum(_work_units(outcome.values_of(job), job.config.sources) for job in jobs)
        may_fine_tune = config.model_search and not config.frozen
        if may_fine_tune:  # the search is shared by a row's trials, and takes about half the time
            planned = 60 * (config.minutes or DEFAULT_MINUTES)
            seconds = [len(jobs) * _STEP_SECONDS[0] * values["steps"], len(jobs) * planned / 2]
            caches.update({(config.dataset.name, job.split): Cost((0, planned / 2)) for job in jobs})
            model_bytes = _SEARCHED_MODEL_BYTES
            basis.append(_SEARCH)
        elif alike:
            paces = [sample.seconds_per_unit for sample in alike]
            seconds = [units * min(paces), units * max(paces)]
            model_bytes = max(sample.model_bytes for sample in alike)
            basis.append(_MEASURED)
        elif size:
            gmacs = 0 if config.frozen else units * size.gmacs
            steps = len(jobs) * values["steps"]
            seconds = [steps * step + gmacs / rate for step, rate in zip(_STEP_SECONDS, training_rates, strict=True)]
            weight_bytes = _ADAPTER_BYTES if config.frozen else round(4 * size.parameters)
            model_bytes = weight_bytes + 2 * CALIBRATION_IMAGES * size.features
            basis.append(_GPU_RATES if gpu else _CPU_RATES)
        else:
            rows[row] = None
            continue
        rows[row] = Cost(tuple(seconds), _kept_models(jobs, outcome.keep) * model_bytes + len(jobs) * _RECORD_BYTES)
        largest_model = max(largest_model, model_bytes)

        images = len(config.dataset.samples)
        if not images:
            basis.append(_UNPREPARED)
        elif config.frozen is not False and size and not alike:
            extraction = tuple(images * size.gmacs / rate for rate in extraction_rates)
            disk = round(4 * (size.parameters + images * size.features))
            caches[config.dataset.name, size] = Cost(extraction, disk)
        elif config.image_cache != "none":
            width, height = cached_image_size(config.dataset, config.image_cache, config.image_size)  # type: ignore[arg-type]
            caches[config.dataset.name, width, height] = Cost(disk=3 * images * width * height)

    unfinished = sum(map(len, jobs_by_row.values()))
    running = min(at_once or _ASSUMED_AT_ONCE, unfinished)
    checkpoints = Cost(disk=running * _MODELS_IN_A_CHECKPOINT * largest_model)
    total = sum([*filter(None, rows.values()), *caches.values()], checkpoints)
    if any(max(cache.seconds) for cache in caches.values()):
        basis.append(_FEATURES)
    if basis:
        basis.append(_NOT_COUNTED.format(running=counted(running, "job")))
    unknown = {jobs_by_row[row][0].config.backbone: None for row, cost in rows.items() if cost is None}
    if unknown:
        basis.append(f"The size of {first_few(unknown)} is not known. Let one job finish, and ask again.")
    return Estimate(rows, None if unknown else total, at_once and running, list(dict.fromkeys(basis)))


def _kind(dataset: str, preset: str, overrides: dict[str, Any]) -> tuple:
    """Returns what the runs of a method must share for one's pace to stand for another's."""
    return dataset, preset, *(overrides.get(name) for name in ("backbone", "frozen", "image_size", "precision"))


def _work_units(values: dict[str, Any], sources: list[str]) -> int:
    """Returns the images that a run trains on or, for a frozen run, whose batch size hardly matters, its steps."""
    if values["frozen"] is not False:
        return values["steps"]
    return values["steps"] * values["batch_size"] * max(len(sources), 1)  # a WILDS run names no sources


def _kept_models(jobs: list[Job], keep: str) -> int:
    if keep == "all" or jobs[0].request.targets == NO_TARGET:
        return len(jobs)
    return len({(job.split, job.request.trial) for job in jobs if not job.pair})


def _finished_runs(sweep: Path, gpu: bool) -> dict[tuple, list[_Sample]]:
    """Returns, by kind and method, the cost of a few runs of each row that kept a model, on this type of device."""
    samples = defaultdict(list)
    for row in sweep.glob("*/*/"):
        for model_file in islice(row.glob("*/*/model.safetensors"), _RUNS_READ_PER_ROW):
            run = RunFolder(model_file.parent)
            with suppress(UserError, OSError):  # a damaged run is its job's failure, and a running sweep drops models
                record = run.record
                result = run.result()
                if result and record.environment.get("device", "").startswith("cuda") == gpu:
                    units = _work_units(record.settings | record.hparams, record.sources)
                    # A frozen backbone is a link to the cache's.
                    files = [file for file in run.path.glob("*.safetensors") if not file.name.startswith("backbone")]
                    key = (*_kind(record.dataset["name"], record.preset, record.overrides), record.algorithm)
                    samples[key].append(_Sample(result.seconds / units, sum(file.stat().st_size for file in files)))
    return samples
