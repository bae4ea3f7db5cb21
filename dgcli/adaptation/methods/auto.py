"""The default: the two steps below, each taken only if the site's own images speak for it.

1. Raise the classes that the model hardly ever gives there. It needs no labels.
2. Fit the head to the site's labels.
"""

from dataclasses import dataclass

from torch import Tensor

from dgcli.adaptation.evidence import Evidence
from dgcli.adaptation.methods import class_floor, labelled_head
from dgcli.core.messages import first_few
from dgcli.data.neighbours import centred, nearest
from dgcli.inference.metrics import class_scores

_NEIGHBOURS = 3
_SETTLED_AGREEMENT = 0.9
"""Above this, the model's classes already follow the site's own clusters."""
_FEWEST_CHANGES = 10
"""Fewer answers can raise the agreement by chance, and then justify a bias that ruins the other classes."""


@dataclass(frozen=True)
class Choice:
    """What was done and why.

    Attributes:
        method: The steps that were taken, joined by `+`, or `none`.
        held_out_logits: For each labelled image, the logits of a model that did not learn its label.
    """

    method: str
    reason: str
    held_out_logits: Tensor | None = None


def adapt(evidence: Evidence) -> Choice:
    choice = _raise_rare_classes(evidence)
    if not evidence.site.is_labelled.any():
        return choice
    return _fit_to_labels(evidence, choice)


def _raise_rare_classes(evidence: Evidence) -> Choice:
    """A class can be rare among the answers because it is rare at the site. Raising it then splits a cluster."""
    head = evidence.head
    offsets = class_floor.offsets(evidence)
    before = evidence.logits.argmax(1)
    after = (evidence.logits + offsets).argmax(1)
    features = centred(evidence.features, evidence.features.mean(0))
    neighbours = nearest(features, features, _NEIGHBOURS + 1)[1][:, 1:]
    agreement = _neighbour_agreement(before, neighbours)
    if agreement > _SETTLED_AGREEMENT:
        return Choice("none", "The model's classes already follow the clusters of the site's images.")
    changed = after[before != after]
    if len(changed) == 0:
        return Choice("none", "No class is given so rarely that the model is likely to be missing it.")
    if len(changed) < _FEWEST_CHANGES:
        return Choice("none", "Some classes are rarely given, but too few images show whether the model misses them.")
    if _neighbour_agreement(after, neighbours) <= agreement:
        return Choice("none", "Some classes are rarely given, but raising them would part images that look alike.")
    head.bias += offsets
    evidence.head = head
    raised = first_few([evidence.model.classes[label] for label in changed.unique().tolist()])
    return Choice("class-floor", f"Raising {raised} gives images that look alike the same answer more often.")


def _neighbour_agreement(answers: Tensor, neighbours: Tensor) -> float:
    """Returns Cohen's kappa between each image's answer and its neighbours'. One answer for all scores 0."""
    chance = (answers.bincount() / len(answers)).square().sum().item()
    agreeing = (answers[neighbours] == answers[:, None]).float().mean().item()
    return (agreeing - chance) / max(1 - chance, 1e-3)


def _fit_to_labels(evidence: Evidence, so_far: Choice) -> Choice:
    labels = evidence.site.labels[evidence.site.is_labelled]

    def score(logits: Tensor) -> float:
        return class_scores(labels, logits.argmax(1).numpy(), evidence.model.classes)["balanced_accuracy"]

    fitter = labelled_head.Fitter(evidence)
    unfitted = evidence.logits[evidence.site.is_labelled]
    cross_validated = fitter.cross_validated_logits()
    figures = f"{score(cross_validated):.0%} of those that it leaves out, against {score(unfitted):.0%} without it"
    if score(cross_validated) <= score(unfitted):
        return Choice(so_far.method, f"{so_far.reason} Fitting the head to the labels gets {figures}.", unfitted)
    evidence.head = fitter.fit()
    reason = f"Fitting the head to the labels gets {figures}."
    if so_far.method == "none":
        return Choice("labelled-head", reason, cross_validated)
    return Choice(f"{so_far.method}+labelled-head", f"{so_far.reason} {reason}", cross_validated)
