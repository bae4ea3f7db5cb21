"""Meta-learning for domain generalization, first order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from dgcli.algorithms.base import Batch, LoggedValues, Needs
from dgcli.algorithms.draws import ring_pairs
from dgcli.algorithms.hparams import choice, hparam, log10
from dgcli.algorithms.lazy import F, torch
from dgcli.algorithms.roles import Update

if TYPE_CHECKING:
    from torch import Tensor


_ADAM_EPSILON = 1e-8


class MLDG(Update):
    name = "mldg"
    label = "MLDG"
    paper = "Li et al., 2018"
    full_name = "Meta-learning for domain generalization"
    title = "Learning to Generalize: Meta-Learning for Domain Generalization"
    url = "https://arxiv.org/abs/1710.03463"
    summary = "Requires a gradient step on the meta-train domains to lower the meta-test domains' loss too."
    needs = Needs(sources=2)
    takes_losses = False

    @dataclass(frozen=True)
    class Hparams:
        mldg_beta: float = hparam(1.0, "Weight of the meta-test loss.", log10(-1, 1))
        pairs: Literal["ring", "split"] = hparam(
            "ring", "How meta-train and meta-test domains are paired; ring gave DomainBed's published numbers."
        )
        n_meta_test: int = hparam(
            2, "Number of meta-test domains, at most all but one.", choice(1, 2), ge=1, when="pairs=split"
        )

    hp: Hparams

    def step(self, batch: Batch) -> LoggedValues:
        x = batch.by_domain(batch.x)
        y = batch.by_domain(batch.y)
        optimization = self.learner.optimization
        groups = self.learner.optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        learning_rates = [group["lr"] for group in groups for _ in group["params"]]
        state = [*parameters, *self.network.buffers()]
        gradients = [torch.zeros_like(parameter) for parameter in parameters]
        loss = batch.x.new_zeros(())
        for i, j in self._pairs(batch.draws.permutation("domain_order", len(x))):
            inner_loss = F.cross_entropy(self.network(x[i]), y[i])
            inner_gradients = optimization.gradients(inner_loss, parameters)
            # Taken after that pass: without its statistics, batch norm that is not frozen would never get any.
            start = [tensor.detach().clone() for tensor in state]
            self._first_adam_step(parameters, inner_gradients, learning_rates)
            outer_loss = F.cross_entropy(self.network(x[j]), y[j])
            outer_gradients = optimization.gradients(outer_loss, parameters)
            with torch.no_grad():
                torch._foreach_add_(gradients, inner_gradients, alpha=1 / len(x))
                torch._foreach_add_(gradients, outer_gradients, alpha=self.hp.mldg_beta / len(x))
                for tensor, value in zip(state, start, strict=True):
                    tensor.copy_(value)
                loss = loss + (inner_loss + self.hp.mldg_beta * outer_loss) / len(x)
        optimization.apply(self.learner.optimizer, gradients)
        return {"loss": loss}

    def _pairs(self, order: np.ndarray) -> list[tuple[int, int]]:
        """Returns pairs of a meta-train and a meta-test domain."""
        if self.hp.pairs == "ring":
            return ring_pairs(order)
        test_count = min(self.hp.n_meta_test, len(order) - 1)
        train_count = len(order) - test_count
        return [(order[k], order[train_count + k % test_count]) for k in range(train_count)]

    def _first_adam_step(self, parameters: list[Tensor], gradients: list[Tensor], learning_rates: list[float]) -> None:
        """Takes the step that a new Adam would: its bias correction cancels its moments, leaving g / (|g| + eps)."""
        # AdamW keeps its decay out of the gradient, and one step of it is too small to matter.
        decay = 0 if self.learner.optimization.kind == "adamw" else self.learner.common.weight_decay
        with torch.no_grad():
            for parameter, gradient, learning_rate in zip(parameters, gradients, learning_rates, strict=True):
                # In float16 a gradient can overflow; the update is then skipped, and the loss must stay a number.
                decayed = gradient.nan_to_num(0, 0, 0).add_(parameter, alpha=decay)
                parameter.addcdiv_(decayed, decayed.abs() + _ADAM_EPSILON, value=-learning_rate)
