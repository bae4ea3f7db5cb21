"""Mutual-information regularisation with the pretrained model."""

from __future__ import annotations

import copy
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dgcli.algorithms.base import Batch, Loss, Needs, Outputs
from dgcli.algorithms.hooks import hooked_stages
from dgcli.algorithms.hparams import choice, hparam
from dgcli.algorithms.lazy import F, nn, torch
from dgcli.algorithms.roles import Penalty

if TYPE_CHECKING:
    from torch import Tensor


_FLOOR, _FIRST_VARIANCE = 1e-5, 0.1


class MIRO(Penalty):
    name, label, paper = "miro", "MIRO", "Cha et al., 2022"
    full_name = "Mutual information regularization with oracle"
    title = "Domain Generalization by Mutual-Information Regularization with Pre-trained Models"
    url = "https://arxiv.org/abs/2203.10789"
    summary = "Maximizes a lower bound on the mutual information with the pretrained model's features."
    needs = Needs(pixels=True, inner_layers=True)

    @dataclass(frozen=True)
    class Hparams:
        ld: float = hparam(0.1, "Weight of the regulariser.", choice(1, 0.1, 0.01, 0.001))
        lr_mult: float = hparam(10.0, "Multiplies the learning rate of the variances.", gt=0)

    hp: Hparams

    def setup(self) -> None:
        self.pretrained = self.keep("pretrained", copy.deepcopy(self.network).requires_grad_(False).eval())
        start = math.log(math.expm1(_FIRST_VARIANCE - _FLOOR))
        shapes = [
            (1, maps.shape[1], 1, 1)
            for maps in self._pretrained_maps(
                self.network.class_weights.new_zeros(2, *self.learner.sources.input_shape)
            )
        ]
        self.variance = self.keep("variance", nn.ParameterList(torch.full(shape, start) for shape in shapes))
        self.maps: list[Tensor] = []

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.variance.parameters(), "factor": self.hp.lr_mult}]

    def around_step(self, batch: Batch) -> AbstractContextManager[None]:
        self.maps = []
        return hooked_stages(self.network.featurizer, self.maps.append)

    def losses(self, out: Outputs) -> dict[str, Loss]:
        stages, terms = len(self.variance), []
        for stage, (raw, before) in enumerate(zip(self.variance, self._pretrained_maps(out.batch.x), strict=True)):
            passes = self.maps[stage::stages]  # more than one if the sources went through separately
            now = passes[0] if len(passes) == 1 else torch.cat(passes)
            squares = (now.to(raw.dtype) - before).square().mean((0, 2, 3), keepdim=True)
            variance = F.softplus(raw) + _FLOOR
            terms.append((squares / variance + variance.log()).mean() / 2)
        self.maps.clear()
        return {"reg_loss": Loss(torch.stack(terms).sum(), self.hp.ld)}

    def _pretrained_maps(self, images: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        with torch.no_grad(), hooked_stages(self.pretrained.featurizer, maps.append):
            self.pretrained.features(images)
        return maps
