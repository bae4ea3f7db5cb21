"""What a model's logits say beyond its answer: how often such an answer is right, and whether to give one at all."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_COLDEST, _WARMEST, _HALVINGS = 1e-3, 1e3, 20
_MANY_CLASSES = 20


def familiarity(logits: Tensor) -> Tensor:
    """The largest logit, which is low for a class that the model never saw even when the softmax is sure."""
    return logits.amax(1) - logits.mean(1)


def standardized(logits: Tensor) -> Tensor:
    """A new style shrinks all the logits, by more than it costs in accuracy. A few classes show no scale to undo."""
    return logits / logits.std(1, keepdim=True).clamp(min=1e-6) if logits.shape[1] >= _MANY_CLASSES else logits


def confidence(logits: Tensor, temperature: float | None) -> Tensor:
    """`temperature` was fitted to standardized logits. Without one, this is the plain probability."""
    return (logits if temperature is None else standardized(logits) / temperature).softmax(1).amax(1)


@dataclass(frozen=True)
class Thresholds:
    """The defaults leave the probabilities as they are, and never abstain."""

    temperature: float | None = None
    familiarity: float = -math.inf
    confidence: float = 0.0

    def judge(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's calibrated confidence, and whether to abstain."""
        sure = confidence(logits, self.temperature)
        return sure, (familiarity(logits) < self.familiarity) | (sure < self.confidence)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Minimizes the held-out log loss (Guo et al., 2017), which is convex in the inverse, by bisection.

    Targets are smoothed as Platt's are, or a few images that are all right would make every answer certain.
    """
    chosen = logits.gather(1, labels[:, None])[:, 0]
    runner_up = logits.scatter(1, labels[:, None], -math.inf).amax(1) if logits.shape[1] > 1 else chosen
    wanted = torch.lerp(chosen, runner_up, 1 / (len(labels) + 2)).sum()
    low, high = _COLDEST, _WARMEST
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if ((logits / middle).softmax(1) * logits).sum() > wanted else (low, middle)
    return math.sqrt(low * high)
