"""Style-agnostic networks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dgcli.algorithms.base import Batch, LoggedValues
from dgcli.algorithms.hparams import hparam, log10
from dgcli.algorithms.lazy import F, nn, torch
from dgcli.algorithms.roles import Update

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


_EPSILON = 1e-5


class SagNet(Update):
    name = "sagnet"
    label = "SagNet"
    paper = "Nam et al., 2021"
    full_name = "Style-agnostic network"
    title = "Reducing Domain Gap by Reducing Style Bias"
    url = "https://arxiv.org/abs/1910.11645"
    summary = "Reduces style bias by style randomization and an adversarial style-biased classifier."
    takes_losses = False

    @dataclass(frozen=True)
    class Hparams:
        sag_w_adv: float = hparam(0.1, "Weight of the adversarial style loss.", log10(-2, 1))
        form: Literal["domainbed", "gvrt"] = hparam(
            "domainbed", "Whose implementation to follow. The GVRT paper's swaps styles and contents within a source."
        )

    hp: Hparams

    def setup(self) -> None:
        shape = self.network.architecture
        self.style_head = self.keep("style_head", nn.Linear(shape.features, shape.classes))

    def make_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        featurizer, head, *others = groups
        self.head_optimizer = super().make_optimizer([head])
        self.style_optimizer = super().make_optimizer([{**head, "params": self.style_head.parameters()}])
        return super().make_optimizer([featurizer, *others])

    def step(self, batch: Batch) -> LoggedValues:
        learner = self.learner
        content, mean, variance = _split_style(learner.features(batch))
        partner = self._partners(batch, "perm_content")
        share = learner.tensor(batch.draws.uniform("alpha", len(content)))[:, None]
        restyled = _apply_style(content, mean[partner].lerp(mean, share), variance[partner].lerp(variance, share))
        content_loss = F.cross_entropy(self.network.logits(restyled), batch.y)
        learner.minimize(content_loss, learner.optimizer, self.head_optimizer)

        with torch.no_grad():
            styles = self._swap_contents(batch, "perm_style")
        style_loss = F.cross_entropy(self.style_head(styles), batch.y)
        learner.minimize(style_loss, self.style_optimizer)

        style_logits = self.style_head(self._swap_contents(batch, "perm_adv"))
        adversarial = -self.hp.sag_w_adv * style_logits.log_softmax(1).mean()
        learner.minimize(adversarial)
        return {"loss_c": content_loss, "loss_s": style_loss, "loss_adv": adversarial}

    def _partners(self, batch: Batch, name: str) -> Tensor:
        if self.hp.form == "gvrt":
            return self.learner.tensor(batch.draws.permutation_within(name, batch.domain_labels))
        return self.learner.tensor(batch.draws.permutation(name, len(batch.y)))

    def _swap_contents(self, batch: Batch, name: str) -> Tensor:
        """Returns features with each sample's style and another sample's content."""
        content, mean, variance = _split_style(self.learner.features(batch))
        return _apply_style(content[self._partners(batch, name)].detach(), mean, variance)


def _split_style(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the content, which is the normalized features, and the style, which is their mean and variance."""
    variance, mean = torch.var_mean(features, 1, keepdim=True)
    return (features - mean) / (variance + _EPSILON).sqrt(), mean, variance


def _apply_style(content: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return content * (variance + _EPSILON).sqrt() + mean
