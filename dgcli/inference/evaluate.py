"""Scoring a saved model by domain and class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from builders.base.errors import UserError
from builders.base.files import write_text
from builders.base.names import choose, find
from builders.base.progress import progress, warn
from builders.manifest import Dataset
from dgcli.data.loader import Inputs
from dgcli.data.splits import Parts, Splits, joined
from dgcli.inference.metrics import accuracy_by, split_scores
from dgcli.inference.model import TrainedModel
from dgcli.inference.outputs import predict_all
from dgcli.models.network import Network
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import Run

_WILDS_SPLITS = ("test", "val", "id_test", "id_val")


def score_parts(
    network: Network, inputs: Inputs, dataset: Dataset, parts: Parts, labels: np.ndarray | None = None
) -> tuple[dict[str, dict[str, Any]], dict[str, np.ndarray]]:
    """The scores and the predictions of each part. `labels` replaces the dataset's own numbering."""
    labels = np.asarray(dataset.samples.label) if labels is None else labels
    domains = np.asarray(dataset.samples.domain)
    with progress("Scoring", len(joined(parts))) as meter:
        predicted = {
            n: predict_all(network, inputs, i, labels, domains, meter=meter).predicted for n, i in parts.items()
        }
    return {n: split_scores(dataset, i, labels[i], predicted[n]) for n, i in parts.items()}, predicted


def mean_of(scores: dict[str, dict[str, Any]], key: str) -> float | None:
    return sum(part[key] for part in scores.values()) / len(scores) if scores else None


def write_leaderboard_files(run: Run, dataset: Dataset, predicted: dict[str, np.ndarray]) -> list[Path]:
    """One predicted class a line, in the order of WILDS's metadata, under the name that its leaderboard expects."""
    if dataset.provenance.get("skipped"):
        warn(f"{dataset.name} was prepared without some images, so the leaderboard will refuse these predictions.")
    files = []
    for split, classes in predicted.items():
        name = f"{dataset.kind}_split:{split}_seed:{run.record['trial']}_epoch:best_pred.csv"
        # Windows allows no colon in a file name.
        files.append(run.path / "predictions" / (name.replace(":", "-") if run.path.absolute().drive else name))
        write_text(files[-1], "".join(f"{label}\n" for label in classes.tolist()))
    return files


def evaluate(
    run: Run, *, dataset: str | None = None, domains: Sequence[str] = (), device: str = "auto"
) -> dict[str, Any]:
    model = TrainedModel(run, device)
    other = open_dataset(dataset) if dataset else None
    if other is None or other.fingerprint == run.record["dataset"]["fingerprint"]:
        data, splits = model.own_data(other)
        parts, kinds = _own_parts(data, splits, domains)
    else:
        data = other
        names = [choose(name, data.domains, f"domain of {data.name}") for name in domains] or data.domains
        parts, kinds = {name: _whole_domain(data, name) for name in names}, dict.fromkeys(names, "all")
    labels = _model_labels(data, model.card.classes)
    scores, predicted = score_parts(model.network, model.dataset_inputs(data, joined(parts)), data, parts, labels)
    for name, indices in parts.items():
        by_class = accuracy_by(labels[indices], labels[indices] == predicted[name])
        scores[name] |= {"split": kinds[name], "classes": {model.card.classes[int(c)]: a for c, a in by_class.items()}}
    files = write_leaderboard_files(run, data, predicted) if data.protocol == "wilds" and data is not other else []
    tested = {name: part for name, part in scores.items() if kinds[name] != "validation"}
    return {
        "run": str(run.path),
        "dataset": data.name,
        "test_accuracy": mean_of(tested, "accuracy"),
        "balanced_accuracy": mean_of(tested, "balanced_accuracy"),
        "macro_f1": mean_of(tested, "macro_f1"),
        "transductive": run.record["transductive"],
        "domains": scores,
        "prediction_files": [str(file) for file in files],
    }


def _own_parts(dataset: Dataset, splits: Splits, wanted: Sequence[str]) -> tuple[Parts, dict[str, str]]:
    """Only images that the run never trained on: test images where there are any, else a source's validation part."""
    if dataset.protocol == "wilds":
        split = np.asarray(dataset.samples.split)
        tests = {name: np.flatnonzero(split == name) for name in _WILDS_SPLITS if name in split}
        kinds = {name: "test" if "test" in name else "validation" for name in tests}
        default = list(splits.test)
    else:
        kept_apart = {name: _test_rows(dataset, name) for name in splits.train}
        kept_apart = {name: rows for name, rows in kept_apart.items() if len(rows)}
        unused = [name for name in dataset.domains if name not in splits.train and name not in splits.test]
        others = {name: _whole_domain(dataset, name) for name in unused}
        tests = {**splits.validation, **kept_apart, **others, **splits.test}
        kinds = {n: "validation" if n in splits.validation and n not in kept_apart else "test" for n in tests}
        default = list(splits.test or kept_apart or splits.validation)
    names = [choose(name, tests, f"domain of {dataset.name}") for name in wanted] or default
    return {name: tests[name] for name in names}, kinds


def _test_rows(dataset: Dataset, domain: str) -> np.ndarray:
    rows = np.flatnonzero(np.asarray(dataset.samples.domain) == dataset.domains.index(domain))
    return rows[np.asarray(dataset.samples.split)[rows] == "test"] if dataset.samples.split else rows[:0]


def _whole_domain(dataset: Dataset, domain: str) -> np.ndarray:
    """Its test images if it sets some apart, and otherwise all."""
    rows = _test_rows(dataset, domain)
    return rows if len(rows) else np.flatnonzero(np.asarray(dataset.samples.domain) == dataset.domains.index(domain))


def _model_labels(dataset: Dataset, classes: list[str]) -> np.ndarray:
    if dataset.classes == classes:
        return np.asarray(dataset.samples.label)
    matches = {name: find(name, classes) for name in dataset.classes}
    if unknown := [name for name, match in matches.items() if match is None]:
        raise UserError(
            f"{dataset.name} has classes that the model does not know: {', '.join(unknown[:10])}. "
            f"The model's classes are {', '.join(classes[:20])}. Rename or remove those, and prepare it again."
        )
    return np.array([classes.index(match or "") for match in matches.values()])[dataset.samples.label]
