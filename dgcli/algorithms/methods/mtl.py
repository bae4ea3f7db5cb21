"""Marginal transfer learning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dgcli.algorithms.base import Batch, LoggedValues, Needs
from dgcli.algorithms.hparams import choice, hparam
from dgcli.algorithms.lazy import F, torch
from dgcli.algorithms.roles import Update

_PREDICTION_BATCH = 64


class MTL(Update):
    name = "mtl"
    label = "MTL"
    paper = "Blanchard et al., 2021"
    full_name = "Marginal transfer learning"
    title = "Domain Generalization by Marginal Transfer Learning"
    url = "https://arxiv.org/abs/1711.07910"
    summary = "Augments each feature vector with the mean embedding of its domain's marginal distribution."
    needs = Needs(per_domain=True)
    takes_losses = False
    separate_passes = True
    transductive = True

    @dataclass(frozen=True)
    class Hparams:
        mtl_ema: float = hparam(
            0.99, "Weight of the new batch in a domain's mean embedding.", choice(0.5, 0.9, 0.99, 1), le=1
        )
        as_released: bool = hparam(False, "Give the head noise in place of the mean embedding, as DomainBed does.")

    hp: Hparams

    @classmethod
    def architecture(cls, hp: Hparams, per_domain: int) -> dict[str, Any]:
        return {"summary": "noise" if hp.as_released else "batch-mean", "support": _PREDICTION_BATCH}

    def setup(self) -> None:
        shape = (len(self.learner.sources.pools), self.network.architecture.features)
        self.embeddings = self.keep("embeddings", torch.zeros(shape))

    def step(self, batch: Batch) -> LoggedValues:
        share = self.hp.mtl_ema
        features = batch.by_domain(self.learner.features(batch))
        labels = batch.by_domain(batch.y)
        losses = []
        for domain, z, y in zip(batch.domains, features, labels, strict=True):
            mean = share * z.mean(0) + (1 - share) * self.embeddings[domain]
            self.embeddings[domain] = mean.detach()
            losses.append(F.cross_entropy(self.network.logits(z, mean), y))
        loss = torch.stack(losses).sum()
        self.learner.minimize(loss)
        return {"loss": loss}
