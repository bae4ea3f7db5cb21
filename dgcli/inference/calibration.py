"""Statistics of the source domains, stored with a run for confidence, abstaining and shift detection."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dgcli.core.documents import Format
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.progress import progress
from dgcli.core.sample_sizes import CALIBRATION_IMAGES
from dgcli.data.loader import Inputs
from dgcli.data.neighbours import centred, nearest
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Parts, Splits, joined
from dgcli.inference.batches import fitting_inputs
from dgcli.inference.outputs import all_outputs
from dgcli.models.confidence import Thresholds, confidence, familiarity, fit_temperature, standardized
from dgcli.models.model import Model
from dgcli.models.network import Network
from dgcli.models.tensors import read_weights, write_weights
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder

CALIBRATION_FORMAT = Format("dgcli-calibration", 1, "Delete it, and it is made again from the run's dataset.")
ABSTAIN_RATE = 0.05

_NEIGHBOURS = 3
_RARE = 0.25
"""A class is rare if it has less than this share of the commonest class's answers."""
_OUTLIER_SCORES_KEY = "strangeness"
"""The name of `Calibration.outlier_scores` in the file."""


@dataclass(frozen=True)
class Calibration:
    """How a model behaves on a sample of its training and validation images.

    Attributes:
        temperature: The softmax temperature that was fitted on the validation images.
        centre: The mean feature vector of the training images.
        training: The training images' features, minus `centre` and scaled to unit length.
        domains, correct, confidence, familiarity, outlier_scores: One entry for each validation image.
        labels, predicted: Likewise, if the run stored them.
        balanced: Whether each class has a threshold of its own for abstaining.
    """

    temperature: Tensor
    centre: Tensor
    training: Tensor
    domains: Tensor
    correct: Tensor
    confidence: Tensor
    familiarity: Tensor
    outlier_scores: Tensor
    labels: Tensor | None = None
    predicted: Tensor | None = None
    balanced: bool = False

    @classmethod
    def measure(cls, network: Network, inputs: Inputs, dataset: Dataset, splits: Splits, *, balanced: bool) -> Self:
        """Calibrates a network on evenly spaced samples of the training and validation splits."""
        domains = np.asarray(dataset.samples.domain)
        train_rows = _subsample(splits.train)
        validation_rows = _subsample(splits.validation)
        with progress("Calibrating", len(train_rows) + len(validation_rows)) as meter:
            train_features, _ = all_outputs(network, inputs, train_rows, domains[train_rows], meter)
            features, logits = all_outputs(network, inputs, validation_rows, domains[validation_rows], meter)
        labels = torch.from_numpy(np.asarray(dataset.samples.label)[validation_rows])
        temperature = fit_temperature(standardized(logits), labels)
        centre = train_features.mean(0)
        training = centred(train_features, centre).half()
        return cls(
            temperature=torch.tensor(temperature),
            centre=centre,
            training=training,
            domains=torch.from_numpy(domains[validation_rows]),
            correct=logits.argmax(1) == labels,
            confidence=confidence(logits, temperature),
            familiarity=familiarity(logits),
            outlier_scores=_outlier_scores(features, centre, training),
            labels=labels,
            predicted=logits.argmax(1),
            balanced=balanced,
        )

    def outlier_scores_of(self, features: Tensor) -> Tensor:
        """Returns each row's mean cosine distance to its nearest training images."""
        return _outlier_scores(features, self.centre, self.training)

    def write(self, run: RunFolder) -> None:
        tensors = dict(vars(self))
        tensors[_OUTLIER_SCORES_KEY] = tensors.pop("outlier_scores")
        balanced = tensors.pop("balanced")
        write_weights(run.calibration_file, CALIBRATION_FORMAT, tensors, {"balanced": balanced})

    @classmethod
    def read(cls, run: RunFolder) -> Self:
        tensors, description = read_weights(run.calibration_file, CALIBRATION_FORMAT)
        try:
            outlier_scores = tensors.pop(_OUTLIER_SCORES_KEY)
            return cls(**tensors, outlier_scores=outlier_scores, balanced=bool(description.get("balanced")))
        except (KeyError, TypeError) as error:
            raise CALIBRATION_FORMAT.damaged(run.calibration_file, str(error)) from None

    @classmethod
    def of(cls, run: RunFolder, model: Model) -> Self | None:
        """Reads a run's calibration, or else measures and stores it. Returns None if the dataset is missing too."""
        if run.calibration_file.exists():
            return cls.read(run)
        try:
            dataset = dataset_of(run)
            splits = splits_of(run, dataset)
        except UserError as error:
            warn(
                f"{run.path} has no calibration, so its confidence is the plain probability and it never abstains by "
                f"itself. It gets one when it is used beside its dataset. {error}"
            )
            return None
        once = ", which is done once" if run.is_writable else ""
        say(f"Calibrating {run.path} on its validation images{once}.")
        needed = np.concatenate([_subsample(splits.train), _subsample(splits.validation)])
        balanced = run.record.settings["selection_metric"] == "balanced_accuracy"
        inputs = fitting_inputs(model, dataset, needed)
        calibration = cls.measure(model.network, inputs, dataset, splits, balanced=balanced)
        if run.is_writable:
            calibration.write(run)
        return calibration


def thresholds_of(calibration: Calibration | None, abstain_rate: float | None, min_confidence: float) -> Thresholds:
    """Returns thresholds that reject `abstain_rate` of the validation images, and any below `min_confidence`."""
    for flag, value in (("--abstain-rate", abstain_rate or 0), ("--min-confidence", min_confidence)):
        if not 0 <= value <= 1:
            raise UserError(f"{flag} is a fraction from 0 to 1, not {value:g}.")
    if calibration is None:
        if abstain_rate:
            raise UserError("--abstain-rate needs a calibration. Use the run once beside its dataset.")
        return Thresholds(confidence=min_confidence)
    rate = ABSTAIN_RATE if abstain_rate is None else abstain_rate
    temperature = calibration.temperature.item()
    if not rate:
        return Thresholds(temperature, confidence=min_confidence)
    values = calibration.familiarity.numpy()
    overall = float(np.quantile(values, rate, method="weibull"))
    by_class = {}
    if calibration.balanced and calibration.predicted is not None:
        by_class = _thresholds_by_class(values, calibration.predicted.numpy(), rate)
    return Thresholds(temperature, overall, min_confidence, by_class)


def _thresholds_by_class(values: np.ndarray, predicted: np.ndarray, rate: float) -> dict[int, float]:
    """Returns the familiarity below which `rate` of each class's answers lie.

    A model is less sure of a rare class, so one threshold for all would reject much of it. Classes that are merely
    small keep the common threshold, which more images have set.
    """
    classes, counts = np.unique(predicted, return_counts=True)
    thresholds = {}
    for label, count in zip(classes.tolist(), counts.tolist(), strict=True):
        rank = rate * (count + 1)
        if rank >= 1 or count < _RARE * counts.max():
            # Familiarity is never below 0, which anchors a quantile that lies below the lowest of a few values.
            ordered = np.sort(np.append(values[predicted == label], 0))
            thresholds[label] = float(np.interp(rank, np.arange(count + 1), ordered))
    return thresholds


def _outlier_scores(features: Tensor, centre: Tensor, training: Tensor) -> Tensor:
    similarities, _ = nearest(centred(features, centre), training.float(), _NEIGHBOURS)
    return 1 - similarities.mean(1)


def _subsample(parts: Parts) -> np.ndarray:
    rows = joined(parts)
    positions = np.linspace(0, len(rows) - 1, min(len(rows), CALIBRATION_IMAGES))
    return rows[positions.round().astype(int)]
