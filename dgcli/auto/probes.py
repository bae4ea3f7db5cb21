"""Linear probes: logistic regression on a backbone's features, held near zero or a head from the class names."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.models.network import Adapter

_SCALES = (0, *(2 ** (half / 2) for half in range(2, 18)))
"""Factors on the cosines, around the 100 that image-text models learn."""
_ITERATIONS = 60
_PROBE_STRENGTH = 0.4


def zero_shot_head(
    adapter: Adapter, features: Tensor, labels: Tensor, directions: Tensor, balanced: bool
) -> tuple[Tensor, Tensor]:
    """Returns the weights and bias of the zero-shot classifier, for the adapter's standardized features.

    Its scale is the one with the lowest loss on these images. Class names that mislead get a scale of 0, and so do no
    harm. `directions` are the names' text embeddings, or all 0 for a head that starts from zero.
    """
    length = features[:, directions.any(0)].norm(dim=1).mean().clamp(min=1e-8)
    weights = (directions - directions.mean(0)) / length
    cosines = features @ weights.T
    class_weights = _class_weights(labels, len(directions), balanced)
    best_scale = min(_SCALES, key=lambda scale: F.cross_entropy(scale * cosines, labels, class_weights).item())
    weights = weights * best_scale
    return weights * adapter.scale, weights @ adapter.centre


def cross_validated_logits(
    features: Tensor,
    labels: np.ndarray,
    folds: np.ndarray,
    directions: Tensor,
    strengths: Sequence[float],
    balanced: bool,
    augmented: Tensor | None = None,
) -> Tensor:
    """Returns strengths x images x classes: each image's logits from a head that was fitted on the other folds.

    If the features of `augmented` images are given, the heads are fitted on those.
    """
    training = features if augmented is None else augmented
    logits = torch.zeros(len(strengths), len(labels), len(directions))
    if len(np.unique(folds)) == 1:  # one image of each class leaves nothing to hold out
        return logits
    targets = torch.from_numpy(labels)
    for fold in np.unique(folds):
        held_out = torch.from_numpy(folds == fold)
        adapter = Adapter(features.shape[1], 1)
        adapter.standardize(training[~held_out])
        start = zero_shot_head(adapter, training[~held_out], targets[~held_out], directions, balanced)
        fitted, scored = (
            F.pad((part - adapter.centre) / adapter.scale, (0, 1), value=1)
            for part in (training[~held_out], features[held_out])
        )
        heads = _fit(fitted, targets[~held_out], torch.column_stack(start), strengths, balanced)
        logits[:, held_out] = torch.stack([scored @ head.T for head in heads])
    return logits


def linear_probe(features: Tensor, labels: Tensor, classes: int, balanced: bool) -> tuple[Tensor, Tensor]:
    """Returns the weights and bias of a logistic regression that is fitted on standardized features, for raw ones."""
    inputs = F.pad(standardized(features), (0, 1), value=1)
    (head,) = _fit(inputs, labels, torch.zeros(classes, inputs.shape[1]), [_PROBE_STRENGTH], balanced)
    weights = head[:, :-1] / _spread(features)
    return weights, head[:, -1] - weights @ features.mean(0)


def standardized(features: Tensor, like: Tensor | None = None) -> Tensor:
    """Returns the features as they are once those in `like`, or they themselves, have a mean of 0 and one spread."""
    reference = features if like is None else like
    return (features - reference.mean(0)) / _spread(reference)


def _spread(features: Tensor) -> Tensor:
    spread = features.std(0, correction=0)
    return spread + 0.1 * spread.mean() + 1e-8  # or a column that hardly varies would be mostly noise


def _fit(inputs: Tensor, labels: Tensor, start: Tensor, strengths: Sequence[float], balanced: bool) -> Iterator[Tensor]:
    """Yields a head for each strength of the decay towards `start`.

    Give the strongest first: each fit starts where the last ended. scikit-learn's regression can only decay towards
    zero, not towards the zero-shot head.
    """
    class_weights = _class_weights(labels, len(start), balanced)
    change = torch.zeros_like(start, requires_grad=True)
    for strength in strengths:
        optimizer = torch.optim.LBFGS([change], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def loss(strength: float = strength) -> Tensor:
            change.grad = None
            value = F.cross_entropy(inputs @ (start + change).T, labels, class_weights)
            value = value + strength / 2 * change.square().sum()
            value.backward()
            return value

        optimizer.step(loss)
        yield start + change.detach()


def _class_weights(labels: Tensor, classes: int, balanced: bool) -> Tensor | None:
    return 1 / labels.bincount(minlength=classes).clamp(min=1) if balanced else None
