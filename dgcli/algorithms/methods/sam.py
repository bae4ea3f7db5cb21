"""Sharpness-aware minimization. It uses only what docs/methods.md offers to any method."""

from __future__ import annotations

from dataclasses import dataclass

from dgcli.algorithms import Batch, LoggedValues, Update, choice, hparam

_TINY_NORM = 1e-12


class SAM(Update):
    name = "sam"
    label = "SAM"
    paper = "Foret et al., 2021"
    full_name = "Sharpness-aware minimization"
    title = "Sharpness-Aware Minimization for Efficiently Improving Generalization"
    url = "https://arxiv.org/abs/2010.01412"
    summary = "Descends the gradient at the worst nearby weights, to find a flat minimum. A step takes two passes."

    @dataclass(frozen=True)
    class Hparams:
        rho: float = hparam(0.05, "Radius of the neighbourhood in the weights.", choice(0.01, 0.02, 0.05, 0.1))

    hp: Hparams

    def step(self, batch: Batch) -> LoggedValues:
        learner = self.learner
        loss, logged = learner.objective(learner.forward(batch))
        gradients = learner.gradients(loss)

        ascent = self.hp.rho / (learner.norm(gradients) + _TINY_NORM)
        with learner.shifted_weights([ascent * gradient for gradient in gradients]):
            worst_loss, _ = learner.objective(learner.forward(batch))
            worst_gradients = learner.gradients(worst_loss)

        learner.apply_gradients(worst_gradients)
        return logged
