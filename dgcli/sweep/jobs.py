"""Listing and checking a sweep's jobs. Nothing is written here."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.algorithms import registry
from dgcli.auto import candidates
from dgcli.config import presets
from dgcli.config.names import SettingNames
from dgcli.config.request import SETTING_FLAGS, Request
from dgcli.config.resolve import resolve, setting_names
from dgcli.config.run_config import AUTO, RunConfig
from dgcli.core.errors import UserError
from dgcli.core.files import digest_of
from dgcli.core.names import choose, find, slug
from dgcli.dataset.manifest import Dataset
from dgcli.models.backbone_names import check_backbone_name
from dgcli.runs import migrate
from dgcli.runs.folder import runs_under
from dgcli.runs.records import Purpose
from dgcli.sweep.datasets import find_datasets
from dgcli.sweep.spec import Variant
from dgcli.sweep.splits import Split, splits_of

MOST_ROWS = 2_000
MOST_JOBS = 250_000


@dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    row: str
    """The dataset's folder, and in it that of the method with its settings."""
    split: str
    request: Request
    config: RunConfig = field(compare=False, repr=False)
    """That of the first trial and draw on this split."""
    pair: bool
    """Whether it holds out two domains, and so serves only the leave-one-out rule."""

    @property
    def purpose(self) -> Purpose:
        return "leave-one-out" if self.pair else "result"

    @property
    def folder(self) -> str:
        return f"{self.row}/{self.split}/trial{self.request.trial}-draw{self.request.draw}"


def list_jobs(
    variants: list[Variant],
    selection: str,
    default_preset: Callable[[Dataset], str],
    sweep: Path,
    planned: Collection[str] = (),
    *,
    fixed: Collection[str] = (),
    dry_run: bool = False,
) -> tuple[list[Job], dict[str, Dataset]]:
    """Returns the variants' jobs, and their datasets by the names that the requests use.

    A row's trial finishes before the next begins, so that early results are complete and losers are known early.

    Args:
        planned: The jobs that earlier commands planned in the folder `sweep`.
        fixed: Keys that name a row even at their default value, because a random search is to follow.
    """
    located = find_datasets([name for variant in variants for name in variant.dataset or [""]], dry_run=dry_run)
    datasets = dict(located.values())
    grids = _list_grids(variants, located, selection, default_preset)
    folders = _RowFolders(sweep, planned)
    searches = any(variant.draws != 1 for variant in variants)
    jobs: dict[str, Job] = {}
    for grid in grids:
        for values in itertools.product(*grid.choices.values()):
            request = replace(grid.request, overrides=dict(zip(grid.choices, values, strict=True)))
            configs = [_checked_config(request, split, grid) for split in grid.splits]
            if not searches:
                overrides = _without_defaults(configs[0], fixed, folders)
                if overrides != request.overrides:
                    request = replace(request, overrides=overrides)
                    configs = [_checked_config(request, split, grid) for split in grid.splits]
            row = folders.name(configs[0])
            first_jobs = [_first_job(row, split, config) for split, config in zip(grid.splits, configs, strict=True)]
            for job in _all_trials_and_draws(first_jobs, grid.variant):
                jobs.setdefault(job.folder, job)
    return sorted(jobs.values(), key=lambda job: (job.request.dataset, job.request.trial)), datasets


class _Grid(NamedTuple):
    """A variant's rows for one method and dataset: one for each combination of the choices."""

    variant: Variant
    dataset: Dataset
    splits: list[Split]
    request: Request
    choices: dict[str, list[Any]]


def _list_grids(
    variants: list[Variant],
    located: Mapping[str, tuple[str, Dataset]],
    selection: str,
    default_preset: Callable[[Dataset], str],
) -> list[_Grid]:
    """Returns the variants' grids. A few lines can ask for billions of jobs, so they are counted before any is made."""
    grids = []
    rows = 0
    jobs = 0
    for variant in variants:
        chosen = dict(located[name] for name in variant.dataset or [""])
        all_domains = [domain for dataset in chosen.values() for domain in dataset.domains]
        for name, dataset in chosen.items():
            base = Request(
                dataset=name,
                preset=variant.preset or default_preset(dataset),
                seed=variant.seed,
                track_target=selection != "training-domain",
            )
            splits = splits_of(variant, dataset, selection, all_domains)
            shared = _shared_by_all_methods(variant, base, dataset)
            for algo in variant.algo:
                choices = shared | _choices_for(algo, variant)
                combinations = math.prod(map(len, choices.values()))
                rows += combinations
                jobs += combinations * len(splits) * (variant.trials or 1) * (variant.draws or 1)
                if rows > MOST_ROWS or jobs > MOST_JOBS:
                    raise UserError(
                        f"This sweep is over the limit of {MOST_ROWS:,} rows or {MOST_JOBS:,} jobs for one command. "
                        "Ask for fewer trials, draws or grid values, or run it in parts with --algo or --dataset."
                    )
                grids.append(_Grid(variant, dataset, splits, replace(base, algo=algo), choices))
    return grids


def _shared_by_all_methods(variant: Variant, request: Request, dataset: Dataset) -> dict[str, list[Any]]:
    """Returns what one method needs of the model search's choice. All take it, or their rows could not be compared."""
    lineage = presets.lineage(choose(request.preset or AUTO, presets.presets(), "preset"), dataset)
    needs = [method.needs for algo in variant.algo for method in registry.parse(algo)]
    if len(variant.algo) < 2 or not any(section.get("model_search") for section in lineage):
        return {}
    shared: dict[str, list[Any]] = {}
    if any(need.of_backbone for need in needs):
        shared["frozen"] = [False]
    if any(need.convolutions for need in needs):
        shared["backbone"] = [candidates.CONVOLUTIONAL]
    return shared


def _choices_for(algo: str, variant: Variant) -> dict[str, list[Any]]:
    known = setting_names(algo)
    names = {key: find(key, known) for key in variant.grid}
    return {name: variant.grid[key] for key, name in names.items() if name}


def _checked_config(request: Request, split: Split, grid: _Grid) -> RunConfig:
    request = replace(request, targets=split.targets, sources=split.sources)
    try:
        config = resolve(request, grid.dataset)
        if config.backbone != AUTO and "backbone" in config.overrides:
            check_backbone_name(config.backbone)
        if grid.variant.draws != 1:
            resolve(replace(request, draw=1), grid.dataset)
    except UserError as error:
        held_out = f" without {' and '.join(split.targets)}" if split.targets else ""
        raise UserError(f"{request.algo} on {grid.dataset.name}{held_out}: {error}") from None
    return config


def _first_job(row: str, split: Split, config: RunConfig) -> Job:
    pair = len(split.targets) == 2 and not split.sources
    return Job(row, split.folder(config.dataset.domains), config.request, config, pair)


class _RowFolders:
    """The rows that a sweep's folder has already."""

    def __init__(self, sweep: Path, planned: Collection[str]) -> None:
        self.sweep = sweep
        self.planned = planned
        self.planned_rows = {job.rsplit("/", 2)[0] for job in planned}
        self.searched_rows = {job.rsplit("/", 2)[0] for job in planned if not job.endswith("-draw0")}

    def name(self, config: RunConfig) -> str:
        return migrate.sweep_row(self.sweep, self.planned, config.overrides, config.code, partial(_row_name, config))

    def has(self, config: RunConfig) -> bool:
        row = self.name(config)
        return row in self.planned_rows or (self.sweep / row).is_dir()

    def holds_fixed(self, config: RunConfig, values: Mapping[str, Any]) -> bool:
        """Returns whether the config's row has just these values: no random draws, and no earlier preset's."""
        row = self.name(config)
        run = next(runs_under(self.sweep / row), None)
        stored: dict[str, Any] = {}
        with suppress(UserError):  # its own job reports a damaged run
            if run:
                record = run.record.before_search()
                stored = record.settings | record.hparams
        return row not in self.searched_rows and all(stored.get(name, value) == value for name, value in values.items())


def _without_defaults(config: RunConfig, fixed: Collection[str], folders: _RowFolders) -> dict[str, Any]:
    """Returns the request's values less those that change nothing, so that a row is not trained under two names.

    This is for a sweep without random draws. With them, a default that is kept out of the search makes another row.
    """
    if not config.overrides or folders.has(config):
        return config.request.overrides
    names = SettingNames(config.methods)
    plain = config
    for key in config.request.overrides:
        if names.stored_name(key) in config.overrides and not find(key, fixed):
            others = {other: value for other, value in plain.request.overrides.items() if other != key}
            with suppress(UserError):  # the other values need this one
                candidate = resolve(replace(plain.request, overrides=others), config.dataset)
                if (candidate.settings, candidate.hparams) == (config.settings, config.hparams):
                    plain = candidate
    dropped = {name: value for name, value in config.overrides.items() if name not in plain.overrides}
    return (plain if dropped and folders.holds_fixed(plain, dropped) else config).request.overrides


def _row_name(config: RunConfig, overrides: Mapping[str, Any], code: Mapping[str, str]) -> str:
    """Returns a row's folder. Other settings get another one; the same settings, however spelt, get the same."""
    seed = config.request.seed
    shown = [f"{name} {value}" for name, value in sorted(overrides.items()) if name not in SETTING_FLAGS]
    row = slug(" ".join([config.algorithm, config.preset, *shown]))
    if overrides or seed is not None:
        row += f"-{digest_of([config.algorithm, config.preset, overrides, seed])[:8]}"
    if code:
        row += f"-code-{digest_of(code)[:8]}"
    return f"{slug(config.dataset.name)}/{row}"


def _all_trials_and_draws(first_jobs: list[Job], variant: Variant) -> Iterator[Job]:
    for trial, draw, job in itertools.product(range(variant.trials or 1), range(variant.draws or 1), first_jobs):
        yield replace(job, request=replace(job.request, trial=trial, draw=draw))
