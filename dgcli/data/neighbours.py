"""Nearest neighbours by cosine, without a table of all pairs."""

import torch
from torch import Tensor
from torch.nn import functional as F

_BLOCK = 1 << 23
_MOST_PAIRS = 4e8
_CELL, _PROBES, _ROUNDS = 1000, 4, 3


def nearest(queries: Tensor, bank: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For rows of unit length: the cosines of each query's nearest rows of `bank`, and their positions.

    Past 20,000 × 20,000, a query is compared only with the k-means cells nearest to it, so time grows with the data.
    """
    if len(queries) * len(bank) <= _MOST_PAIRS or len(bank) < 2 * _PROBES * _CELL:
        return _exact(queries, bank, count)
    centres = _centres(bank)
    home, probes = _exact(bank, centres, 1)[1][:, 0], _exact(queries, centres, _PROBES)[1]
    cosines = queries.new_full((len(queries), _PROBES, count), -2)
    positions = torch.zeros_like(cosines, dtype=torch.int64)
    for cell in home.unique():
        members, (rows, probe) = torch.where(home == cell)[0], torch.where(probes == cell)
        found, among = _exact(queries[rows], bank[members], count)
        cosines[rows, probe, : found.shape[1]], positions[rows, probe, : found.shape[1]] = found, members[among]
    best, which = cosines.flatten(1).topk(count)
    return best, positions.flatten(1).gather(1, which)


def _exact(queries: Tensor, bank: Tensor, count: int) -> tuple[Tensor, Tensor]:
    count, step = min(count, len(bank)), max(1, _BLOCK // max(1, len(bank)))
    cosines, positions = queries.new_empty(len(queries), count), torch.empty(len(queries), count, dtype=torch.int64)
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        cosines[rows], positions[rows] = (queries[rows] @ bank.T).topk(count)
    return cosines, positions


def _centres(bank: Tensor) -> Tensor:
    centres, sample = bank[::_CELL], bank[:: _CELL // 50]
    for _ in range(_ROUNDS):
        centres = F.normalize(centres.index_add(0, _exact(sample, centres, 1)[1][:, 0], sample))
    return centres


def centred(features: Tensor, centre: Tensor) -> Tensor:
    """At unit length, without what all images share."""
    return F.normalize(features - centre)
