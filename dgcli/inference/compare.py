"""Compares the accuracy of two models on the images that neither was trained on."""

import os
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy.stats import binomtest

from dgcli.core.devices import explaining_memory_errors, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.names import as_names, choose, find
from dgcli.core.paths import StrPath
from dgcli.dataset.division import among, without
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.dataset.splits import Parts, Splitter, joined
from dgcli.inference.batches import fitting_inputs
from dgcli.inference.held_out import has_digest, seen_images, seen_unlabelled, site_images
from dgcli.inference.loading import load_model
from dgcli.inference.outputs import predict_all
from dgcli.models.model import Model
from dgcli.runs.datasets import namesake_of, open_dataset
from dgcli.runs.folder import RunFolder, find_run
from dgcli.runs.seen import read_seen


class PairedScores(TypedDict):
    """The scores of two models on the same `n` images."""

    n: int
    accuracy: float
    other_accuracy: float
    gained: int
    """The number of images that only the first model gets right."""
    lost: int
    """The number of images that only the other model gets right."""
    p_value: float
    """From McNemar's exact test."""


class Comparison(PairedScores):
    """The result of `compare`: the scores over all images, and by domain."""

    run: str
    other: str
    dataset: str
    domains: dict[str, PairedScores]
    validation_images: int
    """How many of the `n` images helped to select either model's checkpoint."""
    seen_unlabelled: int
    """How many of them one of the models has learnt from without their labels."""


@restoring_torch_state()
@explaining_memory_errors()
def compare(
    run: StrPath, other: StrPath, *, dataset: StrPath | None = None, domains: Sequence[str] = (), device: str = "auto"
) -> Comparison:
    """Scores two runs on the images that neither was trained on. Returns what `--json` prints.

    The images come from `dataset`. By default, that is the prepared dataset with the same name as the first run's.
    """
    runs = [find_run(run), find_run(other)]
    models = [load_model(folder, device) for folder in runs]
    data = open_dataset(os.fspath(dataset)) if dataset else namesake_of(runs[0])
    names = [choose(name, data.domains, f"domain of {data.name}") for name in as_names(domains)]
    parts = _untrained_parts(runs, data, names or data.domains)
    correct, other_correct = (_correct_by_domain(model, data, parts) for model in models)
    seen = np.concatenate([_seen_digests(folder, validation=True) for folder in runs])
    validation_parts = among(parts, has_digest(data, seen))
    return {
        **_paired_scores(np.concatenate([*correct.values()]), np.concatenate([*other_correct.values()])),
        "run": str(runs[0].path),
        "other": str(runs[1].path),
        "dataset": data.name,
        "domains": {name: _paired_scores(correct[name], other_correct[name]) for name in parts},
        "validation_images": len(joined(validation_parts)),
        "seen_unlabelled": max(sum(seen_unlabelled(data, folder, parts).values()) for folder in runs),
    }


def _untrained_parts(runs: list[RunFolder], dataset: Dataset, domains: Sequence[str]) -> Parts:
    """Returns the images of `domains` that are linked to none that either run was trained on."""
    splitter = Splitter(dataset)
    parts = {name: protocol_of(dataset).comparable_rows(splitter, name) for name in domains}
    for run in runs:
        parts = without(parts, seen_images(dataset, run, _seen_digests(run, validation=False)))
        parts = without(parts, site_images(dataset, run, labelled=True))
    if not parts:
        raise UserError(
            f"Every image of {dataset.name} that was asked for was trained on by {runs[0].path} or {runs[1].path}. "
            "Prepare some new images, and give them with --dataset."
        )
    return parts


def _seen_digests(run: RunFolder, *, validation: bool) -> np.ndarray:
    digests = read_seen(run, validation=validation)
    if digests is None:
        raise UserError(
            f"{run.path} did not record its training images, and its dataset has changed or gone. Prepare "
            "that dataset again as it was, and the new one under another --name."
        )
    return digests


def _correct_by_domain(model: Model, dataset: Dataset, parts: Parts) -> dict[str, np.ndarray]:
    """Returns whether the model gets each image right. A class that it does not know counts as wrong."""
    inputs = fitting_inputs(model, dataset, joined(parts))
    matches = [find(name, model.classes) for name in dataset.classes]
    class_indices = np.array([model.classes.index(match) if match else -1 for match in matches])
    labels = class_indices[dataset.samples.label]
    domains = np.asarray(dataset.samples.domain)
    return {
        name: predict_all(model.network, inputs, rows, labels.clip(min=0), domains).predicted == labels[rows]
        for name, rows in parts.items()
    }


def _paired_scores(correct: np.ndarray, other_correct: np.ndarray) -> PairedScores:
    gained = int((correct & ~other_correct).sum())
    lost = int((other_correct & ~correct).sum())
    return {
        "n": len(correct),
        "accuracy": float(correct.mean()),
        "other_accuracy": float(other_correct.mean()),
        "gained": gained,
        "lost": lost,
        "p_value": float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0,
    }
