"""The digests of the images that a run was trained and selected on, which outlive its dataset."""

from contextlib import suppress

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.files import replacing
from dgcli.dataset.division import make_splits, seen_digests
from dgcli.runs.datasets import dataset_of
from dgcli.runs.folder import RunFolder


def write_seen(run: RunFolder, digests: np.ndarray) -> None:
    with replacing(run.seen_file) as scratch, scratch.open("wb") as file:
        np.save(file, digests)


def read_seen(run: RunFolder) -> np.ndarray | None:
    """None for a run of dgcli 0.1, which stored no digests, whose dataset is no longer as it was."""
    record = run.record
    if run.seen_file.exists():
        with suppress(ValueError, EOFError):
            if (digests := np.load(run.seen_file, allow_pickle=False)).dtype == "S16":
                return digests
        raise UserError(f"{run.seen_file} is damaged. Restore it from a copy, or delete that file.")
    with suppress(UserError):
        dataset, fraction = dataset_of(run), record.typed_settings().holdout_fraction
        return seen_digests(dataset, make_splits(dataset, record.sources, record.targets, record.trial, fraction))
    return None
