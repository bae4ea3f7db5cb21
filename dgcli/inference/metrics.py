"""Classification metrics, including those of WILDS."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from dgcli.dataset.manifest import Dataset
from dgcli.runs.records import Scores


def class_scores(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> Scores:
    """Returns the standard metrics. The class averages cover the classes present in `labels`, as in WILDS."""
    size = int(max(labels.max(), predicted.max())) + 1
    label_counts = np.bincount(labels, minlength=size)
    predicted_counts = np.bincount(predicted, minlength=size)
    hits = np.bincount(labels[labels == predicted], minlength=size)
    present = np.flatnonzero(label_counts).tolist()
    pairs, pair_counts = np.unique(labels * size + predicted, return_counts=True)
    return {
        "accuracy": float(hits.sum() / len(labels)),
        "balanced_accuracy": float(np.mean(hits[present] / label_counts[present])),
        "macro_f1": float(np.mean(2 * hits[present] / (label_counts + predicted_counts)[present])),
        "n": len(labels),
        "confusion": np.stack([pairs // size, pairs % size, pair_counts], 1).tolist(),
        "majority_baseline": float(label_counts.max() / len(labels)),
        "recall": {classes[label]: float(hits[label] / label_counts[label]) for label in present},
    }


def auroc(labels: np.ndarray, margins: np.ndarray) -> float:
    """Returns the chance that an image of class 1 has a larger margin than one of class 0. A tie counts half."""
    negatives = np.sort(margins[labels == 0])
    positives = margins[labels == 1]
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def accuracy_by(keys: np.ndarray, correct: np.ndarray) -> dict[str, float]:
    """Returns the accuracy of each group of samples that share a key."""
    names, groups = np.unique(keys, return_inverse=True)
    accuracies = np.bincount(groups, correct) / np.bincount(groups)
    return dict(zip(map(str, names), accuracies.tolist(), strict=True))


def split_scores(
    dataset: Dataset, indices: np.ndarray, labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> Scores:
    """Returns `class_scores`, and the accuracy by each of the dataset's extra columns, such as FMoW's region."""
    scores: dict[str, Any] = {**class_scores(labels, predicted, classes)}
    for name, column in dataset.samples.extra.items():
        scores[f"accuracy_by_{name}"] = accuracy_by(np.array([column[i] for i in indices]), labels == predicted)
    regions = scores.get("accuracy_by_region")
    if regions:
        named_regions = [accuracy for region, accuracy in regions.items() if region != "Other"]
        scores["worst_region_accuracy"] = min(named_regions or regions.values())
    return cast(Scores, scores)
