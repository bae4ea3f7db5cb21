"""The schedule that IRM, V-REx and Fishr share."""

from __future__ import annotations

from dgcli.algorithms.roles import Penalty


class Annealed(Penalty):
    """A penalty whose weight jumps after some steps."""

    def annealed(self, before: float, after: float, switch: int) -> float:
        # Adam's moments would otherwise keep the old scale of the gradients for hundreds of steps.
        if self.learner.updates == switch:
            self.learner.reset_optimizer()
        return after if self.learner.updates >= switch else before
