"""Each method's accuracy on unseen domains, beside each variant of ERM and, if frozen, logistic regression."""

from collections import defaultdict

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from benchmarks.figures.intervals import by_domain, differences, shown
from benchmarks.figures.targets import Target
from dgcli.dataset.splits import joined

PROBE = "Logistic regression"


def linear_probe(target):
    """On features at unit length, with C chosen on source validation."""
    parts = joined(target.splits.train), joined(target.splits.validation), target.test.indices
    inputs = target.model.network_inputs(target.dataset, np.concatenate(parts))
    labels = np.asarray(target.dataset.samples.label)
    train, validation, test = ((normalize(inputs.load(rows).cpu().numpy()), labels[rows]) for rows in parts)
    probes = (LogisticRegression(C=strength, max_iter=1000).fit(*train) for strength in (1, 10, 100, 1000))
    return max(probes, key=lambda probe: probe.score(*validation)).predict(test[0]) == test[1]


def row_name(record):
    """The method, with any hyper-parameters that were set by hand."""
    return " ".join([record.label, *(f"{k}={v}" for k, v in record.overrides.items() if k in record.hparams)])


def gap(scores, baseline):
    """The paired difference, on the domains that `scores` has."""
    domains = by_domain(scores)
    return shown(differences(scores, [score for score in baseline if score.domain in domains]), "+.1f")


def measure(runs):
    rows = defaultdict(list)
    for run in runs:
        target = Target(run)
        rows[row_name(run.record)] += target.scores(target.test.predicted.numpy() == target.test.labels)
        if run.record.algorithm == "erm" and target.model.extractor:
            rows[PROBE] += target.scores(linear_probe(target))
    domains = list(by_domain(rows["ERM"]))
    baselines = [name for name in rows if name.split()[0] == "ERM"]
    yield "Method", *domains, "Average", *(f"Against {name}" for name in baselines)
    for name, scores in rows.items():
        cells = by_domain(scores)
        gaps = ["" if name == other else gap(scores, rows[other]) for other in baselines]
        yield name, *(cells.get(domain, "") for domain in domains), shown(scores), *gaps
