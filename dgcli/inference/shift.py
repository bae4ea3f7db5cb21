"""Judging a batch without labels: whether it differs from the sources, and how accurate the model is on it."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy.stats import mannwhitneyu
from torch import Tensor

from dgcli.inference.calibration import Calibration

_FEWEST_TO_TEST, _FEWEST_TO_ESTIMATE = 10, 100
_FALSE_ALARMS = 0.02
"""Of each of the two tests."""
_LEAST_AUC = 0.6
_FEWEST_OF_A_SOURCE = 20

_BLIND_SPOT = (
    "The estimate rests on the model's confidence. It cannot see mistakes that the model is sure of, such as unknown "
    "classes that resemble known ones, or labels whose meaning has changed."
)


class Strange(TypedDict):
    path: str
    label: str
    confidence: float
    strangeness: float
    """The share of the sources' validation images that lie nearer to the training images."""


class Shift(TypedDict):
    images: int
    enough_images: bool
    shifted: bool
    signs: list[str]
    estimated_accuracy: float
    margin: float
    """Of 95%, for the sizes of the batch and the validation set alone."""
    validation_accuracy: float
    abstained: float
    strangest: list[Strange]
    notes: list[str]


def judge_batch(
    calibration: Calibration,
    paths: Sequence[str],
    labels: Sequence[str],
    confidence: Tensor,
    abstain: Tensor,
    strangeness: Tensor,
    strangest: int,
) -> Shift:
    count, known = len(paths), len(calibration.correct)
    enough = min(count, known) >= _FEWEST_TO_TEST
    tests = {
        "the images lie further from the training images": (strangeness, calibration.strangeness),
        "the model is less sure": (-confidence, -calibration.confidence),
    }
    signs = [sign for sign, values in tests.items() if enough and _exceeds_every_source(*values, calibration.domains)]
    estimate = _estimated_accuracy(calibration, confidence)
    smoothed = (estimate * count + 1) / (count + 2)
    notes = [_BLIND_SPOT]
    if not enough:
        notes.insert(0, f"Too few images to tell: a shift needs {_FEWEST_TO_TEST} in the batch and in validation.")
    elif count < _FEWEST_TO_ESTIMATE:
        notes.insert(
            0, f"With under {_FEWEST_TO_ESTIMATE} images, a mild shift can be missed and the estimate is rough."
        )
    return {
        "images": count,
        "enough_images": enough,
        "shifted": bool(signs),
        "signs": signs,
        "estimated_accuracy": estimate,
        "margin": 1.96 * (smoothed * (1 - smoothed) * (1 / count + 1 / known)) ** 0.5,
        "validation_accuracy": calibration.correct.double().mean().item(),
        "abstained": abstain.double().mean().item(),
        "strangest": [
            {
                "path": paths[row],
                "label": labels[row],
                "confidence": confidence[row].item(),
                "strangeness": (calibration.strangeness < strangeness[row]).double().mean().item(),
            }
            for row in strangeness.argsort(descending=True, stable=True)[:strangest].tolist()
        ],
        "notes": notes,
    }


def _exceeds_every_source(batch: Tensor, known: Tensor, domains: Tensor) -> bool:
    """A batch from the hardest source alone is no shift. A large batch must also differ by enough to matter."""
    sources = [own for domain in domains.unique() if len(own := known[domains == domain]) >= _FEWEST_OF_A_SOURCE]
    for source in (known, *sources):
        test = mannwhitneyu(batch.numpy(), source.numpy(), alternative="greater", method="asymptotic")
        if not (test.pvalue < _FALSE_ALARMS and test.statistic >= _LEAST_AUC * len(batch) * len(source)):
            return False
    return True


def _estimated_accuracy(calibration: Calibration, confidence: Tensor) -> float:
    """The mean of ATC, which fell too far on new styles, and DoC, which moves less. See docs/deploying.md."""
    errors = (int((~calibration.correct).sum()) + 0.5) / (len(calibration.correct) + 1)
    above = np.mean(confidence.numpy() >= np.quantile(calibration.confidence.numpy(), errors, method="weibull"))
    moved = 1 - errors + float(confidence.mean() - calibration.confidence.mean())
    return float(above + np.clip(moved, 0, 1)) / 2
