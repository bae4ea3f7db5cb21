"""Gradient matching by inner steps."""

from __future__ import annotations

from dataclasses import dataclass

from dgcli.algorithms.base import Batch, LoggedValues, Needs
from dgcli.algorithms.hparams import choice, hparam
from dgcli.algorithms.lazy import F, torch
from dgcli.algorithms.roles import Update


class Fish(Update):
    name = "fish"
    label = "Fish"
    paper = "Shi et al., 2022"
    full_name = "Inter-domain gradient matching"
    title = "Gradient Matching for Domain Generalization"
    url = "https://arxiv.org/abs/2104.09937"
    summary = "Maximizes the inner product of the domains' gradients, by a first-order approximation."
    needs = Needs(sources=2)
    takes_losses = False

    @dataclass(frozen=True)
    class Hparams:
        meta_lr: float = hparam(
            0.5, "Outer step size, as a share of the inner loop's change.", choice(0.05, 0.1, 0.5), gt=0
        )

    hp: Hparams

    def step(self, batch: Batch) -> LoggedValues:
        state = self.network.float_tensors()
        start = [tensor.detach().clone() for tensor in state]
        for x, y in zip(batch.by_domain(batch.x), batch.by_domain(batch.y), strict=True):
            loss = F.cross_entropy(self.network(x), y)
            self.learner.minimize(loss)
        with torch.no_grad():
            torch._foreach_lerp_(state, start, 1 - self.hp.meta_lr)
        return {"loss": loss}
