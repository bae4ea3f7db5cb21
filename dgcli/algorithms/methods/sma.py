"""The simple moving average of the weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dgcli.algorithms.base import Batch, Phase
from dgcli.algorithms.hparams import hparam
from dgcli.algorithms.lazy import torch
from dgcli.algorithms.roles import Average

if TYPE_CHECKING:
    from dgcli.models.network import Network


class SMA(Average):
    name = "sma"
    label = "SMA"
    paper = "Arpit et al., 2022"
    full_name = "Simple moving average"
    title = "Ensemble of Averages: Improving Model Selection and Boosting Performance in Domain Generalization"
    url = "https://arxiv.org/abs/2110.10832"
    summary = "Uses a simple moving average of the weights for model selection and for testing."

    @dataclass(frozen=True)
    class Hparams:
        sma_start: int = hparam(100, "The step at which weight averaging starts.", ge=1)

    @classmethod
    def phases(cls, hp: Any) -> list[Phase]:
        return [Phase("averaging", "sma_start", hp.sma_start - 1)]

    def setup(self) -> None:
        self.mean = self.keep("mean", self.network.frozen_copy())

    @property
    def evaluated(self) -> Network:
        return self.mean

    def after_step(self, batch: Batch) -> None:
        count = max(1, self.learner.global_step - self.hp.sma_start + 2)
        self.mean.move_towards(self.network, 1 / count)
        if count > 1 and self.mean.has_live_batch_norm:
            with torch.no_grad():
                self.mean.train()(batch.x)  # the mean of statistics is not the statistics of the mean
