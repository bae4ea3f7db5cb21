"""Adaptive batch normalization (Li et al., 2016): batch norm takes its statistics from the site's images."""

import torch

from dgcli.adaptation.evidence import Evidence
from dgcli.core.errors import UserError


def adapt(evidence: Evidence) -> None:
    if not evidence.model.network.batch_norms():
        raise UserError(
            f"AdaBN needs batch norm that was fine-tuned, and {evidence.run.path} has none. Use --method centring, or "
            "train with --no-frozen and a ResNet --backbone."
        )
    measure_statistics(evidence)
    evidence.read_features()


@torch.no_grad()
def measure_statistics(evidence: Evidence) -> None:
    """Sets batch norm's statistics to their mean over the site's images."""
    network = evidence.model.network.eval()
    norms = network.batch_norms()
    seen = 0
    for inputs in evidence.batches() if norms else ():
        seen += len(inputs)
        for norm in norms:
            norm.train()
            norm.momentum = len(inputs) / seen
        network.featurize(inputs)
    network.eval()
