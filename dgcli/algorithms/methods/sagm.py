"""Sharpness-aware gradient matching. It uses only what docs/methods.md offers to any method."""

from __future__ import annotations

from dataclasses import dataclass

from dgcli.algorithms import Batch, LoggedValues, Update, choice, hparam

_TINY_NORM = 1e-12


class SAGM(Update):
    name = "sagm"
    label = "SAGM"
    paper = "Wang et al., 2023"
    full_name = "Sharpness-aware gradient matching"
    title = "Sharpness-Aware Gradient Matching for Domain Generalization"
    url = "https://arxiv.org/abs/2303.10353"
    summary = "Lowers the loss, the loss at the worst nearby weights, and their gap. A step takes two passes."

    @dataclass(frozen=True)
    class Hparams:
        rho: float = hparam(0.05, "Radius of the neighbourhood in the weights.")
        sagm_alpha: float = hparam(0.001, "Weight of the two gradients' inner product.", choice(0.0005, 0.001))

    hp: Hparams

    def step(self, batch: Batch) -> LoggedValues:
        learner = self.learner
        loss, logged = learner.objective(learner.forward(batch))
        gradients = learner.gradients(loss)

        # To first order, the step back by alpha rewards the two gradients for pointing the same way.
        ascent = self.hp.rho / (learner.norm(gradients) + _TINY_NORM) - self.hp.sagm_alpha
        with learner.shifted_weights([ascent * gradient for gradient in gradients]):
            worst_loss, _ = learner.objective(learner.forward(batch))
            worst_gradients = learner.gradients(worst_loss)

        learner.apply_gradients([(here + there) / 2 for here, there in zip(gradients, worst_gradients, strict=True)])
        return logged
