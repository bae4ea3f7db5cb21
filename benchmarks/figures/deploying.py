"""Calibration, abstaining and the estimated accuracy on unseen domains, and false alarms on the sources."""

import numpy as np

from benchmarks.figures.intervals import shown
from benchmarks.figures.targets import Target, first_trial
from dgcli.inference.calibration import Calibration, thresholds_of
from dgcli.inference.shift import judge_batch

HEADER = ("Accuracy", "Estimate", "Validation", "Calibration error", "Of the softmax", "Abstains", "Of the rest")
_BINS = 15


def calibration_error(confidence, right):
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return np.abs(np.bincount(bins, right - confidence)).sum() / len(right)


def judged(target, subjects):
    """What `predict` and `shift` say, from outputs that are at hand."""
    calibration = Calibration.of(target.run, target.model)
    confidence, abstain = thresholds_of(calibration, None, 0).judge(subjects.logits)
    strangeness = calibration.outlier_scores_of(subjects.features)
    classes = target.model.classes
    shift = judge_batch(calibration, subjects.names, classes, subjects.predicted, confidence, abstain, strangeness, 0)
    return confidence.numpy(), abstain.numpy(), shift


def row(name, target, subjects):
    (confidence, abstain, shift), right = judged(target, subjects), subjects.predicted.numpy() == subjects.labels
    errors = (calibration_error(sure, right) for sure in (confidence, subjects.logits.softmax(1).amax(1).numpy()))
    rest = shift["estimated_accuracy"], shift["validation_accuracy"], *errors, abstain.mean(), right[~abstain].mean()
    accuracy = shown([(path, name, value) for path, value in zip(subjects.names, right, strict=True)])
    return name, accuracy, *(f"{100 * value:.1f}" for value in rest), "Yes" if shift["shifted"] else "No"


def false_alarms(target, rng):
    """Batches of the source images that the run has never seen, which only a dataset with a test split has."""
    samples, sources = target.dataset.samples, [target.dataset.domains.index(name) for name in target.splits.train]
    unseen = np.flatnonzero(np.isin(samples.domain, sources) & (np.array(samples.split or "") == "test"))
    for size in (20, 100, 300) * 50 * bool(len(unseen)):
        yield judged(target, target.outputs(rng.choice(unseen, size, replace=False)))[2]["shifted"]


def measure(runs):
    yield "Target", *HEADER, "Shifted"
    alarms, rng = [], np.random.default_rng(0)
    for target in map(Target, first_trial(runs)):
        yield row(target.name, target, target.test)
        alarms += false_alarms(target, rng)
    if alarms:
        yield "False alarms", f"{sum(alarms)} in {len(alarms):,}"
