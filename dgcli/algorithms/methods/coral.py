"""Deep correlation alignment."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dgcli.algorithms.base import Loss, Needs, Outputs
from dgcli.algorithms.hparams import hparam, log10
from dgcli.algorithms.roles import Penalty

if TYPE_CHECKING:
    from torch import Tensor


class CORAL(Penalty):
    name = "coral"
    label = "CORAL"
    paper = "Sun and Saenko, 2016"
    full_name = "Deep correlation alignment"
    title = "Deep CORAL: Correlation Alignment for Deep Domain Adaptation"
    url = "https://arxiv.org/abs/1607.01719"
    summary = "Aligns the means and covariances of the source domains' features."
    needs = Needs(sources=2, batch=2)
    separate_passes = True

    @dataclass(frozen=True)
    class Hparams:
        mmd_gamma: float = hparam(1.0, "Weight of the distance between sources.", log10(-1, 1))
        unlabelled_target: bool = hparam(False, "Align the target's unlabelled images too: domain adaptation.")

    hp: Hparams

    @classmethod
    def needs_for(cls, hp: Hparams) -> Needs:
        return replace(cls.needs, sources=1, target=True) if hp.unlabelled_target else cls.needs

    def losses(self, out: Outputs) -> dict[str, Loss]:
        size = len(out.features) // len(out.batch.domains)
        features = self.learner.with_target(out.features, out.batch).unflatten(0, (-1, size))
        sources, _, width = features.shape
        means = features.mean(1, keepdim=True)
        centred = (features - means).flatten(0, 1)
        # Inner products of the covariances, from N x N products of samples in place of D x D matrices.
        products = (centred @ centred.T).square().view(sources, size, sources, size).sum((1, 3)) / (size - 1) ** 2
        covariance_gap = mean_pair_distance(products) / width**2
        return {"penalty": Loss(2 * means.var(0).mean() + covariance_gap, self.hp.mmd_gamma)}


def mean_pair_distance(products: Tensor) -> Tensor:
    """Returns the mean squared distance between distinct points, given their inner products."""
    count = len(products)
    return 2 * (count * products.diagonal().sum() - products.sum()) / (count * (count - 1))
