"""Small float64 networks and learners, for checking a method's update against known numbers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from dgcli.algorithms import registry
from dgcli.algorithms.base import Batch
from dgcli.algorithms.draws import Draws
from dgcli.algorithms.learner import Learner
from dgcli.algorithms.sources import Sources
from dgcli.config.resolve import default_preset, resolve
from dgcli.dataset.manifest import Dataset, Samples
from dgcli.models.network import Architecture, Network


class LinearFeaturizer(nn.Module):
    def __init__(self, inputs, features):
        super().__init__()
        self.linear = nn.Linear(inputs, features)

    def forward(self, x):
        return self.linear(x).tanh()


class ConvFeaturizer(nn.Module):
    def __init__(self, channels, hidden, features):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channels, hidden, 3, padding=1), nn.Conv2d(hidden, features, 1)
        self.first, self.second = nn.Tanh(), nn.Tanh()

    def forward(self, x):
        return self.second(self.conv2(self.first(self.conv1(x)))).mean((2, 3))

    def stages(self):
        return [self.first, self.second]


class Recorded(Draws):
    """Plays back the named choices that it is given."""

    def __init__(self, recorded):
        super().__init__(0, 0)
        self.recorded = recorded

    def _play(self, name, *_):
        return np.atleast_1d(self.recorded[name])

    permutation = permutation_within = uniform = beta = _play


def listed_dataset(labels, **fields):
    """A dataset without files; `labels` has one row for each domain."""
    labels = np.asarray(labels)
    domains = np.repeat(np.arange(len(labels)), labels.shape[1]).tolist()
    columns = {name: fields.pop(name, None) for name in ("split", "group")}
    captions = list(range(labels.size)) if fields.get("captions") else None
    samples = Samples(
        [f"{n}.png" for n in range(labels.size)], labels.flatten().tolist(), domains, captions=captions, **columns
    )
    classes, names = [f"c{n}" for n in range(labels.max() + 1)], [f"d{n}" for n in range(len(labels))]
    return replace(Dataset("listed", "folder", Path(), Path(), classes, names, samples), **fields)


def make_learner(algo, hparams, featurizer, features, dataset, input_shape, *, adjust=None, **architecture):
    methods, per_domain = registry.parse(algo), len(dataset.samples) // len(dataset.domains)
    for method in methods:
        architecture |= method.architecture(method.hparams_from(hparams), per_domain)
    network = Network(featurizer, Architecture(len(dataset.classes), features, **architecture))
    if adjust:
        adjust(network)
    pools = list(np.arange(len(dataset.samples)).reshape(len(dataset.domains), -1))
    return Learner(network.double(), methods, hparams, Sources.of(dataset, pools, tuple(input_shape)), total_steps=100)


def make_batch(x, y, draws=None, domains=None):
    """`x` and `y` are indexed by domain, then by sample."""
    x, labels = torch.as_tensor(np.asarray(x), dtype=torch.float64), np.asarray(y).flatten()
    domains = domains or list(range(len(x)))
    return Batch(
        x.flatten(0, 1), torch.from_numpy(labels), labels, np.arange(len(labels)), domains, draws or Draws(0, 0)
    )


def assert_close(ours, expected, tolerance=1e-9):
    ours = ours.detach().numpy() if isinstance(ours, torch.Tensor) else ours
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance)


def resolve_for_gpu(request, dataset):
    return resolve(request, dataset, preset=default_preset(dataset.kind, gpu=True))
