"""Mixup between domains."""

from __future__ import annotations

from dataclasses import dataclass

from dgcli.algorithms.base import Batch, LoggedValues, Needs
from dgcli.algorithms.draws import ring_pairs
from dgcli.algorithms.hparams import hparam, log10
from dgcli.algorithms.lazy import F, torch
from dgcli.algorithms.roles import Update


class Mixup(Update):
    name = "mixup"
    label = "Mixup"
    paper = "Yan et al., 2020"
    full_name = "Inter-domain mixup"
    title = "Improve Unsupervised Domain Adaptation with Mixup Training"
    url = "https://arxiv.org/abs/2001.00677"
    summary = "Trains on linear interpolations of images and labels from pairs of domains."
    needs = Needs(sources=2, pixels=True)
    takes_losses = False

    @dataclass(frozen=True)
    class Hparams:
        mixup_alpha: float = hparam(0.2, "The mixing ratio is drawn from Beta(alpha, alpha).", log10(-1, 1), gt=0)

    hp: Hparams

    def step(self, batch: Batch) -> LoggedValues:
        x = batch.by_domain(batch.x)
        y = batch.by_domain(batch.y)
        pairs = ring_pairs(batch.draws.permutation("domain_order", len(x)))
        shares = batch.draws.beta("lam", self.hp.mixup_alpha, len(x)).tolist()
        losses = []
        for (i, j), share in zip(pairs, shares, strict=True):
            logits = self.network(share * x[i] + (1 - share) * x[j])
            losses.append(share * F.cross_entropy(logits, y[i]) + (1 - share) * F.cross_entropy(logits, y[j]))
        loss = torch.stack(losses).mean()
        self.learner.minimize(loss)
        return {"loss": loss}
