"""Statistics of the source domains, stored with a run for confidence, abstaining and shift detection."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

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
from dgcli.models.confidence import (
    Thresholds,
    calibrated_probabilities,
    confidence,
    familiarity,
    fit_temperature,
    standardized,
)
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


class Reference(NamedTuple):
    """One entry for each validation image or, for an adapted model, for each image of its site."""

    confidence: Tensor
    familiarity: Tensor
    predicted: Tensor | None
    domains: Tensor


@dataclass(frozen=True)
class Calibration:
    """How a model behaves on a sample of its training and validation images.

    Attributes:
        temperature: The softmax temperature that was fitted on the validation images.
        centre: The mean feature vector of the training images.
        training: The training images' features, minus `centre` and scaled to unit length.
        domains, correct, confidence, familiarity, outlier_scores: One entry for each validation image.
        labels, predicted, logits: Likewise, if the run stored them.
        balanced: Whether each class has a threshold of its own for abstaining.
        site_logits: For an adapted model, those of its site's images. These are then what is usual: they set the
            thresholds for abstaining, and give `centre`, `training` and `outlier_scores`.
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
    logits: Tensor | None = None
    balanced: bool = False
    site_logits: Tensor | None = None

    @classmethod
    def measure(cls, network: Network, inputs: Inputs, dataset: Dataset, splits: Splits, *, balanced: bool) -> Self:
        """Calibrates a network on evenly spaced samples of the training and validation splits."""
        domains = np.asarray(dataset.samples.domain)
        train_rows = subsample(splits.train)
        validation_rows = subsample(splits.validation)
        with progress("Calibrating", len(train_rows) + len(validation_rows)) as meter:
            train_features, _ = all_outputs(network, inputs, train_rows, domains[train_rows], meter)
            features, logits = all_outputs(network, inputs, validation_rows, domains[validation_rows], meter)
        labels = torch.from_numpy(np.asarray(dataset.samples.label)[validation_rows])
        centre = train_features.mean(0)
        training = centred(train_features, centre).half()
        return cls(
            centre=centre,
            training=training,
            domains=torch.from_numpy(domains[validation_rows]),
            outlier_scores=_outlier_scores(features, centre, training),
            balanced=balanced,
            **_fitted_to(logits, labels),
        )

    def with_labels(self, held_out_logits: Tensor, labels: Tensor) -> Self:
        """Returns the calibration with a site's labelled images as its validation images. Call `for_site` next."""
        return replace(self, domains=torch.zeros_like(labels), **_fitted_to(held_out_logits, labels))

    def for_site(self, features: Tensor, logits: Tensor) -> Self:
        """Returns the calibration that takes these images of a site for usual."""
        rows = subsample({"site": np.arange(len(features))})
        features = features[rows]
        centre = features.mean(0)
        bank = centred(features, centre)
        similarities, _ = nearest(bank, bank, _NEIGHBOURS + 1)
        outlier_scores = 1 - similarities[:, 1:].mean(1)  # the nearest is the image itself
        return replace(
            self, centre=centre, training=bank.half(), outlier_scores=outlier_scores, site_logits=logits[rows]
        )

    @property
    def reference(self) -> Reference:
        """How the model behaves on the images that it is meant for."""
        logits = self.site_logits
        if logits is None:
            return Reference(self.confidence, self.familiarity, self.predicted, self.domains)
        sureness = confidence(logits, self.temperature.item())
        return Reference(sureness, familiarity(logits), logits.argmax(1), torch.zeros(len(logits)))

    def probabilities(self, logits: Tensor) -> Tensor:
        return calibrated_probabilities(logits, self.temperature.item())

    def outlier_scores_of(self, features: Tensor) -> Tensor:
        """Returns each row's mean cosine distance to its nearest training images."""
        return _outlier_scores(features, self.centre, self.training)

    def write(self, run: RunFolder) -> None:
        tensors = {name: value for name, value in vars(self).items() if value is not None}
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
        if run.record.adapted:
            raise UserError(f"{run.calibration_file} is missing. Restore it, or adapt again with another --out.")
        try:
            dataset_of(run)
        except UserError as error:
            warn(
                f"{run.path} has no calibration, so its confidence is the plain probability and it never abstains by "
                f"itself. It gets one when it is used beside its dataset. {error}"
            )
            return None
        once = ", which is done once" if run.is_writable else ""
        say(f"Calibrating {run.path} on its validation images{once}.")
        calibration = cls.on_sources(run, model)
        if run.is_writable:
            calibration.write(run)
        return calibration

    def with_logits(self, run: RunFolder, model: Model) -> Self:
        """Returns the calibration with `logits`. If the run stored none, they are computed from its dataset."""
        if self.logits is not None or run.record.adapted:
            return self
        try:
            return self.on_sources(run, model)
        except UserError as error:
            raise UserError(f"--recall needs the validation images of {run.path}. {error}") from None

    @classmethod
    def on_sources(cls, run: RunFolder, model: Model) -> Self:
        """Calibrates any model on a run's training and validation images."""
        dataset = dataset_of(run)
        splits = splits_of(run, dataset)
        inputs = fitting_inputs(model, dataset, np.concatenate([subsample(splits.train), subsample(splits.validation)]))
        balanced = run.record.settings["selection_metric"] == "balanced_accuracy"
        return cls.measure(model.network, inputs, dataset, splits, balanced=balanced)


def _fitted_to(logits: Tensor, labels: Tensor) -> dict[str, Any]:
    """Returns the fields of `Calibration` that follow from the logits of labelled images."""
    temperature = fit_temperature(standardized(logits), labels)
    return {
        "temperature": torch.tensor(temperature),
        "correct": logits.argmax(1) == labels,
        "confidence": confidence(logits, temperature),
        "familiarity": familiarity(logits),
        "labels": labels,
        "predicted": logits.argmax(1),
        "logits": logits,
    }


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
    reference = calibration.reference
    values = reference.familiarity.numpy()
    overall = float(np.quantile(values, rate, method="weibull"))
    by_class = {}
    if calibration.balanced and reference.predicted is not None:
        by_class = _thresholds_by_class(values, reference.predicted.numpy(), rate)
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


def subsample(parts: Parts) -> np.ndarray:
    """Returns the evenly spaced rows that a calibration looks at."""
    rows = joined(parts)
    positions = np.linspace(0, len(rows) - 1, min(len(rows), CALIBRATION_IMAGES))
    return rows[positions.round().astype(int)]
