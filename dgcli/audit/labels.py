"""Labels that are probably wrong: a classifier that saw neither the image nor its copies is sure of another."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dgcli.core.seeds import seeded_rng
from dgcli.models.confidence import fit_temperature

_FOLDS, _ROUNDS, _RIVALS = 10, 2, 10
_SHRINKAGE = 0.5
_BLOCK = 1 << 23
_LEAST_ODDS = 3.0
_NEVER = -1e6


class Suspect(NamedTuple):
    row: int
    suggested: int
    probability: float


def suspect_labels(features: Tensor, labels: Tensor, pictures: np.ndarray) -> list[Suspect]:
    """Worst first. The second round learns without the first one's suspects."""
    folds = torch.from_numpy(seeded_rng(0, "audit").permutation(pictures.max() + 1)[pictures] % _FOLDS)
    trusted = torch.ones(len(labels), dtype=torch.bool)
    for _ in range(_ROUNDS):
        logits, suggested = _held_out(features, labels, folds, trusted)
        if not (judged := suggested >= 0).any():
            return []
        logits /= fit_temperature(logits[judged], torch.zeros(int(judged.sum()), dtype=torch.int64))
        log_odds = logits[:, 1] - logits[:, 0]
        trusted = log_odds < np.log(_LEAST_ODDS)
    rows, probabilities = log_odds.argsort(descending=True, stable=True)[: int((~trusted).sum())], logits.softmax(1)
    return [Suspect(row, int(suggested[row]), float(probabilities[row, 1])) for row in rows.tolist()]


def _held_out(features: Tensor, labels: Tensor, folds: Tensor, trusted: Tensor) -> tuple[Tensor, Tensor]:
    """The logits of each image's label and then of its best rivals, and the first rival, or -1 if it has none.

    The classifier is linear discriminant analysis, from whose sums each fold is taken out in closed form.
    """
    classes, width = int(labels.max()) + 1, features.shape[1]

    def sums(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = features[rows]
        by_class = torch.zeros(classes, width).index_add_(0, labels[rows], own)
        return (own.T @ own).double(), by_class.double(), labels[rows].bincount(minlength=classes)

    whole = sums(trusted)
    kept, suggested = torch.zeros(len(labels), min(classes, 1 + _RIVALS)), torch.full_like(labels, -1)
    for fold in folds.unique():
        gram, totals, counts = (a - b for a, b in zip(whole, sums(trusted & (folds == fold)), strict=True))
        means, present = totals / counts.clamp(min=1)[:, None], counts > 0
        if present.sum() < 2:
            continue
        within = gram - totals.T @ means
        within = torch.lerp(within, torch.eye(width).double() * (within.trace() / width + 1e-6), _SHRINKAGE)
        weights = torch.linalg.solve(within / counts.sum(), means.T)
        bias = (-(means * weights.T).sum(1) / 2).masked_fill(~present, _NEVER).float()
        # An image of a class that has no other cannot be judged.
        rows = torch.where((folds == fold) & present[labels])[0]
        for block in rows.split(max(1, _BLOCK // classes)):
            logits = features[block] @ weights.float() + bias
            rivals = logits.scatter(1, labels[block, None], _NEVER).topk(kept.shape[1] - 1)
            kept[block] = torch.cat([logits.gather(1, labels[block, None]), rivals.values], 1)
            suggested[block] = rivals.indices[:, 0]
    return kept, suggested
