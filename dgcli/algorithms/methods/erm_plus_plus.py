"""ERM++: a warm start of the head, and a moving average."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dgcli.algorithms.base import Batch, Phase
from dgcli.algorithms.hparams import hparam
from dgcli.algorithms.methods.sma import SMA


class ERMPlusPlus(SMA):
    name, label, paper = "erm++", "ERMPlusPlus", "Teterwak et al., 2023"
    full_name = "Improved empirical risk minimization"
    title = "ERM++: An Improved Baseline for Domain Generalization"
    url = "https://arxiv.org/abs/2304.01973"
    summary = "Warm-starts the classifier on a frozen backbone, then fine-tunes with weight averaging."
    drives_optimizer = True

    @dataclass(frozen=True)
    class Hparams:
        linear_steps: int = hparam(500, "The last step at which only the head moves.")
        linear_lr: float = hparam(5e-5, "Learning rate of those steps.", gt=0, like="lr")
        sma_start: int = hparam(600, "The update at which averaging starts.", ge=1)

    @classmethod
    def phases(cls, hp: Hparams) -> list[Phase]:
        return [Phase("training the featurizer", "linear_steps", hp.linear_steps + 1), *super().phases(hp)]

    def setup(self) -> None:
        super().setup()
        _, head = self.learner.network_groups()
        self.head_optimizer = self.learner.optimization.make(
            [head], self.hp.linear_lr, self.learner.common.weight_decay
        )

    @contextmanager
    def around_step(self, batch: Batch) -> Iterator[None]:
        learner, shared = self.learner, self.learner.optimizer
        if learner.updates <= self.hp.linear_steps:
            learner.optimizer, learner.featurizer_held = self.head_optimizer, True
        try:
            yield
        finally:
            learner.optimizer, learner.featurizer_held = shared, False
