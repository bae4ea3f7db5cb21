"""The images being explained and those they are compared with, each with the model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from dgcli.core.progress import progress
from dgcli.dataset.images import Unreadable
from dgcli.dataset.manifest import Dataset
from dgcli.inference.model import TrainedModel
from dgcli.inference.outputs import all_outputs
from dgcli.inference.predict import warn_of_unreadable


@dataclass(frozen=True)
class Subjects:
    """One row per image. Files from outside the dataset have no `indices`, `labels` or `domains`."""

    paths: list[Path]
    names: list[str]
    features: Tensor
    logits: Tensor
    indices: np.ndarray | None = None
    labels: np.ndarray | None = None
    domains: list[str] | None = None

    @property
    def predicted(self) -> Tensor:
        return self.logits.argmax(1)


def evenly(count: int, most: int | None) -> np.ndarray:
    """At most `most` positions, spread over all `count`."""
    return np.arange(count) if most is None or most >= count else np.arange(most) * count // most


def from_dataset(model: TrainedModel, dataset: Dataset, indices: np.ndarray, label: str) -> Subjects:
    samples, inputs = dataset.samples, model.dataset_inputs(dataset, indices)
    domains = np.asarray(samples.domain)[indices]
    with progress(label, len(indices)) as meter:
        features, logits = all_outputs(model.network, inputs, indices, domains, meter)
    paths, names = [dataset.image_path(i) for i in indices], [samples.path[i] for i in indices]
    labels = np.asarray(samples.label)[indices]
    return Subjects(paths, names, features, logits, indices, labels, [dataset.domains[d] for d in domains])


def from_files(model: TrainedModel, files: Sequence[Path]) -> Subjects:
    """Without the files that cannot be read, which are named."""
    unreadable: list[Unreadable] = []
    with progress("Reading images", len(files)) as meter:
        pixels, everything = model.file_pixels(files), np.arange(len(files))
        features, logits = all_outputs(model.predictor, pixels, everything, None, meter, unreadable)
    warn_of_unreadable(unreadable, len(files))
    bad = {error.path for error in unreadable}
    rows = [row for row, file in enumerate(files) if file not in bad]
    return Subjects([files[row] for row in rows], [str(files[row]) for row in rows], features[rows], logits[rows])
