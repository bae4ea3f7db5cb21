"""Correlation alignment (Sun, Feng and Saenko, 2016): the site's features get the sources' mean and covariance.

The paper moves the sources onto the target, and trains again. This is the inverse map, folded into the head.
"""

import torch
from torch import Tensor

from dgcli.adaptation.evidence import Evidence, Head
from dgcli.core.progress import progress
from dgcli.inference.batches import fitting_inputs
from dgcli.inference.calibration import subsample
from dgcli.inference.outputs import all_outputs
from dgcli.runs.datasets import dataset_of, splits_of


def adapt(evidence: Evidence) -> None:
    source = _source_features(evidence)
    site = evidence.features
    alignment = _covariance_power(site, -0.5) @ _covariance_power(source, 0.5)
    head = evidence.head
    weight = head.weight @ alignment.T
    evidence.head = Head(weight, head(source.mean(0)) - weight @ site.mean(0))


def _covariance_power(features: Tensor, power: float) -> Tensor:
    """The identity is added to the covariance, as in the paper."""
    values, vectors = torch.linalg.eigh(features.double().T.cov())
    return (vectors * (values + 1) ** power @ vectors.T).float()


def _source_features(evidence: Evidence) -> Tensor:
    dataset = dataset_of(evidence.run)
    rows = subsample(splits_of(evidence.run, dataset).train)
    inputs = fitting_inputs(evidence.model, dataset, rows)
    with progress("Reading the sources", len(rows)) as meter:
        return all_outputs(evidence.model.network, inputs, rows, None, meter)[0]
