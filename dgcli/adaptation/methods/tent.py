"""Tent (Wang et al., 2021): one pass of entropy minimization, on the gains and biases of the normalization layers.

The paper answers each batch as it goes, with that batch's statistics. Here the pass ends first, and batch norm then
keeps the site's statistics, so that an answer depends on its own image alone.
"""

import torch
from torch import Tensor, nn

from dgcli.adaptation.evidence import Evidence
from dgcli.adaptation.methods.adabn import measure_statistics
from dgcli.core.errors import UserError

# The paper's optimizer on ImageNet.
_LEARNING_RATE = 2.5e-4
_MOMENTUM = 0.9


def adapt(evidence: Evidence) -> None:
    network = evidence.model.network.eval().requires_grad_(False)
    others = [layer for layer in network.featurizer.modules() if isinstance(layer, nn.LayerNorm | nn.GroupNorm)]
    parameters = [weight.requires_grad_() for norm in network.batch_norms() or others for weight in norm.parameters()]
    if not parameters:
        raise UserError(
            f"Tent needs normalization layers that were fine-tuned, and {evidence.run.path} has none. Use --method "
            "t3a, or train with --no-frozen."
        )
    for norm in network.batch_norms():
        norm.train()
    optimizer = torch.optim.SGD(parameters, _LEARNING_RATE, _MOMENTUM)
    for inputs in evidence.batches():
        optimizer.zero_grad()
        entropy(network(inputs)).mean().backward()
        optimizer.step()
    measure_statistics(evidence)
    evidence.read_features()


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
