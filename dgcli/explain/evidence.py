"""What in the features speaks for a decision: RIDG's rationale, and the nearest training images and patches."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.explain.because import RADIUS
from dgcli.explain.patches import CENTRES, PatchReader, on_common_grid
from dgcli.explain.subjects import Subjects


@dataclass(frozen=True)
class Reason:
    feature: int
    contribution: float
    """What the feature adds to the class's logit, beyond what it adds to the runner-up's."""
    example: int
    """The training row in which it does so most."""


def rationale(
    features: Tensor, weights: Tensor, chosen: int, runner_up: int, training: Tensor, count: int
) -> list[Reason]:
    difference = weights[chosen] - weights[runner_up]
    top = (difference * features).topk(min(count, len(features)))
    return [
        Reason(feature, value, int((training[:, feature] * difference[feature]).argmax()))
        for value, feature in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        if value > 0
    ]


def nearest(features: Tensor, training: Tensor, count: int) -> list[list[tuple[int, float]]]:
    """For each row of `features`, the closest training rows with their cosine similarity."""
    top = (F.normalize(features) @ F.normalize(training).T).topk(min(count, len(training)))
    return [list(zip(*row, strict=True)) for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)]


def nearest_of_class(features: Tensor, training: Subjects, label: int, count: int) -> list[tuple[int, float]]:
    rows = np.flatnonzero(training.labels == label)
    return [(int(rows[row]), cosine) for row, cosine in nearest(features[None], training.features[rows], count)[0]]


def matching_points(
    patches: PatchReader,
    subjects: Subjects,
    points: dict[int, tuple[float, float]],
    training: Subjects,
    pairs: list[tuple[int, int]],
) -> dict[tuple[int, int], tuple[float, float]]:
    """For each pair of a row and a training row, the place in the second that looks most like the first's point."""
    sought, found = {}, {}
    for rows, grids in patches.grids(subjects, np.array([*points])):
        for row, grid in zip(rows.tolist(), on_common_grid(grids), strict=True):
            distances = (CENTRES - torch.tensor(points[row])).norm(dim=1) / RADIUS
            sought[row] = torch.exp(-4 * distances.square()) @ grid
    for rows, grids in patches.grids(training, np.unique([other for _, other in pairs])):
        for other, grid in zip(rows.tolist(), F.normalize(on_common_grid(grids), dim=2), strict=True):
            for row in (row for row, wanted in pairs if wanted == other):
                found[row, other] = tuple(CENTRES[(grid @ sought[row]).argmax()].tolist())
    return found
