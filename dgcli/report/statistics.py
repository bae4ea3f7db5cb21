"""Means, errors and comparisons, as DomainBed and the RIDG paper define them."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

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
    n: int
    targets: tuple[str, ...]
    verdict: str


def paired_difference(ours: Scores, baseline: Scores) -> Difference:
    """Student's 95% interval over trials. Targets share training data, so they do not count as further samples."""
    targets = tuple(target for target in ours if ours[target] and baseline.get(target))
    first, second = trial_means(ours, targets), trial_means(baseline, targets)
    cell = cell_of(first[replicate] - second[replicate] for replicate in first if replicate in second)
    if cell.mean is None or cell.se is None:
        return Difference(cell.mean, None, None, cell.n, targets, "too few trials")
    from scipy.special import stdtrit

    half = float(stdtrit(cell.n - 1, 0.975)) * cell.se * math.sqrt(cell.n / (cell.n - 1))
    low, high = cell.mean - half, cell.mean + half
    verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return Difference(cell.mean, low, high, cell.n, targets, verdict)


def score_against(ours: Cell, baseline: Cell) -> int | None:
    """The RIDG paper's Score on one dataset: +1 or -1 where the error bars do not touch. None without error bars."""
    if ours.mean is None or ours.se is None or baseline.mean is None or baseline.se is None:
        return None
    gap, margin = ours.mean - baseline.mean, ours.se + baseline.se + 1e-9  # rounding must not part bars that touch
    return (gap > margin) - (gap < -margin)
