"""Means with 95% intervals."""

from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

_RESAMPLES = 2000


class Score(NamedTuple):
    picture: str
    """Scores of one picture, as in several trials or styles, are resampled together."""
    domain: str
    value: float


def mean_and_interval(scores):
    """The mean of the domains' means, and its bounds from resampling the pictures."""
    pictures, domains, values = zip(*scores, strict=True)
    cells = tuple(np.unique(column, return_inverse=True)[1] for column in (pictures, domains))
    sums, counts = np.zeros((2, *(positions.max() + 1 for positions in cells)))
    np.add.at(sums, cells, values)
    np.add.at(counts, cells, 1)
    weights = np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES)
    resampled = (weights @ sums / (weights @ counts)).mean(1)
    return (sums.sum(0) / counts.sum(0)).mean(), *np.quantile(resampled, [0.025, 0.975])


def differences(scores, baseline):
    """Both list the same pictures in the same order."""
    assert [score[:2] for score in scores] == [score[:2] for score in baseline]
    return [ours._replace(value=ours.value - other.value) for ours, other in zip(scores, baseline, strict=True)]


def shown(scores, form=".1f", scale=100):
    mean, low, high = (format(scale * value, form).replace("-", "−") for value in mean_and_interval(scores))
    return f"{mean} ({low} to {high})"


def wilson(found):
    """The percentage of true values, with Wilson's interval."""
    interval = binomtest(int(sum(found)), len(found)).proportion_ci(method="wilson")
    return f"{100 * np.mean(found):.1f} ({100 * interval.low:.1f} to {100 * interval.high:.1f})"


def by_domain(scores, form=".1f", scale=100):
    """Each domain's mean as text, by its name."""
    domains = dict.fromkeys(score.domain for score in scores)
    return {name: format(scale * np.mean([s.value for s in scores if s.domain == name]), form) for name in domains}
