"""What the stages of the model search share: the sample, the budget, and the scores so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.auto.budget import Budget
from dgcli.auto.sample import SearchSample
from dgcli.config.run_config import RunConfig
from dgcli.core.cache import SEARCHES
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.runs.records import Candidate, Record

T = TypeVar("T")

TIED_ERROR = 0.01
TIED_LOSS = 0.005

_VERSION = 1
"""Part of every cached measurement's key. Raise it when the way of measuring changes."""


class Score(Record):
    """A candidate, with its error and its loss on each of some held-out images."""

    candidate: Candidate
    positions: list[int]
    """Of those images in the sample, in rising order."""
    errors: list[float]
    losses: list[float]

    @property
    def accuracy(self) -> float:
        return self.candidate.accuracy


@dataclass
class Scoreboard:
    """Measures, records and compares candidates."""

    config: RunConfig
    sample: SearchSample
    device: torch.device
    workers: int | None
    budget: Budget
    tried: list[Candidate] = field(default_factory=list)
    unloadable: dict[str, str] = field(default_factory=dict)
    """For each backbone that could not be loaded, the cause."""
    warnings: list[str] = field(default_factory=list)

    def measure(self, key: object, kind: type[T], compute: Callable[[], T]) -> T:
        """Returns a measurement, through the cache. Every choice follows from these, so methods and trials share it."""
        config = self.config
        context = [self.sample.digest, config.is_balanced, config.precision, self.device.type]
        return SEARCHES.value([_VERSION, context, key], kind, compute)

    def score(self, logits: Tensor, positions: np.ndarray, **described: Any) -> Score:
        """Returns the score of a candidate's logits for those images of the sample."""
        labels = torch.from_numpy(self.sample.labels[positions])
        errors = (logits.argmax(1) != labels).double().numpy()
        losses = F.cross_entropy(logits, labels, reduction="none").double().numpy()
        return self._summarized(Candidate(**described, accuracy=0, loss=0), positions, errors, losses)

    def joined(self, first: Score, second: Score) -> Score:
        """Returns one candidate's score on the images of two folds."""
        positions = np.array(first.positions + second.positions)
        order = np.argsort(positions)
        errors = np.array(first.errors + second.errors)[order]
        losses = np.array(first.losses + second.losses)[order]
        return self._summarized(first.candidate, positions[order], errors, losses)

    def _summarized(self, candidate: Candidate, positions: np.ndarray, errors: np.ndarray, losses: np.ndarray) -> Score:
        weights = self._weights(positions)
        accuracy = 1 - float(np.mean(weights * errors))
        loss = float(np.mean(weights * losses))
        candidate = candidate.model_copy(update={"accuracy": accuracy, "loss": loss, "images": len(positions)})
        return Score(candidate=candidate, positions=positions.tolist(), errors=errors.tolist(), losses=losses.tolist())

    def record(self, score: Score) -> Score:
        """Shows a score, and adds it to those that the run stores."""
        candidate = score.candidate
        self.tried.append(candidate)
        say(f"  {candidate.accuracy:6.1%} of {candidate.images:,}  {describe(candidate)}")
        return score

    def note_unloadable(self, backbone: str, error: UserError) -> None:
        words = str(error.__cause__ or error).split()
        self.unloadable[backbone] = " ".join(words)[:160].rstrip(".") + "."

    def first_that_ties(self, scores: Sequence[Score], *, by_loss: bool = False) -> Score:
        """Returns the first that is within a tolerance, or one paired standard error, of the best."""
        costs = self._costs(scores, by_loss=by_loss)
        gaps = costs - min(costs, key=np.mean)
        standard_errors = gaps.std(1) / np.sqrt(gaps.shape[1])
        ties = gaps.mean(1) <= np.maximum(TIED_LOSS if by_loss else TIED_ERROR, standard_errors)
        return scores[int(np.argmax(ties))]

    def is_clearly_better(self, score: Score, than: Score, by: float = 0.0) -> bool:
        """Returns whether `score` has fewer errors, `by` that much and by more than a tie besides."""
        ours, theirs = self._costs([score, than], by_loss=False)
        gaps = theirs - ours
        return bool(gaps.mean() > by + max(TIED_ERROR, gaps.std() / np.sqrt(len(gaps))))

    def errors(self, *scores: Score) -> list[float]:
        """Returns each one's mean error on the images that all were scored on."""
        return self._costs(scores, by_loss=False).mean(1).tolist()

    def _costs(self, scores: Sequence[Score], *, by_loss: bool) -> np.ndarray:
        shared = reduce(np.intersect1d, [np.array(score.positions) for score in scores])
        costs = [np.array(s.losses if by_loss else s.errors)[np.isin(s.positions, shared)] for s in scores]
        return np.array(costs) * self._weights(shared)

    def _weights(self, positions: np.ndarray) -> np.ndarray:
        labels = self.sample.labels[positions]
        weights = 1 / np.bincount(labels)[labels] if self.config.is_balanced else np.ones(len(labels))
        return weights / weights.mean()


def describe(candidate: Candidate) -> str:
    """Returns a candidate in a few words."""
    if candidate.kind == "frozen":
        start = "the class names" if candidate.class_names else "zero"
        return f"{candidate.backbone}, frozen, with a head from {start} and l2_sp={candidate.l2_sp:g}"
    settings = candidate.settings
    words = [f"{candidate.backbone} at {settings['image_size']} px"]
    if settings["depth"]:
        words.append(f"its first {settings['depth']} blocks")
    if settings["center_crop"] < 1:
        words.append(f"the central {settings['center_crop']:.0%}")
    words.append(f"fine-tuned for {settings['steps']:,} steps" if "steps" in settings else "linear probe")
    if settings.get("wise_ft"):
        words.append("WiSE-FT")
    if settings.get("views", 1) > 1:
        words.append(f"{settings['views']} views")
    return ", ".join(words)
