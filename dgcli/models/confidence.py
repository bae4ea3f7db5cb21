"""Calibrated confidence and abstention, from a model's logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

_MIN_TEMPERATURE = 1e-3
_MAX_TEMPERATURE = 1e3
_BISECTION_STEPS = 20
_MANY_CLASSES = 20


def familiarity(logits: Tensor) -> Tensor:
    """Returns the largest logit less the mean. It is low for an unseen class, even when the softmax is confident."""
    return logits.amax(1) - logits.mean(1)


def standardized(logits: Tensor) -> Tensor:
    """Scales each row of logits to a standard deviation of 1, if there are enough classes to show a scale.

    A new style shrinks all the logits, by more than it costs in accuracy, and this undoes that.
    """
    if logits.shape[1] >= _MANY_CLASSES:
        return logits / logits.std(1, keepdim=True).clamp(min=1e-6)
    return logits


def calibrated_probabilities(logits: Tensor, temperature: float | None) -> Tensor:
    """Returns the softmax, calibrated if there is a temperature, which must have been fitted to standardized logits."""
    if temperature is not None:
        logits = standardized(logits) / temperature
    return logits.softmax(1)


def confidence(logits: Tensor, temperature: float | None) -> Tensor:
    """Returns the calibrated probability of each row's top class."""
    return calibrated_probabilities(logits, temperature).amax(1)


@dataclass(frozen=True)
class Thresholds:
    """A temperature, and the familiarity and confidence below which a model abstains.

    The defaults leave the probabilities as they are, and never abstain.
    """

    temperature: float | None = None
    familiarity: float = -math.inf
    confidence: float = 0.0
    by_class: Mapping[int, float] = field(default_factory=dict)
    """For some predicted classes, what takes the place of `familiarity`."""
    offsets: Mapping[int, float] = field(default_factory=dict)
    """An operating point: what is added to a class's logit before the answer is chosen."""

    def decide(self, logits: Tensor) -> Tensor:
        """Returns the logits whose largest is the answer."""
        return logits + logits.new_tensor([self.offsets.get(label, 0) for label in range(logits.shape[1])])

    def least_familiarities(self, classes: int) -> list[float]:
        """Returns, for each class as the answer, the familiarity below which the model abstains."""
        return [self.by_class.get(label, self.familiarity) for label in range(classes)]

    def judge(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the calibrated confidence in each row's answer, and whether to abstain."""
        answers = self.decide(logits).argmax(1, keepdim=True)
        calibrated = calibrated_probabilities(logits, self.temperature).gather(1, answers)[:, 0]
        least = logits.new_tensor(self.least_familiarities(logits.shape[1]))
        abstain = (familiarity(logits) < least[logits.argmax(1)]) | (calibrated < self.confidence)
        return calibrated, abstain


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Returns the temperature that minimizes the log loss of held-out logits (Guo et al., 2017).

    Targets are smoothed as Platt's are, or a few images that are all right would make every answer certain.
    """
    label_logits = logits.gather(1, labels[:, None])[:, 0]
    runner_up = logits.scatter(1, labels[:, None], -math.inf).amax(1) if logits.shape[1] > 1 else label_logits
    target = torch.lerp(label_logits, runner_up, 1 / (len(labels) + 2)).sum()
    # The loss is convex in the inverse temperature, and least where the expected logit equals the target's.
    low = _MIN_TEMPERATURE
    high = _MAX_TEMPERATURE
    for _ in range(_BISECTION_STEPS):
        middle = math.sqrt(low * high)
        expected = ((logits / middle).softmax(1) * logits).sum()
        if expected > target:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)
