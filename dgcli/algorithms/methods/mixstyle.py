"""Mixing the feature statistics of images."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dgcli.algorithms.base import Batch, Needs
from dgcli.algorithms.draws import ring
from dgcli.algorithms.hooks import hooked_stages
from dgcli.algorithms.hparams import hparam
from dgcli.algorithms.lazy import torch
from dgcli.algorithms.roles import ForwardPass

if TYPE_CHECKING:
    from torch import Tensor


_EPSILON = 1e-6


class MixStyle(ForwardPass):
    name, label, paper = "mixstyle", "MixStyle", "Zhou et al., 2021"
    full_name = "Mixing instance-level feature statistics"
    title = "Domain Generalization with MixStyle"
    url = "https://arxiv.org/abs/2104.02008"
    summary = "Synthesizes new styles by mixing two images' feature means and standard deviations."
    needs = Needs(pixels=True, inner_layers=True)

    @dataclass(frozen=True)
    class Hparams:
        mix: Literal["random", "cross-domain"] = hparam(
            "random", "Partners from anywhere, after stages 1 to 3; or from another source, after stages 1 and 2."
        )
        mix_probability: float = hparam(0.5, "How often each placement is active.", le=1)
        mix_alpha: float = hparam(0.1, "Both parameters of the blend's Beta distribution.", gt=0)

    hp: Hparams

    @classmethod
    def needs_for(cls, hp: Hparams) -> Needs:
        return cls.needs if hp.mix == "random" else replace(cls.needs, sources=2, even_batch=True)

    def around_step(self, batch: Batch) -> AbstractContextManager[None]:
        backbone: Any = self.network.featurizer
        circles: list[tuple[np.ndarray, ...]] = [(np.arange(len(batch.y)),)]
        if self.hp.mix == "cross-domain":
            halves = np.arange(len(batch.y)).reshape(len(batch.domains), 2, -1)
            pairs = ring(batch.draws.permutation("domain_order", len(batch.domains)))
            circles = [(halves[i, 0], halves[j, 1]) for i, j in pairs]
        inner = min(3 if self.hp.mix == "random" else 2, len(backbone.stages()) - 2)  # never the first or the last
        return hooked_stages(backbone, partial(self._mix, batch, circles), slice(1, 1 + inner))

    def _mix(self, batch: Batch, circles: list[tuple[np.ndarray, ...]], maps: Tensor) -> Tensor:
        """Each circle is active or not on its own. If it has two halves, each takes partners from the other."""
        draws, partners = batch.draws, np.arange(len(maps))
        active = draws.uniform("active", len(circles)) < self.hp.mix_probability
        if not active.any():
            return maps
        for circle in compress(circles, active):
            for takers, givers in zip(circle, reversed(circle), strict=True):
                partners[takers] = givers[draws.permutation("partner", len(givers))]
        shares = self.learner.tensor(draws.beta("lam", self.hp.mix_alpha, len(maps)))
        return mix_styles(maps, shares, self.learner.tensor(partners))


def mix_styles(maps: Tensor, shares: Tensor, partners: Tensor) -> Tensor:
    variance, mean = torch.var_mean(maps.detach().to(shares.dtype), (2, 3), keepdim=True)
    spread, shares = (variance + _EPSILON).sqrt(), shares.view(-1, 1, 1, 1)
    scale = spread[partners].lerp(spread, shares) / spread
    return torch.addcmul(mean[partners].lerp(mean, shares) - mean * scale, maps, scale).to(maps.dtype)
