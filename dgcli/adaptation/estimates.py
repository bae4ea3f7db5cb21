"""What can be said of a site and of the model there: its class shares, and the accuracy to expect."""

import numpy as np
from scipy.stats import binomtest
from torch import Tensor

from dgcli.adaptation.evidence import Evidence
from dgcli.core.messages import first_few
from dgcli.data.neighbours import centred
from dgcli.inference.metrics import class_scores
from dgcli.runs.records import ExpectedAccuracy

_FAR = 0.78
"""Seen from the sources' centre, the site's images then all lie in much the same direction."""


def doubts_about_site(evidence: Evidence) -> list[str]:
    """Returns warnings about images that may show something else, and about classes without a label."""
    warnings = []
    if centred(evidence.features, evidence.calibration.centre).mean(0).norm() > _FAR:
        warnings.append(
            "These images are as far from the sources as images of something else would be. If they show other "
            "things, the new run is of no use. If not, the shift is severe: check the model on some labelled images."
        )
    classes = evidence.model.classes
    missing = [classes[label] for label in np.setdiff1d(range(len(classes)), evidence.site.labels)]
    if missing and evidence.site.is_labelled.any():
        warnings.append(f"No image is labelled {first_few(missing)}, so the expected accuracy leaves that out.")
    return warnings


def class_shares(logits: Tensor, classes: list[str]) -> dict[str, float]:
    """Returns each class's share of the answers.

    Expectation maximization (Saerens et al., 2002) needs calibrated probabilities, and errs more under a shift.
    """
    counts = logits.argmax(1).bincount(minlength=len(classes))
    return dict(zip(classes, (counts / len(logits)).tolist(), strict=True))


def expected_accuracy(labels: np.ndarray, held_out_logits: Tensor, classes: list[str]) -> ExpectedAccuracy:
    """Returns the balanced accuracy on labels that the model did not learn, with Wilson's 95% interval."""
    balanced = class_scores(labels, held_out_logits.argmax(1).numpy(), classes)["balanced_accuracy"]
    _, counts = np.unique(labels, return_counts=True)
    effective_images = round(len(counts) ** 2 / (1 / counts).sum())  # a small class makes the mean less certain
    interval = binomtest(round(balanced * effective_images), effective_images).proportion_ci(method="wilson")
    return {"balanced_accuracy": balanced, "low": float(interval.low), "high": float(interval.high)}
