"""`adapt` on half of each run's target, scored by balanced accuracy on the other half, over many halvings."""

import copy
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from dgcli.adaptation.evidence import Evidence
from dgcli.adaptation.methods import auto, centring
from dgcli.adaptation.site import UNLABELLED, target_site
from dgcli.auto.sample import rank_within
from dgcli.inference.calibration import Calibration
from dgcli.inference.loading import load_model
from dgcli.inference.metrics import class_scores

_HALVINGS = 20
_LABELS_PER_CLASS = 5


def mostly_one_class(rows, labels, label):
    """The rows of one class, and a ninth as many others."""
    common = rows[labels[rows] == label]
    return np.append(common, rows[labels[rows] != label][: round(len(common) / 9)])


def one_halving(whole, labels, number):
    given, scored = np.array_split(np.random.default_rng(number).permutation(len(labels)), 2)
    is_labelled = rank_within(labels[given]) < _LABELS_PER_CLASS
    original = whole.head

    def score(predicted):
        return class_scores(labels[scored], np.asarray(predicted), whole.model.classes)["balanced_accuracy"]

    def adapted(method, rows, with_labels=False):
        evidence = copy.copy(whole)
        known = np.where(is_labelled, labels[rows], UNLABELLED) if with_labels else np.full(len(rows), UNLABELLED)
        evidence.site = replace(whole.site.subset(rows), labels=known)
        evidence.features = whole.features[rows]
        method.adapt(evidence)
        result = score(whole.logits[scored].argmax(1))
        whole.head = original
        return result

    present = np.unique(labels[given])
    skewed = mostly_one_class(given, labels, present[number % len(present)])
    features = normalize(whole.features - whole.features[given[is_labelled]].mean(0))
    regression = LogisticRegression(C=100, max_iter=1000).fit(features[given[is_labelled]], labels[given[is_labelled]])
    return {
        "Unadapted": score(whole.logits[scored].argmax(1)),
        "Unlabelled": adapted(auto, given),
        "Centring": adapted(centring, given),
        "90% one class": adapted(auto, skewed),
        "Centring on those": adapted(centring, skewed),
        "20 images": adapted(auto, given[:20]),
        "5 labels a class": adapted(auto, given, with_labels=True),
        "Regression on those": score(regression.predict(features[scored])),
    }


def measure(runs):
    header = None
    for run in runs:
        if run.record.trial or run.record.adapted:
            continue
        model = load_model(run)
        site = target_site(run)
        labels = np.asarray(site.dataset.samples.label)[site.rows]
        whole = Evidence(run, model, Calibration.of(run, model), site)
        halvings = [one_halving(whole, labels, number) for number in range(_HALVINGS)]
        if header is None:
            header = list(halvings[0])
            yield "Target", *header
        means = [100 * np.mean([halving[column] for halving in halvings]) for column in header]
        yield f"{site.dataset.name}: {run.record.targets[0]}", *(f"{mean:.1f}" for mean in means)
