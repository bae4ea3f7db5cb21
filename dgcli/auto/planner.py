"""The sums of fine-tuning: what a recipe's steps, trial and scoring cost, and so how many steps the budget pays for."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dgcli.auto.budget import ESTIMATE_SHARE
from dgcli.auto.candidates import Tunable
from dgcli.auto.scoreboard import Score, Scoreboard
from dgcli.auto.tunables import given_for_all_methods
from dgcli.config.request import Request
from dgcli.config.resolve import resolve
from dgcli.config.run_config import RunConfig
from dgcli.core.sample_sizes import CALIBRATION_IMAGES, HEAD_IMAGES
from dgcli.dataset.protocols import protocol_of
from dgcli.runs.records import Candidate

Averaging = tuple[float, int]
"""Values of `wise_ft` and `views`."""

WISE_FT = 0.3
TRIAL_SCORED_IMAGES = 200
FEWEST_STEPS = 20
LOADING_SECONDS = 3

# Shares of the whole budget.
_TRIAL_SHARE = 0.07
_VIEWS_SHARE = 0.15
_USUAL_TRAINING_SHARE = 0.45
_LEAST_TRAINING_SHARE = 0.25
_DISTILLING_SHARE = 0.95

_BATCH_SIZE = {"cuda": 32}
_SMALL_BATCH_SIZE = 18
_EPOCHS = 16
_ENOUGH_STEPS = 300
"""Training ends after `_EPOCHS`, or after this many steps if that is later, whatever time is left."""
_FEWEST_TRAINING_IMAGES = 4000
_FEWEST_EPOCHS = 4
_VALIDATIONS = 3


@dataclass(frozen=True)
class Racer:
    """A network, its recipe so far, and its latest score: a probe's, or a trial's."""

    network: Tunable
    settings: dict[str, Any]
    score: Score


class Planner:
    """Fits recipes to the budget.

    Attributes:
        given: The values that the flags fix.
    """

    def __init__(self, board: Scoreboard) -> None:
        self.board = board
        self.given = given_for_all_methods(board.config)

    def plan(self, winner: Racer) -> Candidate:
        """Returns the winner with the steps that the remaining time pays for."""
        budget = self.board.budget
        config = self.configured(winner.settings)
        seconds = max(budget.left - self._scoring_seconds(winner, config.views), _LEAST_TRAINING_SHARE * budget.seconds)
        if not config.targets and len(config.sources) > 1:
            seconds /= 1 + ESTIMATE_SHARE
        steps = max(min(int(seconds / self._step_seconds(winner)), self._enough_steps(config)), FEWEST_STEPS)
        settings = winner.settings | schedule(self.given.get("steps", steps))
        return winner.score.candidate.model_copy(update={"settings": settings})

    def longest_schedule(self, racer: Racer) -> dict[str, int]:
        """Returns the steps that the remaining time pays for, if there is little to score afterwards."""
        affordable = int(_DISTILLING_SHARE * self.board.budget.left / self._step_seconds(racer))
        steps = min(affordable, 2 * self._enough_steps(self.configured(racer.settings)))
        return schedule(max(steps, FEWEST_STEPS))

    def configured(self, settings: dict[str, Any]) -> RunConfig:
        """Returns the run with this recipe, and without all that the choice must not depend on."""
        config = self.board.config
        request = Request(dataset=config.request.dataset, algo="erm", seed=0, overrides=self.given)
        request = replace(request, targets=config.request.targets, sources=config.request.sources)
        return resolve(
            request, config.dataset, preset=config.preset, precision=config.precision, preset_changes=settings
        )

    def can_train(self, network: Tunable) -> bool:
        """Returns whether there is time to train the network on enough images to be worth a try."""
        needed = min(_FEWEST_TRAINING_IMAGES, _FEWEST_EPOCHS * self.board.sample.source_images)
        return self.board.budget.images_within(_USUAL_TRAINING_SHARE, network.training_gmacs) >= needed

    def averagings(self, racer: Racer) -> list[Averaging]:
        """Returns what to score a trial with: the network as it is, then with views, then with WiSE-FT."""
        augment = self.given.get("augment", racer.settings.get("augment", "")).split("+")
        views = 2 if "flip" in augment else 1
        if "flip" in augment and {"turn", "rotate"}.intersection(augment):
            views = 4
        allowance = self._scoring_seconds(racer, 1) + _VIEWS_SHARE * self.board.budget.seconds
        while views > 1 and self._scoring_seconds(racer, views) > allowance:
            views //= 2
        plain = (self.given.get("wise_ft", 0.0), self.given.get("views", 1))
        with_views = (plain[0], self.given.get("views", views))
        with_wise_ft = (self.given.get("wise_ft", WISE_FT), plain[1])
        return list(dict.fromkeys([plain, with_views, with_wise_ft]))

    def batch_size(self, sources: int) -> int:
        """Returns an even number of images from each source, which together make a small batch."""
        config = self.board.config
        total = _BATCH_SIZE.get(self.board.device.type, _SMALL_BATCH_SIZE)
        if not protocol_of(config.dataset).batch_per_source:
            return 4 * (total // 4)
        return 2 * max(1, round(total / sources / 2))

    def _step_seconds(self, racer: Racer) -> float:
        return self.board.budget.of_step(
            _images_per_step(self.configured(racer.settings)), racer.network.training_gmacs
        )

    def _enough_steps(self, config: RunConfig) -> int:
        images = _EPOCHS * (1 - config.holdout_fraction) * self.board.sample.source_images
        return self.given.get("steps", max(_ENOUGH_STEPS, math.ceil(images / _images_per_step(config))))

    def trial_steps(self, racer: Racer) -> int:
        affordable = int(_TRIAL_SHARE * self.board.budget.seconds / self._step_seconds(racer))
        return min(affordable, self._enough_steps(self.configured(racer.settings)) // 4)

    def trial_seconds(self, racer: Racer) -> float:
        scored = HEAD_IMAGES + TRIAL_SCORED_IMAGES * sum(views for _, views in self.averagings(racer))
        training = self.trial_steps(racer) * self._step_seconds(racer)
        return training + self.board.budget.of_images(scored, racer.network.gmacs) + LOADING_SECONDS

    def _scoring_seconds(self, racer: Racer, views: int) -> float:
        """Returns what the final run spends beside its steps: on its head, validation, calibration and the target."""
        sample = self.board.sample
        validation = self.board.config.holdout_fraction * sample.source_images
        calibration = min(validation, CALIBRATION_IMAGES) + min(sample.source_images - validation, CALIBRATION_IMAGES)
        at_the_end = validation + calibration + sample.expected_target_images
        images = HEAD_IMAGES + _VALIDATIONS * validation + views * at_the_end
        return self.board.budget.of_images(images, racer.network.gmacs)


def _images_per_step(config: RunConfig) -> int:
    return config.images_per_domain * (config.groups_per_step or len(config.sources))


def schedule(steps: int) -> dict[str, int]:
    """Returns the settings of a run of so many steps."""
    return {"steps": steps, "warmup_steps": steps // 10, "eval_every": math.ceil(steps / (_VALIDATIONS - 1))}
