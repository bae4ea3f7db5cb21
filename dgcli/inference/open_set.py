"""Scores on a domain that has classes which the model never learnt, and should abstain on."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from dgcli.inference.metrics import auroc
from dgcli.inference.outputs import Predictions
from dgcli.models.confidence import Thresholds


class OpenSet(TypedDict):
    """The scores of open-set recognition, as fractions."""

    unknown_classes: list[str]
    unknown_images: int
    known_accuracy: float
    """The mean recall of the known classes, in which an abstention counts as wrong."""
    unknown_recall: float
    """The share of the unknown images that the model abstains on."""
    h_score: float
    """The harmonic mean of those two (Fu et al., 2020)."""
    auroc: float
    """The chance that a known image is more familiar than an unknown one."""


def open_set_scores(
    labels: np.ndarray, predictions: Predictions, learnt: np.ndarray, classes: Sequence[str], thresholds: Thresholds
) -> OpenSet | None:
    """Returns the scores, or None unless some of the `labels` are among those `learnt` and some are not."""
    is_known = np.isin(labels, learnt)
    if is_known.all() or not is_known.any():
        return None
    least = np.array(thresholds.least_familiarities(len(classes)))
    abstains = predictions.familiarity < least[predictions.predicted]
    is_right = (predictions.predicted == labels) & ~abstains
    known_accuracy = float(np.mean([is_right[labels == label].mean() for label in np.unique(labels[is_known])]))
    unknown_recall = float(abstains[~is_known].mean())
    total = known_accuracy + unknown_recall
    return {
        "unknown_classes": [classes[label] for label in np.unique(labels[~is_known])],
        "unknown_images": int((~is_known).sum()),
        "known_accuracy": known_accuracy,
        "unknown_recall": unknown_recall,
        "h_score": 2 * known_accuracy * unknown_recall / total if total else 0.0,
        "auroc": auroc(is_known.astype(int), predictions.familiarity),
    }
