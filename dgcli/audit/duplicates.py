"""Groups of images that are one picture, and what each group does to a test."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from dgcli.data.near_copies import near_copy_pairs
from dgcli.data.thumbnails import Thumbnails
from dgcli.dataset.fingerprint import content_digests
from dgcli.dataset.manifest import Dataset

_WORST_FIRST = ("across splits", "across domains", "two labels")


def picture_numbers(dataset: Dataset, thumbnails: Thumbnails, rows: np.ndarray, features: Tensor) -> np.ndarray:
    """For every image of the dataset, a number that its copies share. Only `rows` are searched."""
    _, first, same = np.unique(content_digests(dataset, rows)[rows, -1], return_index=True, return_inverse=True)
    exact, first = np.column_stack([rows, rows[first[same]]]), np.sort(first)
    pairs, count = (
        np.concatenate([exact, near_copy_pairs(thumbnails, rows[first], features[first])]),
        len(dataset.samples),
    )
    return connected_components(sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count)))[1]


def duplicate_groups(dataset: Dataset, pictures: np.ndarray) -> list[tuple[list[int], list[str]]]:
    """Each group's rows and kinds."""
    copied = np.flatnonzero(np.bincount(pictures)[pictures] > 1)
    copied = copied[np.argsort(pictures[copied], kind="stable")]
    digests, samples, groups = content_digests(dataset, copied)[:, -1], dataset.samples, []
    columns = dict(zip(_WORST_FIRST, (samples.split, samples.domain, samples.label), strict=True))
    for rows in np.split(copied, np.flatnonzero(np.diff(pictures[copied])) + 1) if len(copied) else ():
        kinds = [kind for kind, column in columns.items() if column and len({column[row] for row in rows}) > 1]
        groups.append((rows.tolist(), kinds + ["exact"] * (len(set(digests[rows])) == 1)))
    return sorted(groups, key=lambda group: [kind not in group[1] for kind in _WORST_FIRST])
