"""The digests of the images that a run was trained and selected on, which outlive its dataset."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.files import replacing
from dgcli.dataset.division import make_splits, seen_digests
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits
from dgcli.runs.datasets import dataset_of
from dgcli.runs.folder import RunFolder


def write_seen(run: RunFolder, dataset: Dataset, splits: Splits) -> None:
    for path, own in ((run.seen_file, splits), (run.trained_file, replace(splits, validation={}))):
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.save(file, seen_digests(dataset, own))


def read_seen(run: RunFolder, *, validation: bool = True) -> np.ndarray | None:
    """None for a run of dgcli 0.1, which stored no digests, whose dataset is no longer as it was."""
    record, path = run.record, run.seen_file if validation else run.trained_file
    if path.exists():
        with suppress(ValueError, EOFError):
            if (digests := np.load(path, allow_pickle=False)).dtype == "S16":
                return digests
        raise UserError(f"{path} is damaged. Restore it from a copy, or delete that file.")
    with suppress(UserError):
        dataset, fraction = dataset_of(run), record.typed_settings().holdout_fraction
        splits = make_splits(dataset, record.sources, record.targets, record.trial, fraction)
        return seen_digests(dataset, splits if validation else replace(splits, validation={}))
    return None
