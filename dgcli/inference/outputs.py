"""Runs a network over many images, in batches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.devices import OutOfMemory, is_out_of_memory, seed_torch
from dgcli.core.progress import Meter
from dgcli.core.seeds import seeded_rng
from dgcli.data.augment import upload
from dgcli.data.batching import in_batches
from dgcli.data.loader import Inputs
from dgcli.dataset.images import Unreadable
from dgcli.inference.batches import Batcher
from dgcli.models.confidence import familiarity
from dgcli.models.model import Model
from dgcli.models.network import Network


def forward_batches(
    network: Network | Model,
    inputs: Inputs,
    indices: np.ndarray,
    domains: np.ndarray | None = None,
    rng: np.random.Generator | None = None,
    unreadable: list[Unreadable] | None = None,
) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
    """Yields each batch's positions in `indices`, its features and its logits.

    Batches shrink to fit the memory, unless that would change the result: with `rng`, or a transductive network.

    Args:
        domains: The domain of each of `indices`. A transductive network gets one domain at a time.
        rng: If given, the inputs are augmented.
        unreadable: If given, images that cannot be read are skipped, and their errors are appended to it.
    """
    network.eval()
    seed_torch(0, network.device)

    def forward(batch: np.ndarray) -> tuple[np.ndarray, Tensor, Tensor] | None:
        errors: list[Unreadable] = []  # kept apart until the batch has passed, since it may be tried again
        rows, loaded = _load_batch(inputs, indices, batch, rng, None if unreadable is None else errors)
        outputs = None
        if loaded is not None:
            with torch.no_grad():
                features = network.features(loaded)
                outputs = rows, features, network.logits(features)
        if unreadable is not None:
            unreadable.extend(errors)
        return outputs

    positions = np.arange(len(indices))
    support = network.architecture.support
    if support is not None:
        with _refusing_smaller_batches(network.device, support):
            yield from filter(None, map(forward, _transductive_batches(len(indices), domains, support)))
    elif rng is not None:
        yield from filter(None, map(forward, in_batches(positions, inputs.batch_size)))
    else:
        yield from filter(None, Batcher(inputs.batch_size, network.device).map(forward, positions))


@contextmanager
def _refusing_smaller_batches(device: torch.device, support: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"{device} ran out of memory. This model is transductive, so batches of under {support} images would "
            "change its answers. Close other programs that use that memory, or choose another --device."
        ) from error


def _load_batch(
    inputs: Inputs,
    indices: np.ndarray,
    rows: np.ndarray,
    rng: np.random.Generator | None,
    unreadable: list[Unreadable] | None,
) -> tuple[np.ndarray, Tensor | None]:
    """Returns the rows that could be read, and their inputs. A batch that fails is retried image by image."""
    try:
        return rows, inputs.load(indices[rows], rng)
    except Unreadable:
        if unreadable is None:
            raise
    loaded = {}
    for row in rows:
        try:
            loaded[row] = inputs.load(indices[[row]], rng)
        except Unreadable as error:
            unreadable.append(error.with_traceback(None))
    return np.array([*loaded]), torch.cat([*loaded.values()]) if loaded else None


def _transductive_batches(count: int, domains: np.ndarray | None, support: int) -> list[np.ndarray]:
    # A transductive network looks at its whole batch, so a batch holds one domain. It is shuffled, since a batch of
    # images that are sorted by class would leak the label.
    domains = np.zeros(count) if domains is None else domains
    batches = []
    for domain in np.unique(domains):
        rows = seeded_rng(0, "support").permutation(np.flatnonzero(domains == domain))
        batches += in_batches(rows, support)
    return batches


@dataclass(frozen=True)
class Predictions:
    """The predicted classes, the mean cross-entropy, and the features and labels of an evenly spaced sample."""

    predicted: np.ndarray
    margins: np.ndarray
    """The last class's logit less the first's, which ranks the images if there are two."""
    familiarity: np.ndarray
    loss: float
    sample_features: Tensor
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
    """Predicts `indices`, and keeps the features of about `sample`. `labels` and `domains` cover the whole dataset."""
    device = network.device
    dtype = network.classifier.weight.dtype
    stride = max(1, len(indices) // sample) if sample else 0
    sample_size = math.ceil(len(indices) / stride) if sample else 0
    # These are filled in place: a small tensor kept from each batch would pin the freed logits around it in the heap.
    predicted = torch.empty(len(indices), dtype=torch.int64, device=device)
    margins = torch.empty(len(indices), dtype=dtype, device=device)
    familiarities = torch.empty_like(margins)
    batch_losses = torch.zeros(len(indices), dtype=dtype, device=device)
    sample_features = torch.empty(sample_size, network.architecture.features, dtype=dtype, device=device)
    sample_labels = torch.empty(sample_size, dtype=torch.int64, device=device)
    batch_count = 0
    filled = 0
    for rows, features, logits in forward_batches(network, inputs, indices, domains[indices], rng):
        targets = upload(labels[indices[rows]], device)
        positions = upload(rows, device)
        predicted[positions] = logits.argmax(1)
        margins[positions] = logits[:, -1] - logits[:, 0]
        familiarities[positions] = familiarity(logits)
        batch_losses[batch_count] = F.cross_entropy(logits, targets, reduction="sum")
        batch_count += 1
        if sample:
            kept = upload(np.flatnonzero(rows % stride == 0), device)
            sample_features[filled : filled + len(kept)] = features[kept]
            sample_labels[filled : filled + len(kept)] = targets[kept]
            filled += len(kept)
        if meter:
            meter.advance(len(rows))
    loss = batch_losses[:batch_count].sum().item() / len(indices)
    return Predictions(
        predicted.cpu().numpy(),
        margins.cpu().numpy(),
        familiarities.cpu().numpy(),
        loss,
        sample_features,
        sample_labels,
    )


def all_outputs(
    network: Network | Model,
    inputs: Inputs,
    indices: np.ndarray,
    domains: np.ndarray | None,
    meter: Meter | None = None,
    unreadable: list[Unreadable] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the features and logits on the CPU, in the order of `indices`."""
    features = torch.empty(len(indices), network.architecture.features)
    logits = torch.empty(len(indices), network.architecture.classes)
    for rows, batch_features, batch_logits in forward_batches(network, inputs, indices, domains, unreadable=unreadable):
        features[rows] = batch_features.cpu()
        logits[rows] = batch_logits.cpu()
        if meter:
            meter.advance(len(rows))
    return features, logits
