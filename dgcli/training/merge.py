"""`dgcli merge`: one model from several runs, by averaging their weights (DiWA) or their outputs (EoA)."""

import copy
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from builders.base.errors import UserError
from builders.base.files import digest_of, file_digest
from builders.base.names import choose, slug
from builders.base.places import runs_dir
from builders.base.progress import say
from dgcli.data.loader import Inputs
from dgcli.data.sampling import DomainSampler
from dgcli.data.seeds import generator
from dgcli.data.splits import Splits, joined
from dgcli.inference.model import TrainedModel
from dgcli.models.network import Network, SideBySide
from dgcli.runs.folder import RUN_FORMAT, Run
from dgcli.training.results import conclude, outcome
from dgcli.training.validation import Validator

LABELS = {"diwa": "DiWA", "diwa-restricted": "DiWA-restricted", "eoa": "EoA"}

_STATISTICS_BATCHES = 100
_SHARED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "dataset": lambda record: record["dataset"]["fingerprint"][:12],
    "sources": lambda record: record["sources"],
    "targets": lambda record: record["targets"],
    # Another trial's model has trained on this one's validation images.
    "trial": lambda record: record["trial"],
    "holdout_fraction": lambda record: record["settings"]["holdout_fraction"],
    "backbone": lambda record: record["settings"]["backbone"],
    "precision": lambda record: record["settings"]["precision"],
}


def merge(
    runs: Sequence[Run], *, method: str = "diwa", out: Path | None = None, device: str = "auto"
) -> dict[str, Any]:
    method = choose(method, LABELS, "way to merge")
    runs = list({run.path.resolve(): run for run in runs}.values())
    if len(runs) < 2:
        raise UserError("Merging needs at least two runs. Give their folders, or a folder that holds them.")
    started = time.monotonic()
    _check_records(runs, same_start=method != "eoa")
    first = TrainedModel(runs[0], device)
    members = sorted(file_digest(run.model_file) for run in runs if run.model_file.exists())
    mark = digest_of([method, members])
    merged = Run(out or runs_dir() / f"{slug(first.run.record['dataset']['name'])}-{method}-{mark[:6]}")
    with merged.claimed():
        if merged.record_file.exists() and merged.record.get("merged", {}).get("digest") != mark:
            raise UserError(f"{merged.path} holds another run. Choose another --out.")
        if merged.result() is None:
            dataset, splits = first.own_data()
            inputs = first.dataset_inputs(dataset, joined(splits.validation, splits.test))
            validator = Validator(dataset, inputs)
            if method == "eoa":
                network, kept = _ensemble([_network_like(first, run) for run in runs]), list(runs)
            else:
                network, kept = _soup(first, runs, validator, splits, restricted=method == "diwa-restricted")
            say(f"Merged {len(kept)} of {len(runs)} runs into {merged.path}")
            RUN_FORMAT.write(merged.record_file, _record(runs, kept, method, mark))
            if first.backbone:
                first.backbone.share(merged.backbone_file)
            selected = {"step": None, **validator.validate(network, splits.validation)}
            conclude(merged, network, first.card, validator, splits, selected, time.monotonic() - started)
    return {**outcome(merged), "members": merged.record["merged"]["kept"]}


def _check_records(runs: Sequence[Run], *, same_start: bool) -> None:
    first = runs[0]
    for run in runs[1:]:
        for name, value_of in _SHARED.items():
            if value_of(run.record) != value_of(first.record):
                raise UserError(
                    f"{first.path} and {run.path} differ in {name}: {value_of(first.record)} and "
                    f"{value_of(run.record)}. Merge runs that share it."
                )
        if same_start and run.record["weights"] != first.record["weights"]:
            raise UserError(
                f"{first.path} and {run.path} did not start from the same weights, so their mean would be "
                "meaningless. Train them with --set init_seed=0, or use --method eoa."
            )


def _network_like(first: TrainedModel, run: Run) -> Network:
    model = TrainedModel(run, str(first.device))
    ours, theirs = (
        (replace(m.card.architecture, dropout=0), m.card.preprocessing, m.backbone and m.backbone.digest)
        for m in (first, model)
    )
    if ours != theirs:
        raise UserError(
            f"{first.run.path} and {run.path} have different networks or input sizes, and cannot be merged."
        )
    return model.network


def _soup(
    first: TrainedModel, runs: Sequence[Run], validator: Validator, splits: Splits, *, restricted: bool
) -> tuple[Network, list[Run]]:
    """One model is in memory at a time, beside the mean so far."""
    pooled = {"all": joined(splits.validation)}
    mean, accuracy, kept = None, 0.0, []
    for run in sorted(runs, key=lambda run: -(run.result() or {}).get("validation_score", 0)):
        candidate = _network_like(first, run)
        if mean is not None:
            _fold_in(mean, len(kept), candidate)
        if restricted:
            _refresh_statistics(candidate, validator.inputs, splits)
            if (reached := validator.accuracies(candidate, pooled)["all"]) < accuracy:
                continue
            accuracy = reached
        mean = candidate
        kept.append(run)
    assert mean is not None
    if not restricted:
        _refresh_statistics(mean, validator.inputs, splits)
    return mean, kept


@torch.no_grad()
def _fold_in(mean: Network, count: int, candidate: Network) -> None:
    """Make `candidate` the mean of itself and the `count` networks in `mean`."""
    ours, theirs = mean.explainer, candidate.explainer
    mean = copy.deepcopy(mean)
    if not (ours and theirs and ours.vocabulary == theirs.vocabulary):
        mean.explainer = candidate.explainer = None  # `explain` then fits a new one
    torch._foreach_lerp_(candidate.float_tensors(), mean.float_tensors(), count / (count + 1))


def _refresh_statistics(network: Network, inputs: Inputs, splits: Splits) -> None:
    if network.has_live_batch_norm:
        sampler = DomainSampler([joined(splits.train)], inputs.batch_size, 0)
        steps = range(min(_STATISTICS_BATCHES, len(joined(splits.train)) // inputs.batch_size + 1))
        batches = (inputs.load(sampler(step).indices[0], generator(0, "augment", step)) for step in steps)
        torch.optim.swa_utils.update_bn(batches, network)


@torch.no_grad()
def _ensemble(members: list[Network]) -> Network:
    """The mean of the members' logits is one linear head on all their features, which every command can read."""
    shape = members[0].architecture
    if shape.summary != "none" or shape.context or shape.members > 1:
        raise UserError("--method eoa cannot ensemble MTL, ARM or other ensembles. Use --method diwa.")
    featurizer = SideBySide([member.featurizer for member in members], shape.unit_features)
    network = Network(featurizer, replace(shape, members=len(members), features=shape.features * len(members)))
    network.place(members[0].device, members[0].precision)
    network.classifier.weight.copy_(torch.cat([member.classifier.weight for member in members], 1) / len(members))
    network.classifier.bias.copy_(torch.stack([member.classifier.bias for member in members]).mean(0))
    return network


def _record(runs: Sequence[Run], kept: Sequence[Run], method: str, mark: str) -> dict[str, Any]:
    first = runs[0].record
    names, labels = (
        ", ".join(np.unique([run.record[key] for run in runs])) for key in ("algorithm", "algorithm_label")
    )
    shared = {k: v for k, v in first["overrides"].items() if all(run.record["overrides"].get(k) == v for run in runs)}
    return {
        **first,
        "algorithm": f"{method}({names})",
        "algorithm_label": f"{LABELS[method]}({labels})",
        "draw": 0,
        "overrides": {**shared, "members": len(runs)},  # so that a larger merge gets a row of its own
        "request": {**first["request"], "track_target": False},
        "command": shlex.join(["dgcli", "merge", *(str(run.path) for run in runs), "--method", method]),
        "merged": {"digest": mark, "kept": [str(run.path) for run in kept]},
    }
