"""Judging whether an augmentation keeps the label, from probes that were fitted with and without it."""

import numpy as np

from dgcli.runs.records import LabelCheck

_LOST_SHARE = 0.25
"""The most that an augmentation may cost, as a share of the probe's lead over chance."""
_LOST_RECALL = 0.3
"""The most that it may cost one class. Two mirrored classes among many would hardly move the mean."""
_ERRORS_OF_MEAN = 1.5
_ERRORS_OF_CLASS = 3
"""How many standard errors a loss must exceed to be more than chance. There are many classes, and one mean."""


def check_label(labels: np.ndarray, plain: np.ndarray, augmented: np.ndarray) -> LabelCheck:
    """Returns the verdict, from whether each plain image was classified rightly by the two probes.

    A probe that cannot read the plain images gives no evidence either way.
    """
    in_class = [labels == label for label in np.unique(labels)]
    plain_recalls, plain_errors = _means_and_errors(plain.astype(float), in_class)
    losses, loss_errors = _means_and_errors(plain.astype(float) - augmented, in_class)
    lead = plain_recalls.mean() - 1 / len(in_class)

    is_readable = lead > _ERRORS_OF_MEAN * _error_of_mean(plain_errors)
    harms_all = losses.mean() > max(_LOST_SHARE * lead, _ERRORS_OF_MEAN * _error_of_mean(loss_errors))
    harms_one = (losses > np.maximum(_LOST_RECALL, _ERRORS_OF_CLASS * loss_errors)).any()
    return LabelCheck(
        plain=plain_recalls.mean(),
        augmented=plain_recalls.mean() - losses.mean(),
        keeps_label=not (harms_all or harms_one) if is_readable else None,
    )


def _means_and_errors(values: np.ndarray, in_class: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each class's mean, and its standard error. One imagined miss keeps a small class from seeming sure."""
    means = np.array([values[rows].mean() for rows in in_class])
    errors = np.array([np.sqrt((values[rows].var() + 1 / rows.sum()) / rows.sum()) for rows in in_class])
    return means, errors


def _error_of_mean(errors: np.ndarray) -> float:
    return float(np.linalg.norm(errors) / len(errors))
