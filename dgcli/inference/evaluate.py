"""Scores a saved model by domain and class."""

import difflib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

import numpy as np

from dgcli.core.devices import explaining_memory_errors, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.files import write_text
from dgcli.core.log import warn
from dgcli.core.messages import first_few
from dgcli.core.names import as_names, find, fold
from dgcli.core.paths import StrPath
from dgcli.core.progress import progress
from dgcli.data.loader import Inputs
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.dataset.splits import Parts, joined
from dgcli.inference.batches import fitting_inputs
from dgcli.inference.calibration import Calibration, thresholds_of
from dgcli.inference.held_out import held_out_of_other_dataset, held_out_of_run, seen_unlabelled, without_site_labels
from dgcli.inference.loading import load_model
from dgcli.inference.metrics import auroc, split_scores
from dgcli.inference.open_set import OpenSet, open_set_scores
from dgcli.inference.outputs import Predictions, predict_all
from dgcli.models.model import Model
from dgcli.runs.datasets import dataset_of, open_dataset, splits_of
from dgcli.runs.folder import RunFolder, find_run
from dgcli.runs.records import Scores

_MISSPELT = 0.8
"""Names that are this alike, by difflib's ratio, are more likely one class than two."""


class DomainScores(Scores):
    """The scores of one domain, with the kind of its split and the accuracy of each class."""

    split: str
    classes: dict[str, float]
    seen_unlabelled: int
    """How many of the images the model has learnt from without their labels."""
    open_set: NotRequired[OpenSet]
    """If the domain has classes that the model never learnt."""


class Evaluation(TypedDict):
    """The result of `evaluate`. The overall scores are means over the domains that count as test."""

    run: str
    dataset: str
    test_accuracy: float | None
    balanced_accuracy: float | None
    majority_baseline: float | None
    auroc: float | None
    macro_f1: float | None
    h_score: float | None
    open_set_auroc: float | None
    transductive: bool
    domains: dict[str, DomainScores]
    prediction_files: list[str]
    warnings: list[str]


def score_parts(
    model: Model, inputs: Inputs, dataset: Dataset, parts: Parts
) -> tuple[dict[str, Scores], dict[str, Predictions]]:
    """Returns the scores and the predictions of each part. An image of a class that the model lacks is wrong."""
    labels, classes = _model_labels(dataset, model.classes)
    for_the_loss = labels.clip(max=len(model.classes) - 1)  # which is not reported
    domains = np.asarray(dataset.samples.domain)
    scores = {}
    predicted = {}
    with progress("Scoring", len(joined(parts))) as meter:
        for name, rows in parts.items():
            result = predict_all(model.network, inputs, rows, for_the_loss, domains, meter=meter)
            predicted[name] = result
            scores[name] = split_scores(dataset, rows, labels[rows], result.predicted, classes)
            if len(model.classes) == 2 and set(scores[name]["recall"]) == set(model.classes):
                scores[name]["auroc"] = auroc(labels[rows], result.margins)
    return scores, predicted


def mean_of(
    scores: Mapping[str, Scores],
    key: Literal["accuracy", "balanced_accuracy", "macro_f1", "majority_baseline", "auroc"],
) -> float | None:
    """Returns the unweighted mean of one metric over the parts that have it, or None if there are none."""
    values = [part[key] for part in scores.values() if key in part]
    return sum(values) / len(values) if values else None


def write_leaderboard_files(run: RunFolder, dataset: Dataset, predicted: dict[str, Predictions]) -> list[Path]:
    """Writes the files that the WILDS leaderboard takes: one predicted class a line, in the order of its metadata."""
    files = []
    for split, predictions in predicted.items():
        name = protocol_of(dataset).leaderboard_file(split, run.record.trial)
        if name is None:
            continue
        if run.path.absolute().drive:  # Windows allows no colon in a file name
            name = name.replace(":", "-")
        file = run.path / "predictions" / name
        write_text(file, "".join(f"{label}\n" for label in predictions.predicted.tolist()))
        files.append(file)
    if files and dataset.provenance.get("skipped"):
        warn(f"{dataset.name} was prepared without some images, so the leaderboard will refuse these predictions.")
    return files


@restoring_torch_state()
@explaining_memory_errors()
def evaluate(
    run: StrPath | None = None, *, dataset: StrPath | None = None, domains: Sequence[str] = (), device: str = "auto"
) -> Evaluation:
    """Scores a run's model by domain and class, on its own dataset or another. Returns what `--json` prints."""
    run = find_run(run)
    domains = as_names(domains)
    model = load_model(run, device)
    data = open_dataset(os.fspath(dataset)) if dataset else dataset_of(run)
    is_run_dataset = not dataset or data.fingerprint == run.record.dataset["fingerprint"]
    labels, classes = _model_labels(data, model.classes)
    if is_run_dataset:
        splits = splits_of(run, data)
        parts, kinds, warnings = held_out_of_run(data, splits, domains)
        learnt = np.unique(labels[joined(splits.train)])
    else:
        learnt = np.arange(len(model.classes))
        parts, kinds, warnings = held_out_of_other_dataset(data, run, domains)
    parts, site_warnings = without_site_labels(data, run, parts)
    warnings += site_warnings
    unknown = [classes[label] for label in np.setdiff1d(labels[joined(parts)], learnt)]
    if unknown:
        warnings.append(f"The model never learnt {first_few(unknown)}. Their images count as wrong in the accuracies.")
    for warning in warnings:
        warn(warning)

    scores, predicted = score_parts(model, fitting_inputs(model, data, joined(parts)), data, parts)
    unlabelled = seen_unlabelled(data, run, parts)
    by_domain: dict[str, DomainScores] = {
        name: {**part, "split": kinds[name], "classes": part["recall"], "seen_unlabelled": unlabelled[name]}
        for name, part in scores.items()
    }
    if unknown:
        thresholds = thresholds_of(Calibration.of(run, model), abstain_rate=None, min_confidence=0)
        for name, rows in parts.items():
            open_set = open_set_scores(labels[rows], predicted[name], learnt, classes, thresholds)
            if open_set:
                by_domain[name]["open_set"] = open_set
    files = write_leaderboard_files(run, data, predicted) if is_run_dataset else []
    tested = {name: part for name, part in scores.items() if kinds[name] in ("test", "all")}
    open_sets = [by_domain[name]["open_set"] for name in tested if "open_set" in by_domain[name]]
    return {
        "run": str(run.path),
        "dataset": data.name,
        "test_accuracy": mean_of(tested, "accuracy"),
        "balanced_accuracy": mean_of(tested, "balanced_accuracy"),
        "majority_baseline": mean_of(tested, "majority_baseline"),
        "auroc": mean_of(tested, "auroc"),
        "macro_f1": mean_of(tested, "macro_f1"),
        "h_score": fmean(part["h_score"] for part in open_sets) if open_sets else None,
        "open_set_auroc": fmean(part["auroc"] for part in open_sets) if open_sets else None,
        "transductive": run.record.transductive,
        "domains": by_domain,
        "prediction_files": [str(file) for file in files],
        "warnings": warnings,
    }


def _model_labels(dataset: Dataset, classes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Returns the dataset's labels as indices into a list, and that list: the model's classes, and then the others."""
    if dataset.classes == classes:
        return np.asarray(dataset.samples.label), classes
    matches = {name: find(name, classes) for name in dataset.classes}
    unknown = [name for name, match in matches.items() if match is None]
    unmatched = [fold(name) for name in classes if name not in matches.values()]
    misspelt = [name for name in unknown if difflib.get_close_matches(fold(name), unmatched, 1, _MISSPELT)]
    if misspelt or len(unknown) == len(matches):
        suspects = f"These look misspelt: {', '.join(misspelt[:10])}. " if misspelt else ""
        raise UserError(
            f"{dataset.name} has classes that the model does not know: {', '.join(unknown[:10])}. {suspects}"
            f"The model's classes are {', '.join(classes[:20])}. Name them like those, or if they are new classes, "
            "unlike those. Then prepare it again."
        )
    match_counts = Counter(filter(None, matches.values()))
    ambiguous = [name for name, match in matches.items() if match and match_counts[match] > 1]
    if ambiguous:
        raise UserError(f"{', '.join(ambiguous)} of {dataset.name} match one class of the model. Merge or rename them.")
    all_classes = [*classes, *unknown]
    class_indices = np.array([all_classes.index(match or name) for name, match in matches.items()])
    return class_indices[dataset.samples.label], all_classes
