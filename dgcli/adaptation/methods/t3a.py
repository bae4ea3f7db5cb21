"""T3A (Iwasawa and Matsuo, 2021): each class's weights become the centroid of the images that it is surest of.

This is the classifier that the paper's online method ends with, once it has seen all the images.
"""

import torch
from torch.nn import functional as F

from dgcli.adaptation.evidence import Evidence, Head
from dgcli.adaptation.methods.tent import entropy
from dgcli.models.confidence import familiarity

_SUPPORT = 100
"""The paper's M: the most images that a class keeps."""


def adapt(evidence: Evidence) -> None:
    head = evidence.head
    candidates = torch.cat([head.weight, evidence.features])
    logits = head(candidates)
    classes = len(head.bias)
    answers = torch.cat([torch.arange(classes), logits[classes:].argmax(1)])
    surest_first = entropy(logits).argsort(stable=True)
    supports = [surest_first[answers[surest_first] == label][:_SUPPORT] for label in range(classes)]
    centroids = F.normalize(torch.stack([F.normalize(candidates[rows]).sum(0) for rows in supports]))
    # This changes no answer, and lets the sources' temperature still apply.
    scale = evidence.calibration.familiarity.median() / familiarity(evidence.features @ centroids.T).median()
    evidence.head = Head(scale.nan_to_num(1, 1) * centroids, torch.zeros(classes))
