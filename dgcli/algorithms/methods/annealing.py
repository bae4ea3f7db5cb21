"""The schedule that IRM, V-REx and Fishr share."""

from __future__ import annotations

from dgcli.algorithms.roles import Penalty


class Annealed(Penalty):
    """A penalty whose weight jumps after some steps."""

    def annealed_weight(self, before: float, after: float, switch_step: int) -> float:
        """Returns this step's weight, and resets the optimizer at the switch."""
        # Adam's moments would otherwise keep the old scale of the gradients for hundreds of steps.
        if self.learner.global_step == switch_step:
            self.learner.reset_optimizer()
        return after if self.learner.global_step >= switch_step else before
