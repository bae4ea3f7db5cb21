"""Selective augmentation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from dgcli.algorithms.base import Batch, LoggedValues, Needs
from dgcli.algorithms.draws import Draws
from dgcli.algorithms.hparams import hparam
from dgcli.algorithms.lazy import F
from dgcli.algorithms.roles import Update

if TYPE_CHECKING:
    from torch import Tensor


class LISA(Update):
    name = "lisa"
    label = "LISA"
    paper = "Yao et al., 2022"
    full_name = "Learning invariant predictors with selective augmentation"
    title = "Improving Out-of-Distribution Robustness via Selective Augmentation"
    url = "https://arxiv.org/abs/2201.00299"
    summary = "Interpolates samples with one label and different domains, or one domain and different labels."
    needs = Needs(even_batch=True, pixels=True)
    takes_losses = False

    @dataclass(frozen=True)
    class Hparams:
        lisa_intra_label: float = hparam(1.0, "Share of intra-label steps; the others are intra-domain.", le=1)
        lisa_alpha: float = hparam(2.0, "The mixing ratio is drawn from Beta(alpha, alpha).", gt=0)
        lisa_mix: Literal["cutmix", "linear"] = hparam(
            "cutmix", "How two images are mixed: CutMix, or linear interpolation."
        )
        lisa_other_domain: bool = hparam(
            True, "Take intra-label partners from another domain, which the authors' code does not."
        )

    hp: Hparams

    def setup(self) -> None:
        self.labels = self.learner.sources.labels
        self.domain_pools = self.learner.sources.pools
        self.domains = np.empty(len(self.labels), np.int64)
        for domain, pool in enumerate(self.domain_pools):
            self.domains[pool] = domain
        train = np.concatenate(self.domain_pools)
        self.class_pools = {label: train[self.labels[train] == label] for label in np.unique(self.labels)}

    def choose(self, indices: np.ndarray, draws: Draws) -> np.ndarray:
        """Returns a batch of half the drawn samples, followed by a partner for each."""
        within_class = draws.rng.random() < self.hp.lisa_intra_label
        firsts = indices[:, : indices.shape[1] // 2].flatten()
        partners = [draws.rng.choice(self._candidates(index, within_class)) for index in firsts]
        return np.concatenate([firsts, partners]).reshape(indices.shape)

    def _candidates(self, index: int, within_class: bool) -> np.ndarray:
        """Returns a sample's possible partners: of its class in another domain, or of its domain in another class."""
        if within_class:
            pool = self.class_pools[self.labels[index]]
            differing = pool[self.domains[pool] != self.domains[index]]
        else:
            pool = self.domain_pools[self.domains[index]]
            differing = pool[self.labels[pool] != self.labels[index]]
        must_differ = self.hp.lisa_other_domain or not within_class
        if must_differ and len(differing):
            return differing
        return pool[pool != index] if len(pool) > 1 else pool

    def step(self, batch: Batch) -> LoggedValues:
        half = len(batch.y) // 2
        mixed, shares = self._mix(batch, batch.x.roll(half, 0))
        logits = self.network(mixed)
        losses = F.cross_entropy(logits, batch.y, reduction="none")
        partner_losses = F.cross_entropy(logits, batch.y.roll(half), reduction="none")
        loss = (shares * losses + (1 - shares) * partner_losses).mean()
        self.learner.minimize(loss)
        return {"loss": loss}

    def _mix(self, batch: Batch, partners: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns the mixed images, and the share of each that is not its partner's."""
        if self.hp.lisa_mix == "linear":
            shares = self.learner.tensor(batch.draws.beta("lam", self.hp.lisa_alpha, len(partners)))
            return partners.lerp(batch.x, shares.view(-1, 1, 1, 1)), shares
        sides = np.array(batch.x.shape[2:])
        box = (np.sqrt(1 - batch.draws.beta("lam", self.hp.lisa_alpha, 1)) * sides).astype(int)
        start = (batch.draws.uniform("centre", 2) * sides).astype(int) - box // 2
        top, left = np.clip(start, 0, sides)
        bottom, right = np.clip(start + box, 0, sides)
        mixed = batch.x.clone()
        mixed[:, :, top:bottom, left:right] = partners[:, :, top:bottom, left:right]
        return mixed, float(1 - (bottom - top) * (right - left) / sides.prod())
