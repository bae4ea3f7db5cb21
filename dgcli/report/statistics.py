"""Means, errors and comparisons, as DomainBed and the RIDG paper define them, and significance tests."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

ALPHA = 0.05
"""The accepted chance that a table calls any method better or worse when none is."""
_ROUNDING = 1e-9

Replicate = tuple[int, int]
"""A trial, and the place of a run among those of that trial that differ only in their seed."""
Scores = Mapping[str, Mapping[Replicate, float]]
"""Percentages by target and replicate."""


def mean(values: Iterable[float]) -> float:
    """Added from left to right, like DomainBed: `sum` compensates since Python 3.12, which would move exact ties."""
    listed = list(values)
    return reduce(operator.add, listed) / len(listed)


def mean_if_whole(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    known = [value for value in listed if value is not None]
    return mean(known) if known and len(known) == len(listed) else None


class Cell(NamedTuple):
    mean: float | None
    se: float | None = None
    n: int = 0


def cell_of(values: Iterable[float]) -> Cell:
    """The variance divides by n, not n - 1, as in every published DomainBed table."""
    listed = list(values)
    if not listed:
        return Cell(None)
    centre, n = mean(listed), len(listed)
    return Cell(centre, math.sqrt(mean((value - centre) ** 2 for value in listed) / n) if n > 1 else None, n)


def trial_means(scores: Scores, targets: Sequence[str]) -> dict[Replicate, float]:
    """The mean over `targets` within each replicate that has them all."""
    columns = [scores.get(target, {}) for target in targets]
    whole = set.intersection(*map(set, columns)) if columns else set()
    return {replicate: mean(column[replicate] for column in columns) for replicate in sorted(whole)}


class Difference(NamedTuple):
    mean: float | None
    low: float | None
    high: float | None
    """The 95% interval of this difference alone."""
    n: int
    targets: tuple[str, ...]
    p: float | None = None
    p_adjusted: float | None = None
    verdict: str = "too few trials"


def paired_difference(ours: Scores, baseline: Scores) -> Difference:
    """Student's paired test over trials. Targets share training data, so they do not count as further samples."""
    targets = tuple(target for target in ours if ours[target] and baseline.get(target))
    first, second = trial_means(ours, targets), trial_means(baseline, targets)
    gap, se, n = cell_of(first[replicate] - second[replicate] for replicate in first if replicate in second)
    if gap is None or se is None:
        return Difference(gap, None, None, n, targets)
    if se < _ROUNDING:
        # Accuracies are counts, so a few trials can agree by chance, and t would be infinite. The sign test is exact.
        if abs(gap) < _ROUNDING:
            return _judged(Difference(0.0, 0.0, 0.0, n, targets, 1.0), 1.0)
        return _judged(Difference(gap, None, None, n, targets, 2.0 ** (1 - n)), 2.0 ** (1 - n))
    from scipy.special import stdtr, stdtrit

    se *= math.sqrt(n / (n - 1))
    half, p = float(stdtrit(n - 1, 1 - ALPHA / 2)) * se, 2 * float(stdtr(n - 1, -abs(gap) / se))
    return _judged(Difference(gap, gap - half, gap + half, n, targets, p), p)


def holm(family: Sequence[Difference]) -> list[Difference]:
    """Holm's step-down correction. It holds although the tests share a baseline, and assumes no common variance."""
    ranked = sorted((one.p, place) for place, one in enumerate(family) if one.p is not None)
    judged, adjusted = list(family), 0.0
    for rank, (p, place) in enumerate(ranked):
        adjusted = min(1.0, max(adjusted, (len(ranked) - rank) * p))
        judged[place] = _judged(family[place], adjusted)
    return judged


def _judged(gap: Difference, p: float) -> Difference:
    verdict = "no clear difference" if p >= ALPHA else "better" if (gap.mean or 0) > 0 else "worse"
    return gap._replace(p_adjusted=p, verdict=verdict)


def score_against(ours: Cell, baseline: Cell) -> int | None:
    """The RIDG paper's Score on one dataset: +1 or -1 where the error bars do not touch. None without error bars."""
    if ours.mean is None or ours.se is None or baseline.mean is None or baseline.se is None:
        return None
    gap, margin = ours.mean - baseline.mean, ours.se + baseline.se + _ROUNDING  # rounding must not part bars that touch
    return (gap > margin) - (gap < -margin)
