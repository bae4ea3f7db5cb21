"""The transfer set: the images that a small network learns from and is judged on, each with the run's answer."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.adaptation.site import Site, dataset_of_files, read_site, target_site
from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.progress import progress
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import joined
from dgcli.inference.batches import fitting_inputs
from dgcli.inference.calibration import Calibration, subsample
from dgcli.inference.outputs import all_outputs
from dgcli.models.model import Model
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import SiteFiles

SOURCES = "sources"
SITE = "site"

_MOST_TRAINING_IMAGES = 4000
_FEWEST_SITE_IMAGES = 40
_HELD_OUT_OF_SITE = 4
"""One of every so many."""
_LABEL_SMOOTHING = 0.05
_LABEL_WEIGHT = 0.5
"""Beside the run's probabilities. A small network cannot learn a large one's mistakes, and need not."""


@dataclass(frozen=True)
class TransferSet:
    """A dataset whose domains are `SOURCES` and `SITE`, and whose labels are the run's answers.

    Attributes:
        probabilities: For each image, what the small network is to give.
        true_labels: For each image, its real class, or `UNLABELLED`.
    """

    dataset: Dataset
    probabilities: Tensor
    true_labels: np.ndarray


@dataclass(frozen=True)
class _Part:
    domain: str
    files: list[Path]
    is_held_out: np.ndarray
    answers: Tensor
    probabilities: Tensor
    true_labels: np.ndarray


def gather_transfer_set(
    run: RunFolder, teacher: Model, calibration: Calibration, site_paths: list[Path]
) -> TransferSet:
    """Collects the training and validation images, and those of the site."""
    site = _find_site(run, site_paths)
    has_site_labels = site is not None and site.is_labelled.any()
    parts = []
    provenance = {}
    try:
        sources = dataset_of(run)
    except UserError as error:
        if not has_site_labels:
            raise UserError(
                f"--small needs the run's dataset, or a run that was adapted with labels. {error}"
            ) from None
        warn(f"The small network learns from the site's images alone. {error}")
    else:
        parts.append(_source_part(run, sources, teacher, calibration))
        provenance["median_pixels"] = sources.provenance.get("median_pixels", 0)
    if site:
        parts.append(_site_part(site, teacher, calibration))

    probabilities = torch.cat([part.probabilities for part in parts])
    dataset = dataset_of_files([file.absolute() for part in parts for file in part.files], teacher.classes)
    samples = replace(
        dataset.samples,
        label=torch.cat([part.answers for part in parts]).tolist(),
        domain=[number for number, part in enumerate(parts) for _ in part.files],
        split=["validation" if is_held else "train" for part in parts for is_held in part.is_held_out],
    )
    if len(set(samples.label)) < 2:
        raise UserError(f"{run.path} gives all its images one class, so there is nothing to distil. Train it again.")
    dataset = replace(
        dataset,
        name="distillation",
        domains=[part.domain for part in parts],
        samples=samples,
        protocol="given",
        scale=teacher.preprocessing.scale,
        provenance=provenance,
    )
    return TransferSet(dataset, probabilities, np.concatenate([part.true_labels for part in parts]))


def _find_site(run: RunFolder, paths: list[Path]) -> Site | None:
    adapted = run.record.adapted
    files = adapted.files if adapted else SiteFiles()
    if paths:
        files = files.model_copy(update={"paths": [str(path) for path in paths]})
    elif adapted is None:
        return None
    missing = [path for path in (*files.paths, files.labelled) if path and not Path(path).exists()]
    if adapted and missing and Path(missing[0]) not in paths:
        raise UserError(
            f"{run.path} was adapted to {missing[0]}, which --small needs and is not here. Export from the folder "
            "where you adapted it, or adapt again. --images takes the place of the unlabelled ones."
        )
    site = target_site(run) if files.are_the_target else read_site(run, files, _MOST_TRAINING_IMAGES)
    if len(site.rows) < _FEWEST_SITE_IMAGES:
        raise UserError(
            f"{len(site.rows)} images of the site are too few to teach a network and to check it. Give at least "
            f"{_FEWEST_SITE_IMAGES} with --images."
        )
    return site


def _source_part(run: RunFolder, dataset: Dataset, teacher: Model, calibration: Calibration) -> _Part:
    splits = splits_of(run, dataset)
    training = joined(splits.train)
    training = training[:: math.ceil(len(training) / _MOST_TRAINING_IMAGES)]
    rows = np.concatenate([training, subsample(splits.validation)])
    labels = np.asarray(dataset.samples.label)[rows]
    one_hot = F.one_hot(torch.from_numpy(labels), len(teacher.classes))
    smoothed = (1 - _LABEL_SMOOTHING) * one_hot + _LABEL_SMOOTHING / len(teacher.classes)
    # An adapted run's answers suit its site, and no longer the sources.
    of_run = smoothed if run.record.adapted else _probabilities(teacher, calibration, dataset, rows)
    files = [dataset.image_path(row) for row in rows]
    is_held_out = np.arange(len(rows)) >= len(training)
    return _Part(SOURCES, files, is_held_out, of_run.argmax(1), of_run.lerp(smoothed, _LABEL_WEIGHT), labels)


def _site_part(site: Site, teacher: Model, calibration: Calibration) -> _Part:
    """The labelled images are held out, since the small network is calibrated on them, unless they are most."""
    is_held_out = np.arange(len(site.rows)) % _HELD_OUT_OF_SITE == 0
    if site.is_labelled.mean() <= 0.5:
        is_held_out |= site.is_labelled
    files = [site.dataset.image_path(row) for row in site.rows]
    of_run = _probabilities(teacher, calibration, site.dataset, site.rows)
    return _Part(SITE, files, is_held_out, of_run.argmax(1), of_run, site.labels)


def _probabilities(teacher: Model, calibration: Calibration, dataset: Dataset, rows: np.ndarray) -> Tensor:
    inputs = fitting_inputs(teacher, dataset, rows)
    with progress("Asking the run", len(rows)) as meter:
        _, logits = all_outputs(teacher.network, inputs, rows, None, meter)
    return calibration.probabilities(logits)
