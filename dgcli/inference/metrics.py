"""Scores of a classifier's predictions, WILDS's among them."""

from typing import Any, cast

import numpy as np

from dgcli.dataset.manifest import Dataset
from dgcli.runs.records import Scores


def class_scores(labels: np.ndarray, predicted: np.ndarray) -> Scores:
    """Balanced accuracy and macro F1 average over the classes present in `labels`, as WILDS does."""
    size = int(max(labels.max(), predicted.max())) + 1
    true, chosen = np.bincount(labels, minlength=size), np.bincount(predicted, minlength=size)
    right = np.bincount(labels[labels == predicted], minlength=size)
    present = true > 0
    pairs, counts = np.unique(labels * size + predicted, return_counts=True)
    return {
        "accuracy": float(right.sum() / len(labels)),
        "balanced_accuracy": float(np.mean(right[present] / true[present])),
        "macro_f1": float(np.mean(2 * right[present] / (true + chosen)[present])),
        "n": len(labels),
        "confusion": np.stack([pairs // size, pairs % size, counts], 1).tolist(),
    }


def accuracy_by(keys: np.ndarray, correct: np.ndarray) -> dict[str, float]:
    names, groups = np.unique(keys, return_inverse=True)
    return dict(zip(map(str, names), (np.bincount(groups, correct) / np.bincount(groups)).tolist(), strict=True))


def split_scores(dataset: Dataset, indices: np.ndarray, labels: np.ndarray, predicted: np.ndarray) -> Scores:
    """`class_scores` of some samples, and the breakdowns that their dataset defines."""
    scores: dict[str, Any] = {**class_scores(labels, predicted)}
    for name, column in dataset.samples.extra.items():
        scores[f"accuracy_by_{name}"] = accuracy_by(np.array([column[i] for i in indices]), labels == predicted)
    if regions := scores.get("accuracy_by_region"):
        named = [accuracy for region, accuracy in regions.items() if region != "Other"]
        scores["worst_region_accuracy"] = min(named or regions.values())
    return cast(Scores, scores)
