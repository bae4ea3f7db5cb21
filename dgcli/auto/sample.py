"""The few source images that the model search looks at. They depend on neither the method, the trial nor the target."""

from dataclasses import dataclass

import numpy as np

from dgcli.core.files import digest_of
from dgcli.core.messages import first_few
from dgcli.dataset.fingerprint import image_digests
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits, joined

_MOST_CLASSES = 100
_MOST_FOLDS = 4
_FOLDS_OF_ONE_SOURCE = 3
_IMAGES_PER_FOLD = 300
_IMAGES_PER_CLASS = 10


@dataclass(frozen=True)
class SearchSample:
    """Some source images, each in a cross-validation fold. Any first few of them are balanced by fold and class."""

    rows: np.ndarray
    """Positions in the dataset."""
    classes: list[str]
    class_numbers: np.ndarray
    """Those classes' positions among the dataset's."""
    labels: np.ndarray
    """Positions in `classes`."""
    folds: np.ndarray
    by_source: bool
    """Whether a fold is made of whole sources."""
    fold_names: dict[int, str]
    source_rows: np.ndarray
    """All the source images that the sample was drawn from."""
    source_folds: np.ndarray
    source_images: int
    expected_target_images: int
    """A source's mean size. The real target must not affect a choice, even by its size."""
    digest: str
    sources_digest: str

    def folds_by_coverage(self) -> list[int]:
        """Returns the folds that a trial can leave out, first those whose smallest classes have the most images."""
        folds = np.unique(self.folds).tolist()
        if len(folds) < 2:
            return []

        def coverage(fold: int) -> tuple[int, float]:
            inside = np.bincount(self.labels[self.folds == fold], minlength=len(self.classes))
            outside = np.bincount(self.labels[self.folds != fold], minlength=len(self.classes))
            return int(np.count_nonzero(inside * outside)), np.sqrt(np.minimum(inside, outside)).sum()

        return sorted(folds, key=coverage, reverse=True)

    def splits_without(self, fold: int, positions: np.ndarray, dataset: Dataset) -> Splits:
        """Returns splits that train on the other folds' source images, and validate on those of the sample."""
        rows = self.source_rows[self.source_folds != fold]
        domains = np.asarray(dataset.samples.domain)[rows]
        train = {dataset.domains[domain]: np.sort(rows[domains == domain]) for domain in np.unique(domains)}
        return Splits(train, validation={self.fold_names[fold]: self.rows[positions]}, test={})


def draw_sample(dataset: Dataset, splits: Splits) -> SearchSample:
    """Returns a class-balanced sample of the commonest classes.

    Images are taken in the order of their digests, so that other targets and added images reuse the cached features.
    """
    labels = np.asarray(dataset.samples.label)
    rows = joined(splits.train, splits.validation)
    digests = image_digests(dataset, rows)
    counts = np.bincount(labels[rows])
    class_count = min(_MOST_CLASSES, np.count_nonzero(counts))
    classes = np.sort(np.argsort(-counts, kind="stable")[:class_count])
    rows = rows[np.isin(labels[rows], classes)]
    rows = rows[np.lexsort((rows, digests[rows]))]

    folds, by_source = _assign_folds(dataset, rows, labels[rows])
    if splits.links:  # a probe must not be scored on an image that is linked to one that it was fitted on
        clusters = splits.links.clusters(rows)
        _, first = np.unique(clusters, return_index=True)
        cluster_folds = folds[first][clusters]
        is_kept = folds == cluster_folds if by_source else np.ones(len(rows), bool)
        rows = rows[is_kept]
        folds = cluster_folds[is_kept]
    # The first image of every class in every fold, then the second, and so on.
    in_turn = np.argsort(rank_within(folds * len(counts) + labels[rows]), kind="stable")
    fold_size = max(_IMAGES_PER_FOLD, _IMAGES_PER_CLASS * len(classes))
    kept = in_turn[rank_within(folds[in_turn]) < fold_size]
    domains = np.asarray(dataset.samples.domain)[rows]
    fold_names = {fold: f"part {fold + 1} of the source" for fold in np.unique(folds).tolist()}
    if by_source:
        for fold in fold_names:
            fold_names[fold] = first_few([dataset.domains[domain] for domain in np.unique(domains[folds == fold])])

    def digest(positions: np.ndarray | slice) -> str:
        images = [value.hex() for value in digests[rows[positions]]]
        names = [dataset.classes[label] for label in labels[rows[positions]]]
        return digest_of([images, names, folds[positions].tolist(), dataset.decoding, repr(dataset.scale)])

    return SearchSample(
        rows=rows[kept],
        classes=[dataset.classes[label] for label in classes],
        class_numbers=classes,
        labels=classes.searchsorted(labels[rows[kept]]),
        folds=folds[kept],
        by_source=by_source,
        fold_names=fold_names,
        source_rows=rows,
        source_folds=folds,
        source_images=int(counts.sum()),
        expected_target_images=int(counts.sum()) // len(splits.train),
        digest=digest(kept),
        sources_digest=digest(slice(None)),
    )


def _assign_folds(dataset: Dataset, rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns each row's fold, and whether folds are whole sources. One source is divided by group, or by turns."""
    _, sources = np.unique(np.asarray(dataset.samples.domain)[rows], return_inverse=True)
    if sources.any():
        return sources % _MOST_FOLDS, True
    if dataset.samples.group:
        _, groups = np.unique(np.asarray(dataset.samples.group)[rows], return_inverse=True)
        if groups.any():
            return groups % _FOLDS_OF_ONE_SOURCE, False
    return rank_within(labels) % _FOLDS_OF_ONE_SOURCE, False


def rank_within(keys: np.ndarray) -> np.ndarray:
    """Returns, for each entry, how many earlier ones have the same key."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return ranks
