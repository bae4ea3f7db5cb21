"""Distillation (Hinton et al., 2015): fine-tuning a small network to give a run's probabilities."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.adaptation.site import UNLABELLED
from dgcli.algorithms.augment_file import is_augment_file
from dgcli.algorithms.base import Outputs
from dgcli.algorithms.roles import Risk
from dgcli.auto import candidates
from dgcli.auto.search import recipe_for
from dgcli.config.request import Request
from dgcli.config.resolve import resolve_for_device
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.dataset.splits import Parts, Splits, joined
from dgcli.exporting.transfer_set import SITE, SOURCES, TransferSet, gather_transfer_set
from dgcli.inference.calibration import Calibration
from dgcli.inference.loading import load_model
from dgcli.inference.outputs import all_outputs
from dgcli.models.model import Model
from dgcli.runs.folder import RunFolder
from dgcli.training.listeners import ProgressBar
from dgcli.training.splitting import find_near_copies, split_dataset
from dgcli.training.trainer import Trainer

MINUTES = 10


@dataclass(frozen=True)
class Student:
    """A small model on the CPU. `held_out` has the rows of the transfer set that it did not learn from, by domain."""

    model: Model
    calibration: Calibration
    transfer_set: TransferSet
    held_out: Parts


class _Distillation(Risk):
    """Cross-entropy against `probabilities`, which has a row for each training image."""

    name = "distillation"
    label = "Distillation"
    probabilities: Tensor

    def risk(self, out: Outputs) -> Tensor:
        return F.cross_entropy(out.logits, self.probabilities[self.learner.tensor(out.batch.indices)])


def distil(
    run: RunFolder, calibration: Calibration | None, site_paths: list[Path], minutes: float, device: str
) -> Student:
    """Trains the small network. The same arguments always give the same one, so nothing is kept after a stop."""
    if calibration is None:
        raise UserError(f"--small needs the dataset of {run.path}. Prepare it again as it was.")
    teacher = load_model(run, device)
    transfer_set = gather_transfer_set(run, teacher, calibration, site_paths)
    trainer = _trainer(run, transfer_set, minutes, teacher.device)
    say(f"Distilling {run.path} into {trainer.config.backbone}, for {trainer.config.steps:,} steps")
    trainer.fit(progress=[ProgressBar(None)])
    its_calibration = _calibrate(trainer, transfer_set, calibration)
    model = trainer.model
    model.precision = "float32"
    model.network.sharding = None  # which would fix the batch size in a trace
    model.network.place(torch.device("cpu"), "float32")
    return Student(model.eval(), its_calibration, transfer_set, trainer.splits.validation)


def _trainer(run: RunFolder, transfer_set: TransferSet, minutes: float, device: torch.device) -> Trainer:
    """The run passes on its framing, and any named augmentation. Otherwise probes choose that."""
    settings = run.record.settings
    network = candidates.STUDENT
    # The margin keeps the last step, so the held-out images select nothing.
    overrides = {"selection_margin": 0.99, "center_crop": settings["center_crop"]}
    if settings["augment"] != "default" and not is_augment_file(settings["augment"]):
        overrides["augment"] = settings["augment"]
    request = Request(
        preset="auto", backbone=network.backbone, frozen=False, targets=("none",), minutes=minutes, overrides=overrides
    )
    config = resolve_for_device(request, transfer_set.dataset, device)
    near_copies = find_near_copies(config)
    splits = split_dataset(config, near_copies)
    config = resolve_for_device(request, transfer_set.dataset, device, recipe_for(network, config, splits, device))

    trainer = Trainer(replace(config, methods=[_Distillation]), device, near_copies=near_copies, splits=splits)
    (method,) = trainer.learner.methods
    assert isinstance(method, _Distillation)
    method.probabilities = transfer_set.probabilities[np.sort(joined(splits.train))].to(device)
    trainer.model.network.log_prior = None  # the run's probabilities already hold the shares that it assumes
    return trainer


def _calibrate(trainer: Trainer, transfer_set: TransferSet, original: Calibration) -> Calibration:
    """Calibrates as the run was: on the site's labels if it had any, and else on the sources' validation images."""
    network = trainer.model.network
    inputs = trainer.batches.inputs
    held_out = trainer.splits.validation
    known = {name: rows[transfer_set.true_labels[rows] != UNLABELLED] for name, rows in held_out.items()}
    validation = known[SITE] if len(known.get(SITE, ())) else known[SOURCES]
    samples = replace(transfer_set.dataset.samples, label=transfer_set.true_labels.tolist())
    labelled = replace(transfer_set.dataset, samples=samples)
    splits = Splits(train={"all": validation}, validation={"all": validation}, test={})  # no outlier score is exported
    calibration = Calibration.measure(network, inputs, labelled, splits, balanced=original.balanced)
    if original.site_logits is None or SITE not in held_out:
        return calibration
    return calibration.for_site(*all_outputs(network, inputs, held_out[SITE], None))
