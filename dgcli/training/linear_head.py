"""Logistic regression on frozen features, held near a head made from the class names."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.models.network import Adapter

_SCALES = (0, *(2 ** (half / 2) for half in range(2, 18)))
"""Factors on the cosines, around the 100 that image-text models learn."""
_ITERATIONS = 60


def starting_head(adapter: Adapter, features: Tensor, labels: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The zero-shot classifier, for standardized features, as sure of itself as these images bear out.

    Names that mislead get a scale of 0, and so do no harm. So do `directions` that are all 0.
    """
    length = features[:, directions.any(0)].norm(dim=1).mean().clamp(min=1e-8)
    weights = (directions - directions.mean(0)) / length
    cosines = features @ weights.T
    weights = weights * min(_SCALES, key=lambda scale: F.cross_entropy(scale * cosines, labels).item())
    return weights * adapter.scale, weights @ adapter.centre


def held_out_logits(
    features: Tensor, labels: Tensor, held_out: Tensor, directions: Tensor, strengths: Sequence[float]
) -> Iterator[Tensor]:
    """For each L2-SP strength, strongest first: what a head fitted on the other rows gives for the `held_out` ones."""
    adapter, labels = Adapter(features.shape[1], 1), labels[~held_out]
    adapter.standardize(features[~held_out])
    start = torch.column_stack(starting_head(adapter, features[~held_out], labels, directions))
    inputs = F.pad((features - adapter.centre) / adapter.scale, (0, 1), value=1)
    train, change = inputs[~held_out], torch.zeros_like(start, requires_grad=True)
    for strength in strengths:
        optimizer = torch.optim.LBFGS([change], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def loss(strength: float = strength) -> Tensor:
            change.grad = None
            value = F.cross_entropy(train @ (start + change).T, labels) + strength / 2 * change.square().sum()
            value.backward()
            return value

        optimizer.step(loss)
        yield inputs[held_out] @ (start + change.detach()).T
