"""One run's division of a dataset, in which no test image is one that the model has seen."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.messages import first_few
from dgcli.dataset.fingerprint import content_digests
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.dataset.splits import Parts, Splits, Splitter, joined


def make_splits(
    dataset: Dataset, sources: Sequence[str], targets: Sequence[str], trial: int, fraction: float
) -> Splits:
    return _without_copies(dataset, divide(dataset, sources, targets, trial, fraction))


def divide(dataset: Dataset, sources: Sequence[str], targets: Sequence[str], trial: int, fraction: float) -> Splits:
    splits = protocol_of(dataset).divide(Splitter(dataset, trial, fraction), sources, targets)
    for role, parts in (("training", splits.train), ("test", splits.test)):
        for name, indices in parts.items():
            if not len(indices):
                problem = f"Domain {name!r} of {dataset.name} has no {role} images."
                remedy = "Add some, or choose other domains with --source and --target."
                raise UserError(" ".join([problem, *splits.warnings, remedy]))
    if not splits.train:
        raise UserError(f"{dataset.name} has no training images. Prepare it again from a complete copy.")
    if not len(joined(splits.validation)):
        raise UserError(
            f"The sources of {dataset.name} leave no validation images at holdout_fraction={fraction}. "
            "Add images (or groups), or raise it with --set holdout_fraction=0.5."
        )
    return replace(splits, validation=_filled(splits.validation), test_holdout=_filled(splits.test_holdout))


def _filled(parts: Parts) -> Parts:
    return {name: indices for name, indices in parts.items() if len(indices)}


def seen_digests(dataset: Dataset, splits: Splits) -> np.ndarray:
    """What a run trains and selects on, by content."""
    rows = joined(splits.train, splits.validation)
    return np.unique(content_digests(dataset, rows)[rows])


def copies_among(dataset: Dataset, parts: Parts, seen: np.ndarray) -> Parts:
    """The images of each part that are among `seen`, under whatever name. A part without any is left out."""
    is_seen = np.asarray(np.isin(content_digests(dataset, joined(parts)), seen).any(1))
    return _filled({name: rows[is_seen[rows]] for name, rows in parts.items()})


def without(parts: Parts, copies: Parts) -> Parts:
    return _filled({name: rows[~np.isin(rows, joined(copies))] for name, rows in parts.items()})


def describe_copies(dataset: Dataset, parts: Parts, copies: Parts, *, kept: bool = False) -> list[str]:
    fate = "They are scored, since the split is official" if kept else "They are left out of the test"
    return [
        f"{len(rows):,} of the {len(parts[name]):,} images of {name} are images that the model was trained or selected "
        f"on ({first_few([dataset.samples.path[row] for row in np.sort(rows)])}). {fate}."
        for name, rows in copies.items()
    ]


def _without_copies(dataset: Dataset, splits: Splits) -> Splits:
    whole = {
        name: np.concatenate([rows, splits.test_holdout.get(name, rows[:0])]) for name, rows in splits.test.items()
    }
    if not whole or not (copies := copies_among(dataset, whole, seen_digests(dataset, splits))):
        return splits
    kept = not protocol_of(dataset).chooses_domains
    splits = replace(splits, warnings=[*splits.warnings, *describe_copies(dataset, whole, copies, kept=kept)])
    if kept:
        return splits
    return replace(splits, test=without(splits.test, copies), test_holdout=without(splits.test_holdout, copies))
