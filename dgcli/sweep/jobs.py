"""From what was asked for to a list of checked jobs. Nothing is written here."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.config.recipe import Defaults, resolve, setting_names
from dgcli.config.request import Request
from dgcli.config.settings import AUTO
from dgcli.config.values import FLAGS
from dgcli.core.errors import UserError
from dgcli.core.files import digest_of
from dgcli.core.names import find, slug
from dgcli.dataset.manifest import Dataset
from dgcli.models.backbone_names import check_backbone_name
from dgcli.runs.folder import runs_under
from dgcli.runs.records import Purpose
from dgcli.sweep.datasets import find_datasets
from dgcli.sweep.spec import Variant
from dgcli.sweep.splits import Split, splits_of


@dataclass(frozen=True)
class Job:
    row: str
    """The dataset's folder, and in it that of the method with its settings."""
    split: str
    request: Request
    frozen: bool
    pair: bool
    """Serves only the leave-one-out rule."""

    @property
    def purpose(self) -> Purpose:
        return "leave-one-out" if self.pair else "result"

    @property
    def folder(self) -> str:
        return f"{self.row}/{self.split}/trial{self.request.trial}-draw{self.request.draw}"


class Jobs(NamedTuple):
    jobs: list[Job]
    datasets: dict[str, Dataset]
    """By the name that requests use."""


def list_jobs(
    variants: list[Variant],
    selection: str,
    default_preset: Callable[[Dataset], str],
    sweep: Path,
    *,
    dry_run: bool = False,
) -> Jobs:
    """A row's trial finishes before the next begins, so that early results are whole and losers are known early."""
    located = find_datasets([name for variant in variants for name in variant.dataset or [""]], dry_run=dry_run)
    datasets = dict(located.values())
    jobs: dict[str, Job] = {}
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
            for request in _rows(variant, base):
                firsts = [_checked(request, dataset, split, variant, sweep) for split in splits]
                for job in _repeated(firsts, variant):
                    jobs.setdefault(job.folder, job)
    return Jobs(sorted(jobs.values(), key=lambda job: (job.request.dataset, job.request.trial)), datasets)


def _rows(variant: Variant, base: Request) -> Iterator[Request]:
    for algo in variant.algo:
        known = setting_names(algo)
        grid = {name: values for key, values in variant.grid.items() if (name := find(key, known))}
        for values in itertools.product(*grid.values()):
            yield replace(base, algo=algo, overrides=dict(zip(grid, values, strict=True)))


def _checked(request: Request, dataset: Dataset, split: Split, variant: Variant, sweep: Path) -> Job:
    request = replace(request, targets=split.targets, sources=split.sources)
    defaults = Defaults(request.preset or "")
    try:
        recipe = resolve(request, dataset, defaults)
        if recipe.settings.backbone != AUTO and "backbone" in recipe.overrides:
            check_backbone_name(recipe.settings.backbone)
        if variant.draws != 1:
            resolve(replace(request, draw=1), dataset, defaults)
    except UserError as error:
        held_out = f" without {' and '.join(split.targets)}" if split.targets else ""
        raise UserError(f"{request.algo} on {dataset.name}{held_out}: {error}") from None
    row = f"{slug(dataset.name)}/{_row_name(recipe.algorithm, recipe.preset, recipe.overrides, request.seed)}"
    if recipe.code and not _was_begun_with(recipe.code, sweep / row):
        row += f"-code-{digest_of(recipe.code)[:8]}"
    pair = len(split.targets) == 2 and not split.sources
    return Job(row, split.folder(dataset.domains), request, recipe.settings.frozen, pair)


def _was_begun_with(code: dict[str, str], row: Path) -> bool:
    """dgcli 0.1 put no mark of the code in a row's name."""
    runs = list(runs_under(row))
    return bool(runs) and all(run.record.could_have_code(code) for run in runs)


def _row_name(algorithm: str, preset: str, fixed: dict[str, Any], seed: int | None) -> str:
    """Other settings get another folder; the same ones, however they were spelt, get the same."""
    if not fixed and seed is None:
        return slug(f"{algorithm} {preset}")
    shown = [f"{key} {value}" for key, value in sorted(fixed.items()) if key not in FLAGS]
    return f"{slug(' '.join([algorithm, preset, *shown]))}-{digest_of([algorithm, preset, fixed, seed])[:8]}"


def _repeated(firsts: list[Job], variant: Variant) -> Iterator[Job]:
    for trial, draw, job in itertools.product(range(variant.trials or 1), range(variant.draws or 1), firsts):
        yield replace(job, request=replace(job.request, trial=trial, draw=draw))
