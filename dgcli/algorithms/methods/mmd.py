"""Maximum mean discrepancy."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dgcli.algorithms.base import Loss, Needs, Outputs
from dgcli.algorithms.hparams import hparam, log10
from dgcli.algorithms.lazy import torch
from dgcli.algorithms.methods.coral import mean_pair_distance
from dgcli.algorithms.roles import Penalty


class MMD(Penalty):
    name = "mmd"
    label = "MMD"
    paper = "Li et al., 2018"
    full_name = "Maximum mean discrepancy"
    title = "Domain Generalization with Adversarial Feature Learning"
    url = "https://openaccess.thecvf.com/content_cvpr_2018/papers/Li_Domain_Generalization_With_CVPR_2018_paper.pdf"
    summary = "Minimizes the Gaussian-kernel MMD between the source domains' feature distributions."
    needs = Needs(sources=2)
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
        features = self.learner.with_target(out.features, out.batch)
        sources = len(out.batch.domains) + int(self.hp.unlabelled_target)
        products = features @ features.T
        norms = products.diagonal()
        distances = (norms[:, None] + norms - 2 * products).clamp(min=1e-30)
        # The floor keeps the exponentials clear of denormal numbers, which are very slow on a CPU.
        kernel = torch.stack([(-(10.0**power) * distances).clamp(min=-60).exp() for power in range(-3, 4)]).sum(0)
        means = kernel.view(sources, len(kernel) // sources, sources, -1).mean((1, 3))
        return {"penalty": Loss(mean_pair_distance(means), self.hp.mmd_gamma)}
