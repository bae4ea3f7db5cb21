"""What in the features speaks for a decision: RIDG's rationale, and the nearest training images."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F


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
