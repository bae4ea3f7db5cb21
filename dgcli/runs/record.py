"""What `run.json` says of a run, where the run goes, and whether a folder already holds it."""

import platform
import shlex
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from builders.base.errors import UserError
from builders.base.files import digest_of
from builders.base.names import slug
from builders.base.places import runs_dir
from builders.manifest import Dataset
from dgcli.runs.folder import RECORD, Run
from dgcli.runs.recipe import Recipe
from dgcli.runs.request import Request
from dgcli.runs.values import FLAGS

_LIBRARIES = ("dgcli", "torch", "numpy", "pillow", "timm", "transformers", "open_clip_torch")


def describe(recipe: Recipe, dataset: Dataset) -> dict[str, Any]:
    """All of the record that is known before a model is loaded."""
    request = recipe.request
    return {
        "request": asdict(request),
        "algorithm": recipe.algorithm,
        "algorithm_label": recipe.label,
        "preset": recipe.preset,
        "trial": request.trial,
        "draw": request.draw,
        "seed": recipe.seed,
        "sources": recipe.sources,
        "targets": recipe.targets,
        "settings": asdict(recipe.settings),
        "hparams": recipe.hparams,
        "overrides": recipe.overrides,
        "transductive": any(method.transductive for method in recipe.methods),
        "dataset": {
            key: getattr(dataset, key)
            for key in ("name", "kind", "protocol", "variant", "fingerprint", "classes", "domains")
        },
        "command": rerun_command(recipe, dataset),
    }


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform()}
    for library in _LIBRARIES:
        try:
            found[library] = version(library)
        except PackageNotFoundError:
            found[library] = "not installed"
    return found


def rerun_command(recipe: Recipe, dataset: Dataset) -> str:
    request = recipe.request
    words = ["dgcli", "train", "--algo", recipe.algorithm, "--dataset", request.dataset or dataset.name]
    words += ["--preset", recipe.preset]
    if dataset.protocol != "wilds":
        words += [word for name in recipe.targets or ["none"] for word in ("--target", name)]
        words += [word for name in recipe.sources if request.sources for word in ("--source", name)]
    words += ["--trial", str(request.trial)]
    numbers = {"draw": request.draw or None, "seed": request.seed, **{flag: getattr(request, flag) for flag in FLAGS}}
    for flag, value in numbers.items():
        if flag == "frozen" and value is not None:
            words.append("--frozen" if value else "--no-frozen")
        elif value is not None:
            words += [f"--{flag.replace('_', '-')}", str(value)]
    words += [word for key, value in request.overrides.items() for word in ("--set", f"{key}={value}")]
    return shlex.join(words + ["--track-target"] * request.track_target)


def default_folder(recipe: Recipe, dataset: Dataset) -> Path:
    """The same command always leads here, also on a machine whose default preset is another."""
    request = recipe.request
    if request.algo is None and (begun := _begun_by(request, dataset)):
        return begun.path  # its name has the method of the preset that it began with
    asked = [recipe.preset if request.preset else None, recipe.overrides, recipe.sources, recipe.targets, recipe.seed]
    mark = digest_of([dataset.fingerprint, recipe.algorithm, request.draw, request.track_target, *asked])[:6]
    domains = f"from-{recipe.sources[0]}" if len(recipe.sources) == 1 else "+".join(recipe.targets) or "all"
    return runs_dir() / f"{slug(dataset.name)}-{slug(recipe.algorithm)}-{slug(domains)}-t{request.trial}-{mark}"


def _begun_by(request: Request, dataset: Dataset) -> Run | None:
    for file in sorted(runs_dir().glob(f"{slug(dataset.name)}-*/{RECORD}")):
        run = Run(file.parent)
        with suppress(UserError):  # another run's damage is no reason to stop this one
            if is_same_request(run, request) and run.record["dataset"]["fingerprint"] == dataset.fingerprint:
                return run
    return None


def is_same_request(run: Run, request: Request) -> bool:
    return digest_of(run.record["request"]) == digest_of(asdict(request))


def check_same(run: Run, wanted: dict[str, Any]) -> None:
    stored, asked = _comparable(run.record), _comparable(wanted)
    # A setting that only a later release knows is no difference: its default keeps the old behaviour.
    differences = [
        f"{key} is {stored[key]!r} there and {asked[key]!r} here"
        for key in stored
        if key in asked and stored[key] != asked[key]
    ]
    if differences:
        raise UserError(f"{run.path} holds another run: {'; '.join(differences)}. Choose another --out.")


def _comparable(record: dict[str, Any]) -> dict[str, Any]:
    return {
        **{key: record[key] for key in ("algorithm", "preset", "sources", "targets", "trial", "draw", "seed")},
        "the dataset": record["dataset"]["name"],
        "the dataset's fingerprint": record["dataset"]["fingerprint"][:12],
        "--track-target": record["request"]["track_target"],
        **record["settings"],
        **record["hparams"],
    }
