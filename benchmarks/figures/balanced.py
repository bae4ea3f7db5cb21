"""Balanced accuracy on unseen domains. Beside a frozen run stands a class-balanced logistic regression."""

from collections import defaultdict

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.preprocessing import normalize

from benchmarks.figures.targets import Target
from dgcli.dataset.splits import joined

_RESAMPLES = 2000


def stored_counts(scores):
    """For each class that is present: its images that were found, and all its images."""
    counts = defaultdict(lambda: [0, 0])
    for label, predicted, count in scores["confusion"]:
        counts[label][0] += count * (label == predicted)
        counts[label][1] += count
    return np.array(list(counts.values()))


def probe_counts(target):
    """The same for the regression, on features at unit length, with C chosen on source validation."""
    parts = joined(target.splits.train), joined(target.splits.validation), target.test.indices
    inputs = target.model.network_inputs(target.dataset, np.concatenate(parts))
    labels = np.asarray(target.dataset.samples.label)
    train, validation, test = ((normalize(inputs.load(rows).cpu().numpy()), labels[rows]) for rows in parts)
    probes = (LogisticRegression(C=c, max_iter=1000, class_weight="balanced").fit(*train) for c in (1, 10, 100, 1000))
    best = max(probes, key=lambda probe: balanced_accuracy_score(validation[1], probe.predict(validation[0])))
    matrix = confusion_matrix(test[1], best.predict(test[0]))
    return np.column_stack([matrix.diagonal(), matrix.sum(1)])[matrix.any(1)]


def shown(counts_by_target):
    """The mean over the targets, with a 95% interval from resampling each class's images."""
    rng = np.random.default_rng(0)
    means = []
    resampled = []
    for counts in counts_by_target:
        found, sizes = counts.T
        means.append(np.mean(found / sizes))
        resampled.append((rng.binomial(sizes, found / sizes, (_RESAMPLES, len(sizes))) / sizes).mean(1))
    low, high = 100 * np.quantile(np.mean(resampled, 0), [0.025, 0.975])
    return f"{100 * np.mean(means):.1f} ({low:.1f} to {high:.1f})"


def measure(runs):
    rows = defaultdict(dict)
    for run in runs:
        record = run.record
        if record.trial == 0:
            (name,) = record.targets
            recipe = " ".join([record.label, record.preset, *(f"{k}={v}" for k, v in record.overrides.items())])
            rows[record.dataset["name"], recipe][name] = stored_counts(run.result().test[name])
            if record.settings["frozen"]:
                baseline = f"Logistic regression on the features of {recipe}"
                rows[record.dataset["name"], baseline][name] = probe_counts(Target(run))
    yield "Dataset", "Run", "By target", "Mean"
    for (dataset, recipe), counts in rows.items():
        by_target = "; ".join(f"{name} {shown([one])}" for name, one in counts.items())
        yield dataset, recipe, by_target, shown(counts.values())
