"""Domain-adversarial training, plain and conditioned on the class."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dgcli.algorithms.base import Batch, LoggedValues, Needs
from dgcli.algorithms.hparams import choice, hparam, log2, log10
from dgcli.algorithms.lazy import F, nn, torch
from dgcli.algorithms.roles import Update
from dgcli.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class DANN(Update):
    name = "dann"
    label = "DANN"
    paper = "Ganin et al., 2016"
    full_name = "Domain-adversarial neural network"
    title = "Domain-Adversarial Training of Neural Networks"
    url = "https://arxiv.org/abs/1505.07818"
    summary = "Learns domain-invariant features by adversarial training against a domain classifier."
    needs = Needs(sources=2)

    @dataclass(frozen=True)
    class Hparams:
        lr_g: float = hparam(5e-5, "Learning rate of the network.", gt=0, like="lr")
        lr_d: float = hparam(5e-5, "Learning rate of the discriminator.", gt=0, like="lr")
        weight_decay_g: float = hparam(0.0, "Weight decay of the network.", like="weight_decay")
        weight_decay_d: float = hparam(0.0, "Weight decay of the discriminator.", log10(-6, -2))
        lambda_: float = hparam(1.0, "Weight of the adversarial loss.", log10(-2, 2))
        d_steps_per_g_step: int = hparam(
            1, "Discriminator updates per network update.", log2(0, 3), ge=1, when="form=domainbed"
        )
        grad_penalty: float = hparam(0.0, "Weight of the discriminator's gradient penalty.", log10(-2, 1))
        grad_penalty_of: Literal["loss", "softmax"] = hparam(
            "loss",
            "What the gradient penalty differentiates; DomainBed used softmax before August 2022.",
            when="grad_penalty",
        )
        beta1: float = hparam(0.5, "Adam's beta1, for the network and the discriminator.", choice(0, 0.5), lt=1)
        mlp_width: int = hparam(256, "Width of the discriminator.", log2(6, 10), ge=1)
        mlp_depth: int = hparam(3, "Linear layers of the discriminator.", choice(3, 4, 5), ge=2)
        mlp_dropout: float = hparam(0.0, "Dropout in the discriminator.", choice(0, 0.1, 0.5), lt=1)
        form: Literal["domainbed", "gvrt"] = hparam(
            "domainbed", "Whose implementation to follow. The GVRT paper's updates both networks on every batch."
        )
        unlabelled_target: bool = hparam(False, "Align the target's unlabelled images too: domain adaptation.")

    hp: Hparams

    @classmethod
    def needs_for(cls, hp: Hparams) -> Needs:
        return replace(cls.needs, sources=1, target=True) if hp.unlabelled_target else cls.needs

    def setup(self) -> None:
        hp = self.hp
        outputs = len(self.learner.sources.pools)
        if hp.unlabelled_target or hp.form == "gvrt":  # whose discriminator always has an output for the target
            outputs += 1
        widths = [self.network.architecture.features, *[hp.mlp_width] * (hp.mlp_depth - 1), outputs]
        self.discriminator = self.keep("discriminator", nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths)))
        self.adversary_optimizer = self.learner.optimization.make(
            [{"params": self._adversary_parameters()}], hp.lr_d, hp.weight_decay_d, betas=(hp.beta1, 0.9)
        )

    def make_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        return self.learner.optimization.make(groups, self.hp.lr_g, self.hp.weight_decay_g, betas=(self.hp.beta1, 0.9))

    def step(self, batch: Batch) -> LoggedValues:
        d_steps = self.hp.d_steps_per_g_step
        is_discriminator_turn = (self.learner.global_step + 1) % (d_steps + 1) < d_steps
        if self.hp.form == "domainbed" and is_discriminator_turn:
            with torch.no_grad():
                features = self.learner.features(batch)
            return self._step_discriminator(self.learner.with_target(features, batch), batch)
        out = self.learner.forward(batch)
        features = self.learner.with_target(out.features, batch)
        discriminator_logged = self._step_discriminator(features, batch) if self.hp.form == "gvrt" else {}
        objective, logged = self.learner.objective(out)
        loss = objective - self.hp.lambda_ * self._domain_loss(features, batch)
        self.learner.minimize(loss)
        return {**discriminator_logged, **logged, "gen_loss": loss}

    def _step_discriminator(self, features: Tensor, batch: Batch) -> LoggedValues:
        loss = self._domain_loss(features.detach().requires_grad_(), batch)
        self.learner.minimize(loss, self.adversary_optimizer)
        return {"disc_loss": loss}

    def _domain_loss(self, features: Tensor, batch: Batch) -> Tensor:
        inputs = self._discriminator_inputs(features, batch)
        hidden = inputs
        for layer in self.discriminator[:-1]:
            hidden = F.relu(F.dropout(layer(hidden), self.hp.mlp_dropout))
        of_target = np.full(len(features) - len(batch.labels), len(self.learner.sources.pools))
        domains = self.learner.tensor(np.append(batch.domain_labels, of_target))
        logits = self.discriminator[-1](hidden)
        losses = F.cross_entropy(logits, domains, reduction="none")
        loss = self._reduce(losses, batch)
        if self.hp.grad_penalty:
            # The older form is constant, and so penalizes nothing, whenever every source is in the batch.
            penalized = losses if self.hp.grad_penalty_of == "loss" else logits.softmax(1)[:, domains]
            (gradients,) = torch.autograd.grad(penalized.sum(), inputs, create_graph=True)
            loss = loss + self.hp.grad_penalty * gradients.square().sum(1).mean()
        return loss

    def _adversary_parameters(self) -> list[Tensor]:
        return list(self.discriminator.parameters())

    def _discriminator_inputs(self, features: Tensor, batch: Batch) -> Tensor:
        return features

    def _reduce(self, losses: Tensor, batch: Batch) -> Tensor:
        return losses.mean()


class CDANN(DANN):
    name = "cdann"
    label = "CDANN"
    paper = "Li et al., 2018"
    full_name = "Conditional domain-adversarial neural network"
    title = "Deep Domain Generalization via Conditional Invariant Adversarial Networks"
    url = "https://openaccess.thecvf.com/content_ECCV_2018/papers/Ya_Li_Deep_Domain_Generalization_ECCV_2018_paper.pdf"
    summary = "Makes the class-conditional feature distributions domain-invariant by adversarial training."

    @classmethod
    def check(cls, hp: DANN.Hparams, has_captions: bool) -> None:
        if hp.unlabelled_target:
            raise UserError("CDANN needs each image's class, so it cannot take an unlabelled target. Use dann.")

    def setup(self) -> None:
        shape = self.network.architecture
        self.class_embedding = self.keep("class_embedding", nn.Embedding(shape.classes, shape.features))
        super().setup()

    def _adversary_parameters(self) -> list[Tensor]:
        return [*super()._adversary_parameters(), self.class_embedding.weight]

    def _discriminator_inputs(self, features: Tensor, batch: Batch) -> Tensor:
        return features + self.class_embedding(batch.y)

    def _reduce(self, losses: Tensor, batch: Batch) -> Tensor:
        """Returns a mean in which every class has the same weight."""
        groups = np.split(batch.labels, len(batch.domains) if self.hp.form == "gvrt" else 1)
        # The largest label stands for the number of classes, as in DomainBed.
        divisors = [(labels.max() + 1) * np.bincount(labels)[labels] for labels in groups]
        return losses @ self.learner.tensor(1 / (len(groups) * np.concatenate(divisors)))
