"""The digests of the images that a run was trained and selected on, which outlive its dataset."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.files import replacing
from dgcli.dataset.division import seen_digests
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder


def write_seen(run: RunFolder, dataset: Dataset, splits: Splits) -> None:
    """Stores the digests of the run's training images, with and without those of its validation images."""
    _write(run.seen_file, _digests(dataset, splits, validation=True))
    _write(run.trained_file, _digests(dataset, splits, validation=False))


def write_site(run: RunFolder, *, labelled: np.ndarray, unlabelled: np.ndarray) -> None:
    """Stores the digests of the images that a run was adapted to."""
    _write(run.site_labelled_file, np.unique(labelled))
    _write(run.site_unlabelled_file, np.unique(unlabelled))


def read_site_digests(run: RunFolder, *, labelled: bool) -> np.ndarray:
    """Returns the digests of the labelled or the unlabelled images that a run was adapted to, if it was."""
    if not run.record.adapted:
        return np.empty(0, "S16")
    path = run.site_labelled_file if labelled else run.site_unlabelled_file
    return _read(path, "Restore it from a copy, or adapt the model again with another --out.")


def read_seen(run: RunFolder, *, validation: bool = True) -> np.ndarray | None:
    """Returns the digests of the run's training images, and with `validation` also of its validation images.

    If the run holds no such file, they are taken from its dataset. If that has changed or gone too, it returns None.
    """
    path = run.seen_file if validation else run.trained_file
    if path.exists():
        return _read(path, "Restore it from a copy, or delete that file.")
    with suppress(UserError):
        dataset = dataset_of(run)
        return _digests(dataset, splits_of(run, dataset), validation)
    return None


def _write(path: Path, digests: np.ndarray) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.save(file, digests)


def _read(path: Path, remedy: str) -> np.ndarray:
    with suppress(ValueError, EOFError, FileNotFoundError):
        digests = np.load(path, allow_pickle=False)
        if digests.dtype == "S16":
            return digests
    raise UserError(f"{path} is damaged. {remedy}")


def _digests(dataset: Dataset, splits: Splits, validation: bool) -> np.ndarray:
    return seen_digests(dataset, splits if validation else replace(splits, validation={}))
