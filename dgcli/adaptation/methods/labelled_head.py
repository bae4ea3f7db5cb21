"""Fitting the head to a few labelled images: a logistic regression that decays towards the model's own head."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.adaptation.evidence import Evidence, Head
from dgcli.auto.sample import rank_within

_FOLDS = 5
_DIRECTIONS = 256
_DAMPED_DIRECTIONS = 10
"""The site's strongest directions are often its slides or cameras, so they are scaled down towards this one's size."""
_LOGIT_SPREAD = 1.5
"""The model's own logits are scaled to this, so that a head that is sure and wrong can still be moved."""

# The strength of the decay, against the sum of the losses.
_WEIGHT_DECAY = 0.1
_BIAS_DECAY = 0.3
_SCALE_DECAY = 3
_ITERATIONS = 100


class Fitter:
    """Learns a change to the head, in the directions in which the site's images vary, labelled or not."""

    def __init__(self, evidence: Evidence) -> None:
        is_labelled = evidence.site.is_labelled
        self._labels = torch.from_numpy(evidence.site.labels[is_labelled])
        self._features = evidence.features[is_labelled]
        self._centre = evidence.features.mean(0)
        self._projection = _damped_directions(evidence.features - self._centre)

        logits = evidence.logits
        scale = _LOGIT_SPREAD / (logits - logits.mean(1, keepdim=True)).std(0).mean().clamp(min=1e-6)
        head = evidence.head
        self._start = Head(scale * head.weight, scale * head.bias)

    def cross_validated_logits(self) -> Tensor:
        """Returns each labelled image's logits from a head that was fitted without it."""
        folds = torch.from_numpy(rank_within(self._labels.numpy()) % _FOLDS)
        logits = self._start(self._features)
        for fold in folds.unique():
            held_out = folds == fold
            if not held_out.all():
                logits[held_out] = self.fit(~held_out)(self._features[held_out])
        return logits

    def fit(self, rows: Tensor | slice = np.s_[:]) -> Head:
        """Returns the head for these of the labelled images. Classes count equally, and those without any stay out."""
        present, labels = self._labels[rows].unique(return_inverse=True)
        inputs = (self._features[rows] - self._centre) @ self._projection
        start_logits = self._start(self._features[rows])[:, present]
        class_weights = len(labels) / len(present) / labels.bincount()
        change = torch.zeros(inputs.shape[1], len(present), requires_grad=True)
        offsets = torch.zeros(len(present), requires_grad=True)
        log_scale = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.LBFGS([change, offsets, log_scale], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = log_scale.exp() * start_logits + inputs @ change + offsets
            decay = _WEIGHT_DECAY * change.square().sum() + _BIAS_DECAY * offsets.square().sum()
            decay = decay + _SCALE_DECAY * log_scale.square()
            value = F.cross_entropy(logits, labels, class_weights, reduction="sum") + decay / 2
            value.backward()
            return value

        optimizer.step(loss)
        with torch.no_grad():
            head = Head(log_scale.exp() * self._start.weight, log_scale.exp() * self._start.bias)
            weight_change = (self._projection @ change).T
            head.weight[present] += weight_change
            head.bias[present] += offsets - weight_change @ self._centre
        return head


def _damped_directions(centred: Tensor) -> Tensor:
    """Returns features x directions: a projection under which the images have a mean squared length of 1."""
    _, spreads, directions = torch.linalg.svd(centred, full_matrices=False)
    variances = spreads[:_DIRECTIONS].square()
    knee = variances[min(_DAMPED_DIRECTIONS, len(variances) // 2)].clamp(min=1e-4 * variances[0]) + 1e-12
    projection = directions[:_DIRECTIONS].T / (variances + knee).sqrt()
    return projection / (centred @ projection).square().sum(1).mean().sqrt().clamp(min=1e-12)
