"""How the domains differ: in the classes that they have, and in how the same classes look."""

import numpy as np
import torch
from torch import Tensor

from dgcli.dataset.manifest import Dataset


def missing_classes(dataset: Dataset) -> dict[str, list[str]]:
    present = set(zip(dataset.samples.domain, dataset.samples.label, strict=True))
    lacking = {
        domain: [name for label, name in enumerate(dataset.classes) if (position, label) not in present]
        for position, domain in enumerate(dataset.domains)
    }
    return {domain: names for domain, names in lacking.items() if names}


def domain_distances(dataset: Dataset, rows: np.ndarray, features: Tensor) -> dict[str, dict[str, float | None]]:
    """How far a class's mean moves between two domains, in units of its images' distance from that mean.

    What sampling alone would give is taken off, so two halves of one domain get about 0. None without a shared class.
    """
    labels, domains = (torch.tensor(column)[rows] for column in (dataset.samples.label, dataset.samples.domain))
    count = len(dataset.domains)
    moved, spread = torch.zeros(count, count), torch.zeros(count, count)
    for own in labels.argsort(stable=True).split(labels.bincount().tolist()):
        sizes, values = domains[own].bincount(minlength=count).float(), features[own]
        means = torch.zeros(count, features.shape[1]).index_add_(0, domains[own], values) / sizes.clamp(min=1)[:, None]
        squares = torch.zeros(count).index_add_(0, domains[own], (values - means[domains[own]]).square().sum(1))
        variances, shared = squares / (sizes - 1).clamp(min=1), (sizes > 1) & (sizes[:, None] > 1)
        noise = variances / sizes.clamp(min=1)
        moved += shared * (torch.cdist(means, means).square() - noise - noise[:, None])
        spread += shared * ((variances + variances[:, None]) / 2).clamp(min=1e-6)
    distances = (moved / spread).clamp(min=0).sqrt().fill_diagonal_(0).tolist()
    return {
        first: {second: None if np.isnan(value) else value for second, value in zip(dataset.domains, row, strict=True)}
        for first, row in zip(dataset.domains, distances, strict=True)
    }
