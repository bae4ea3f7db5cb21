"""Running a network over many images."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.devices import seed_torch
from dgcli.core.progress import Meter
from dgcli.core.seeds import seeded_rng
from dgcli.data.augment import upload
from dgcli.data.cache import in_batches
from dgcli.data.loader import Inputs
from dgcli.models.network import Network
from dgcli.models.predictor import Predictor


def forward_batches(
    network: Network | Predictor,
    inputs: Inputs,
    indices: np.ndarray,
    domains: np.ndarray | None = None,
    rng: np.random.Generator | None = None,
) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
    """Rows of `indices`, with their features and logits. `domains` has one entry per row, and `rng` augments."""
    network.eval()
    seed_torch(0, network.device)
    for rows in _batches(network, inputs, len(indices), domains):
        with torch.no_grad():
            features = network.features(inputs.load(indices[rows], rng))
            logits = network.logits(features)
        yield rows, features, logits


def _batches(network: Network | Predictor, inputs: Inputs, count: int, domains: np.ndarray | None) -> list[np.ndarray]:
    support = network.architecture.support
    if support is None:
        return in_batches(np.arange(count), inputs.batch_size)
    # A prediction that looks at its batch must get one domain, and shuffled: sorted by class, a batch tells the label.
    domains = np.zeros(count) if domains is None else domains
    groups = (seeded_rng(0, "support").permutation(np.flatnonzero(domains == domain)) for domain in np.unique(domains))
    return [rows for group in groups for rows in in_batches(group, support)]


@dataclass(frozen=True)
class Predictions:
    predicted: np.ndarray
    loss: float
    sample_features: Tensor
    """The features of the first rows that were asked for, and their labels."""
    sample_labels: Tensor


def predict_all(
    network: Network,
    inputs: Inputs,
    indices: np.ndarray,
    labels: np.ndarray,
    domains: np.ndarray,
    *,
    rng: np.random.Generator | None = None,
    sample: int = 0,
    meter: Meter | None = None,
) -> Predictions:
    """Predict `indices`, keeping the features of about `sample` of them. `labels` and `domains` cover the dataset."""
    order, choices, losses, features_kept, labels_kept = [], [], [], [], []
    stride = max(1, len(indices) // sample) if sample else 0
    for rows, features, logits in forward_batches(network, inputs, indices, domains[indices], rng):
        truth = upload(labels[indices[rows]], logits.device)
        order.append(rows)
        choices.append(logits.argmax(1))
        losses.append(F.cross_entropy(logits, truth, reduction="sum"))
        kept = upload(np.flatnonzero(rows % stride == 0) if stride else rows[:0], logits.device)
        features_kept.append(features[kept])
        labels_kept.append(truth[kept])
        if meter:
            meter.advance(len(rows))
    predicted = np.empty(len(indices), np.int64)
    predicted[np.concatenate(order)] = torch.cat(choices).cpu().numpy()
    loss = torch.stack(losses).sum().item() / len(indices)
    return Predictions(predicted, loss, torch.cat(features_kept), torch.cat(labels_kept))


def all_outputs(
    network: Network | Predictor,
    inputs: Inputs,
    indices: np.ndarray,
    domains: np.ndarray | None,
    meter: Meter | None = None,
) -> tuple[Tensor, Tensor]:
    """Features and logits on the CPU, in the order of `indices`."""
    features = torch.empty(len(indices), network.architecture.features)
    logits = torch.empty(len(indices), network.architecture.classes)
    for rows, batch_features, batch_logits in forward_batches(network, inputs, indices, domains):
        features[rows], logits[rows] = batch_features.cpu(), batch_logits.cpu()
        if meter:
            meter.advance(len(rows))
    return features, logits
