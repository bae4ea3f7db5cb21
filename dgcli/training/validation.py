"""Scores a network on the sources' validation images."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dgcli.data.loader import Inputs
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import Metric, protocol_of
from dgcli.dataset.splits import Parts, joined
from dgcli.inference.metrics import class_scores, split_scores
from dgcli.inference.outputs import predict_all
from dgcli.models.network import Network
from dgcli.runs.records import Scores, Validation

_CENTRE_SAMPLE = 500
_CHANCE_MARGIN = 0.02


class Validator:
    """Scores networks on named parts of one dataset.

    Attributes:
        metric: What `validation_score` is: balanced accuracy, or else the protocol's own metric.
    """

    def __init__(self, dataset: Dataset, inputs: Inputs, *, balanced: bool) -> None:
        self.metric: Metric | Literal["balanced_accuracy"]
        self.metric = "balanced_accuracy" if balanced else protocol_of(dataset).metrics[0]
        self.dataset = dataset
        self.inputs = inputs
        self.labels = np.asarray(dataset.samples.label)
        self.domains = np.asarray(dataset.samples.domain)

    def validate(self, network: Network, parts: Parts, rng: np.random.Generator | None = None) -> Validation:
        """Returns each part's accuracy, and the mean score and loss over the parts. `rng` augments the images."""
        accuracies = {}
        scores = []
        results = []
        for name, indices in parts.items():
            result = predict_all(
                network, self.inputs, indices, self.labels, self.domains, rng=rng, sample=_CENTRE_SAMPLE
            )
            measured = split_scores(self.dataset, indices, self.labels[indices], result.predicted, self.dataset.classes)
            accuracies[name] = measured["accuracy"]
            scores.append(measured[protocol_of(self.dataset).metrics[0]])
            results.append(result)
        if self.metric == "balanced_accuracy":  # over all parts at once, since one may have few images of a class
            predicted = np.concatenate([result.predicted for result in results])
            scores = [class_scores(self.labels[joined(parts)], predicted, self.dataset.classes)["balanced_accuracy"]]
        features = torch.cat([result.sample_features for result in results])
        labels = torch.cat([result.sample_labels for result in results])
        return Validation(
            validation=accuracies,
            validation_score=float(np.mean(scores)),
            validation_loss=float(np.mean([result.loss for result in results])),
            centres=centre_distances(features, labels, network.class_weights.detach()),
        )

    def scores(self, network: Network, parts: Parts) -> dict[str, Scores]:
        """Returns each part's scores."""
        scores = {}
        for name, indices in parts.items():
            predicted = predict_all(network, self.inputs, indices, self.labels, self.domains).predicted
            scores[name] = class_scores(self.labels[indices], predicted, self.dataset.classes)
        return scores

    def accuracies(self, network: Network, parts: Parts) -> dict[str, float]:
        """Returns each part's accuracy."""
        return {name: scores["accuracy"] for name, scores in self.scores(network, parts).items()}

    def is_at_chance(self, validation: Validation, parts: Parts) -> bool:
        """Returns whether always predicting the commonest class would do about as well."""
        if self.metric == "balanced_accuracy":  # such a model may rightly have a lower plain accuracy
            score = validation.validation_score
            chance = 1 / len(np.unique(self.labels[joined(parts)]))
        else:
            score = float(np.mean(list(validation.validation.values())))
            classes = len(self.dataset.classes)
            shares = [np.bincount(self.labels[rows], minlength=classes) / len(rows) for rows in parts.values()]
            chance = float(np.mean(shares, 0).max())
        return score <= chance + _CHANCE_MARGIN * (1 - chance)


def centre_distances(features: Tensor, labels: Tensor, weights: Tensor) -> dict[str, float]:
    """Returns the mean squared distance from a sample to its class's mean, on the scales of RIDG's three losses."""
    in_class = (labels == labels.unique()[:, None]).to(features.dtype)
    class_means = in_class @ features / in_class.sum(1, keepdim=True)
    offsets = features - in_class.T @ class_means
    variance = offsets.square().mean(0)
    return {
        "rationale": (weights.square().mean(0) @ variance).item(),
        "feature": variance.sum().item(),
        "logit": (offsets @ weights.T).square().mean().item(),
    }
