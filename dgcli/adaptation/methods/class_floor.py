"""Raising the classes that a model hardly ever gives at a site.

A new site often moves all its images towards one class. Centring undoes that, but it takes the site to have the
sources' class shares, and harms one that has not. This sets only a floor, on softened probabilities, and none for
a class that the model gives with its usual sureness: that class is rare, and not missed.
"""

import torch
from torch import Tensor

from dgcli.adaptation.evidence import Evidence

_FLOOR = 0.85
"""As a share of the class's probability on the sources."""
_STANDARD_ERRORS = 0.5
"""The floor is lowered by this much sampling error, so a few images move little."""
_SOFTENING = 0.4
"""The softmax's temperature, as a share of the usual margin on the sources."""
_SURE = 0.5
"""A class's median margin, as a share of that usual one."""
_ITERATIONS = 100


def offsets(evidence: Evidence) -> Tensor:
    """Returns the least that must be added to each logit for every class to reach its floor."""
    logits = evidence.logits
    count, classes = logits.shape
    # It is the margin if all the other logits are equal.
    usual_margin = evidence.calibration.familiarity.median().clamp(min=1e-6) * classes / (classes - 1)
    temperature = _SOFTENING * usual_margin
    expected = _FLOOR * count * evidence.source_shares
    floor = (expected - _STANDARD_ERRORS * expected.sqrt()).clamp(min=1e-9)
    top, answers = logits.topk(2)
    for label in answers[:, 0].unique():
        margins = (top[:, 0] - top[:, 1])[answers[:, 0] == label]
        if margins.median() > _SURE * usual_margin:
            floor[label] = 1e-9
    result = torch.zeros(classes)
    for _ in range(_ITERATIONS):
        totals = ((logits + result) / temperature).softmax(1).sum(0).clamp(min=1e-9)
        result = (result + temperature * (floor / totals).log()).clamp(min=0)
    return result
