"""Centring: the site's mean feature is moved onto the sources'. It takes their class shares to be alike."""

from dgcli.adaptation.evidence import Evidence


def adapt(evidence: Evidence) -> None:
    head = evidence.head
    head.bias += head.weight @ (evidence.calibration.centre - evidence.features.mean(0))
    evidence.head = head
