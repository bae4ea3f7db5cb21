"""ERM++: a warm start of the head, and a moving average."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dgcli.algorithms.base import Batch, Needs, Phase
from dgcli.algorithms.hparams import hparam
from dgcli.algorithms.methods.sma import SMA

# With a second pass, the learning rate drops when the validation loss stalls, and the last drop ends the first pass.
_DROP_FACTOR = 0.1
_MAX_DROPS = 3
_PATIENCE = 2
_MIN_IMPROVEMENT = 1e-4


class ERMPlusPlus(SMA):
    name = "erm++"
    label = "ERMPlusPlus"
    paper = "Teterwak et al., 2023"
    full_name = "Improved empirical risk minimization"
    title = "ERM++: An Improved Baseline for Domain Generalization"
    url = "https://arxiv.org/abs/2304.01973"
    summary = "Warm-starts the classifier on a frozen backbone, then fine-tunes with weight averaging."
    swaps_optimizer = True

    @dataclass(frozen=True)
    class Hparams:
        linear_steps: int = hparam(500, "The last step of the warm start, which trains only the head.")
        linear_lr: float = hparam(5e-5, "Learning rate of the warm start.", gt=0, like="lr")
        sma_start: int = hparam(600, "The step at which weight averaging starts.", ge=1)
        second_pass: bool = hparam(
            False, "Train a second time, on training and validation images, with the first pass's schedule."
        )

    @classmethod
    def needs_for(cls, hp: Hparams) -> Needs:
        return Needs(second_pass=hp.second_pass)

    @classmethod
    def phases(cls, hp: Hparams) -> list[Phase]:
        return [Phase("training the featurizer", "linear_steps", hp.linear_steps + 1), *super().phases(hp)]

    def setup(self) -> None:
        super().setup()
        _, head = self.learner.network_groups()
        self.head_optimizer = self.learner.optimization.make(
            [head], self.hp.linear_lr, self.learner.common.weight_decay
        )
        self.schedule: dict[str, Any] = {"best": math.inf, "waited": 0, "drops": []}
        if self.hp.second_pass:
            self.keep("schedule", self.schedule)

    def after_evaluation(self, validation_loss: float) -> bool:
        schedule = self.schedule
        if not self.hp.second_pass or self.learner.global_step <= self.hp.linear_steps:
            return False
        if validation_loss < (1 - _MIN_IMPROVEMENT) * schedule["best"]:
            schedule.update(best=validation_loss, waited=0)
        elif schedule["waited"] + 1 < _PATIENCE:
            schedule["waited"] += 1
        else:
            schedule.update(waited=0, drops=[*schedule["drops"], self.learner.global_step])
        return len(schedule["drops"]) == _MAX_DROPS

    def replay(self, first_pass: Any) -> None:
        self.schedule.update(first_pass.schedule)

    @property
    def learning_rate_factor(self) -> float:
        return _DROP_FACTOR ** sum(drop <= self.learner.global_step for drop in self.schedule["drops"])

    @contextmanager
    def around_step(self, batch: Batch) -> Iterator[None]:
        learner = self.learner
        shared_optimizer = learner.optimizer
        if learner.global_step <= self.hp.linear_steps:
            learner.optimizer = self.head_optimizer
            learner.train_head_only = True
        try:
            yield
        finally:
            learner.optimizer = shared_optimizer
            learner.train_head_only = False
