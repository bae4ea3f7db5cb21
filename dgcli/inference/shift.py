"""Tests a batch of unlabelled images for distribution shift, and estimates the model's accuracy on it."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy.stats import mannwhitneyu
from torch import Tensor

from dgcli.inference.calibration import Calibration

_MIN_IMAGES_TO_TEST = 10
_MIN_IMAGES_TO_ESTIMATE = 100
_MIN_IMAGES_OF_A_SOURCE = 20
_SIGNIFICANCE = 0.02
_MIN_AUC = 0.6
_NOTABLE_MOVE = 0.1

_BLIND_SPOT = (
    "The estimate rests on the model's confidence. It cannot see mistakes that the model is sure of, such as unknown "
    "classes that resemble known ones, or labels whose meaning has changed."
)


class Outlier(TypedDict):
    """An image that lies far from the training images."""

    path: str
    label: str
    confidence: float
    strangeness: float
    """The share of the sources' validation images that have a lower outlier score."""


class Shift(TypedDict):
    """The result of `dgcli shift`. docs/deploying.md describes each key."""

    images: int
    enough_images: bool
    shifted: bool
    signs: list[str]
    estimated_accuracy: float
    margin: float
    """How far the estimate may be off: its 95% sampling error and, under a shift, the answers that moved class."""
    validation_accuracy: float
    abstained: float
    strangest: list[Outlier]
    notes: list[str]


def judge_batch(
    calibration: Calibration,
    paths: Sequence[str],
    classes: Sequence[str],
    predicted: Tensor,
    confidence: Tensor,
    abstain: Tensor,
    outlier_scores: Tensor,
    outlier_count: int,
) -> Shift:
    """Compares a model's outputs on a batch with those on its validation images, and lists the top outliers."""
    count = len(paths)
    validation_count = len(calibration.correct)
    reference = calibration.reference
    enough_images = min(count, len(reference.confidence)) >= _MIN_IMAGES_TO_TEST
    signs = []
    if enough_images and _exceeds_every_source(outlier_scores, calibration.outlier_scores, reference.domains):
        signs.append("the images lie further from the training images")
    if enough_images and _exceeds_every_source(-confidence, -reference.confidence, reference.domains):
        signs.append("the model is less sure")

    notes = []
    if not enough_images:
        notes.append(f"Too few images to tell: a shift needs {_MIN_IMAGES_TO_TEST} in the batch and in validation.")
    elif count < _MIN_IMAGES_TO_ESTIMATE:
        notes.append(
            f"With under {_MIN_IMAGES_TO_ESTIMATE} images, a mild shift can be missed and the estimate is rough."
        )

    if calibration.site_logits is not None:
        notes.append("The model was adapted to a site, whose images take the place of the training images here.")

    moved = 0.0
    if signs and reference.predicted is not None:
        moved = _moved_answers(predicted, reference.predicted, len(classes))
    if moved >= _NOTABLE_MOVE:
        notes.append(
            f"The answers' class shares differ from the usual ones by {moved:.0%}, so the range is wide. Either the "
            "batch has other classes, or the model is sure and wrong. A few labels can tell which."
        )

    estimate = _estimate_accuracy(calibration, confidence)
    smoothed = (estimate * count + 1) / (count + 2)  # so that an estimate of 0 or 1 still has a margin
    variance = smoothed * (1 - smoothed) * (1 / count + 1 / validation_count)
    outlier_rows = outlier_scores.argsort(descending=True, stable=True)[:outlier_count].tolist()
    return {
        "images": count,
        "enough_images": enough_images,
        "shifted": bool(signs),
        "signs": signs,
        "estimated_accuracy": estimate,
        "margin": 1.96 * variance**0.5 + moved,
        "validation_accuracy": calibration.correct.double().mean().item(),
        "abstained": abstain.double().mean().item(),
        "strangest": [
            {
                "path": paths[row],
                "label": classes[int(predicted[row])],
                "confidence": confidence[row].item(),
                "strangeness": (calibration.outlier_scores < outlier_scores[row]).double().mean().item(),
            }
            for row in outlier_rows
        ],
        "notes": [*notes, _BLIND_SPOT],
    }


def _exceeds_every_source(batch: Tensor, validation: Tensor, domains: Tensor) -> bool:
    """Tests whether the batch's values are higher than the validation images', both pooled and in each source.

    Testing each source keeps a batch from the hardest source from counting as a shift. The minimum AUC does the same
    for a large batch whose difference is significant but small.
    """
    sources = [validation[domains == domain] for domain in domains.unique()]
    large_sources = [source for source in sources if len(source) >= _MIN_IMAGES_OF_A_SOURCE]
    for source in (validation, *large_sources):
        test = mannwhitneyu(batch.numpy(), source.numpy(), alternative="greater", method="asymptotic")
        if not (test.pvalue < _SIGNIFICANCE and test.statistic >= _MIN_AUC * len(batch) * len(source)):
            return False
    return True


def _moved_answers(predicted: Tensor, usual: Tensor, classes: int) -> float:
    """Returns the total variation distance between the class shares of two sets of answers.

    A model that collapses on a new site stays sure of itself, and shows it only by giving some classes too often.
    """
    shares, usual_shares = (answers.bincount(minlength=classes) / len(answers) for answers in (predicted, usual))
    return (shares - usual_shares).abs().sum().item() / 2


def _estimate_accuracy(calibration: Calibration, confidence: Tensor) -> float:
    """Returns the mean of average thresholded confidence (ATC) and difference of confidences (DoC).

    ATC alone falls too far on new styles, and DoC moves less.
    """
    error_rate = (int((~calibration.correct).sum()) + 0.5) / (len(calibration.correct) + 1)
    threshold = np.quantile(calibration.confidence.numpy(), error_rate, method="weibull")
    atc = np.mean(confidence.numpy() >= threshold)
    doc = 1 - error_rate + float(confidence.mean() - calibration.confidence.mean())
    return float(atc + np.clip(doc, 0, 1)) / 2
