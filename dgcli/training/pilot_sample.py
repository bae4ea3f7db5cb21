"""The few source images that a pilot looks at. They depend on neither the method, the trial nor the target."""

from dataclasses import dataclass

import numpy as np

from dgcli.dataset.fingerprint import image_digests
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits, joined

_MOST_CLASSES, _MOST_FOLDS, _LONE_SOURCE_FOLDS = 100, 4, 3
_PER_FOLD, _PER_CLASS = 300, 10


@dataclass(frozen=True)
class PilotSample:
    rows: np.ndarray
    classes: list[str]
    labels: np.ndarray
    """Positions in `classes`."""
    folds: np.ndarray
    by_source: bool
    """Whether a fold is made of whole sources."""
    digests: list[str]


def draw_sample(dataset: Dataset, splits: Splits) -> PilotSample:
    """Images are taken in the order of their digests, so that other targets and added images reuse the features."""
    labels, domains = np.asarray(dataset.samples.label), np.asarray(dataset.samples.domain)
    rows = joined(splits.train, splits.validation)
    digests = image_digests(dataset, rows)
    counts = np.bincount(labels[rows])
    classes = np.sort(np.argsort(-counts, kind="stable")[: min(_MOST_CLASSES, np.count_nonzero(counts))])
    rows = rows[np.isin(labels[rows], classes)]
    rows = rows[np.lexsort((rows, digests[rows]))]
    sources = np.unique(domains[rows], return_inverse=True)[1]
    by_source = bool(sources.any())
    if by_source:
        folds = sources % _MOST_FOLDS
    elif dataset.samples.group and len(set(groups := np.asarray(dataset.samples.group)[rows])) > 1:
        folds = np.unique(groups, return_inverse=True)[1] % _LONE_SOURCE_FOLDS
    else:
        folds = _rank_within(labels[rows]) % _LONE_SOURCE_FOLDS
    in_turn = np.argsort(_rank_within(folds * len(counts) + labels[rows]), kind="stable")  # one of each class, then two
    kept = in_turn[_rank_within(folds[in_turn]) < max(_PER_FOLD, _PER_CLASS * len(classes))]
    rows, names = rows[kept], [dataset.classes[label] for label in classes]
    return PilotSample(
        rows, names, classes.searchsorted(labels[rows]), folds[kept], by_source, [d.hex() for d in digests[rows]]
    )


def _rank_within(keys: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same key."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return ranks
