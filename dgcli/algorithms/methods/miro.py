"""Mutual-information regularization with the pretrained model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dgcli.algorithms.base import Batch, Loss, Needs, Outputs
from dgcli.algorithms.hooks import hooked_stages
from dgcli.algorithms.hparams import choice, hparam
from dgcli.algorithms.lazy import F, nn, torch
from dgcli.algorithms.roles import Penalty

if TYPE_CHECKING:
    from torch import Tensor


_MIN_VARIANCE = 1e-5
_INITIAL_VARIANCE = 0.1


class MIRO(Penalty):
    name = "miro"
    label = "MIRO"
    paper = "Cha et al., 2022"
    full_name = "Mutual information regularization with oracle"
    title = "Domain Generalization by Mutual-Information Regularization with Pre-trained Models"
    url = "https://arxiv.org/abs/2203.10789"
    summary = "Maximizes a lower bound on the mutual information with the pretrained model's features."
    needs = Needs(pixels=True, inner_layers=True)
    uses_layer_hooks = True

    @dataclass(frozen=True)
    class Hparams:
        ld: float = hparam(0.1, "Weight of the mutual information regularizer.", choice(1, 0.1, 0.01, 0.001))
        lr_mult: float = hparam(10.0, "Learning rate of the variance encoders, as a multiple of lr.", gt=0)

    hp: Hparams

    def setup(self) -> None:
        self.pretrained = self.keep("pretrained", self.network.frozen_copy())
        start = math.log(math.expm1(_INITIAL_VARIANCE - _MIN_VARIANCE))  # the inverse of softplus
        blank = self.pretrained.with_context(self.network.class_weights.new_zeros(2, *self.learner.sources.input_shape))
        shapes = [(1, maps.shape[1], 1, 1) for maps in self._pretrained_maps(blank)]
        self.variance = self.keep("variance", nn.ParameterList(torch.full(shape, start) for shape in shapes))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": self.variance.parameters(), "factor": self.hp.lr_mult}]

    def around_step(self, batch: Batch) -> AbstractContextManager[None]:
        from dgcli.distributed.sharding import LayerHook

        self.hook = LayerHook(self._squared_changes)
        return self.learner.sharding.hooked(self.hook)

    @contextmanager
    def _squared_changes(self, images: Tensor, rows: slice) -> Iterator[list[Tensor]]:
        """Collects the mean squared distance to the pretrained network's maps, for each stage, image and channel."""
        pretrained_maps = self._pretrained_maps(images)
        squares = []

        def measure(maps: Tensor) -> None:
            change = maps.to(self.learner.dtype) - pretrained_maps.pop(0)
            squares.append(change.square().mean((2, 3), keepdim=True))

        with hooked_stages(self.network.featurizer, measure):
            yield squares

    def losses(self, out: Outputs) -> dict[str, Loss]:
        terms = []
        # There is more than one pass if the sources went through separately.
        for raw, passes in zip(self.variance, zip(*self.hook.results, strict=True), strict=True):
            variance = F.softplus(raw) + _MIN_VARIANCE
            terms.append((torch.cat(passes).mean(0) / variance + variance.log()).mean() / 2)
        self.hook.results.clear()
        return {"reg_loss": Loss(torch.stack(terms).sum(), self.hp.ld)}

    def _pretrained_maps(self, images: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        with torch.no_grad(), hooked_stages(self.pretrained.featurizer, maps.append):
            self.pretrained.featurize(images)
        return maps
