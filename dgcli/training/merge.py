"""`dgcli merge`: makes one model from several runs, by averaging their weights (DiWA) or their logits (EoA)."""

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dgcli.core.devices import restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.files import digest_of, file_digest
from dgcli.core.log import say
from dgcli.core.names import choose, slug
from dgcli.core.paths import StrPath, as_paths, runs_dir
from dgcli.core.seeds import seeded_rng
from dgcli.core.shell import shell_command
from dgcli.data.loader import Inputs
from dgcli.data.sampling import DomainSampler
from dgcli.dataset.splits import Splits, joined
from dgcli.inference.loading import load_model
from dgcli.models.model import Model
from dgcli.models.network import Ensemble, Network
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder, find_run, runs_under
from dgcli.runs.public import TrainResult, train_result
from dgcli.runs.records import RESULT_FORMAT, RUN_FORMAT, Merged, Result, RunRecord
from dgcli.runs.seen import read_seen
from dgcli.training.results import finalize, reading_images
from dgcli.training.trainer import Selection, with_validation_images
from dgcli.training.validation import Validator

LABELS = {"diwa": "DiWA", "diwa-restricted": "DiWA-restricted", "eoa": "EoA"}

_STATISTICS_BATCHES = 100
_MUST_MATCH: dict[str, Callable[[RunRecord], object]] = {
    "dataset": lambda record: record.dataset["fingerprint"][:12],
    "sources": lambda record: record.sources,
    "targets": lambda record: record.targets,
    # Another trial's model has trained on this one's validation images.
    "trial": lambda record: record.trial,
    "holdout_fraction": lambda record: record.settings["holdout_fraction"],
    "selection_metric": lambda record: record.settings["selection_metric"],
    "split": lambda record: record.settings["split"],
    "backbone": lambda record: (
        record.model_search.chosen.backbone if record.model_search else record.settings["backbone"]
    ),
    "precision": lambda record: record.settings["precision"],
}


@restoring_torch_state()
def merge(
    runs: StrPath | Iterable[StrPath], *, method: str = "diwa", out: StrPath | None = None, device: str = "auto"
) -> TrainResult:
    """Makes one model from several runs, or from all the runs in a folder. Returns what `--json` prints."""
    members = _find_runs(as_paths(runs))
    method = choose(method, LABELS, "way to merge")
    if len(members) < 2:
        raise UserError("Merging needs at least two runs. Give their folders, or a folder that holds them.")
    started = time.monotonic()
    _check_records(members, same_start=method != "eoa")
    model = load_model(members[0], device)
    model_digests = sorted(file_digest(run.model_file) for run in members if run.model_file.exists())
    digest = digest_of([method, model_digests])
    default_name = f"{slug(members[0].record.dataset['name'])}-{method}-{digest[:6]}"
    merged = RunFolder(Path(out) if out else runs_dir() / default_name)
    with merged.claimed():
        if merged.record_file.exists() and not (merged.record.merged and merged.record.merged["digest"] == digest):
            raise UserError(f"{merged.path} holds another run. Choose another --out.")
        if merged.result() is None:
            _write_merged_run(merged, model, members, method=method, digest=digest, started=started)
    assert merged.record.merged
    return {**train_result(merged), "members": merged.record.merged["kept"]}


def _find_runs(paths: list[Path]) -> list[RunFolder]:
    """Returns the runs at or under the paths, each once. A merged or adapted run counts only if it is named itself."""
    runs = {}
    for path in paths:
        inside = [run for run in runs_under(path) if run.path == path or not (run.record.merged or run.record.adapted)]
        for run in inside or [find_run(path)]:
            runs[run.path.resolve()] = run
    return list(runs.values())


def _write_merged_run(
    merged: RunFolder, model: Model, runs: list[RunFolder], *, method: str, digest: str, started: float
) -> None:
    """Merges, scores and saves. `model` is the first run's, and its network is replaced by the merged one."""
    dataset = dataset_of(runs[0])
    splits = splits_of(runs[0], dataset)
    inputs = model.network_inputs(dataset, joined(splits.train, splits.validation, splits.test))
    validator = Validator(dataset, inputs, balanced=runs[0].record.settings["selection_metric"] == "balanced_accuracy")
    if method == "eoa":
        network = _ensemble([_load_matching_network(run, model, runs[0]) for run in runs])
        kept = runs
    else:
        network, kept = _average_weights(model, runs, validator, splits, restricted=method == "diwa-restricted")
    say(f"Merged {len(kept)} of {len(runs)} runs into {merged.path}")
    RUN_FORMAT.write(merged.record_file, _merged_record(runs, kept, method, digest))
    warnings = _distinct_warnings(kept)
    near_copies = runs[0].near_copies()
    if near_copies is not None:
        merged.write_near_copies(near_copies)
    trained_on_validation = any(_trained_on_validation(run) for run in kept)
    with reading_images(merged, dataset, with_validation_images(splits) if trained_on_validation else splits):
        selection = Selection(step=None, validation=validator.validate(network, splits.validation))
        seconds = time.monotonic() - started
        model.network = network
        result = finalize(merged, model, selection, validator, splits, seconds=seconds, warnings=warnings)
    RESULT_FORMAT.write(merged.result_file, result)


def _trained_on_validation(run: RunFolder) -> bool:
    trained = read_seen(run, validation=False)
    seen = read_seen(run)
    return trained is not None and seen is not None and len(trained) == len(seen)


def _distinct_warnings(runs: Sequence[RunFolder]) -> list[str]:
    warnings = []
    for run in runs:
        result = run.result()
        if isinstance(result, Result):
            warnings += [warning for warning in result.warnings if warning not in result.weaknesses]
    return list(dict.fromkeys(warnings))


def _validation_score(run: RunFolder) -> float:
    result = run.result()
    return result.validation_score if isinstance(result, Result) else 0.0


def _check_records(runs: Sequence[RunFolder], *, same_start: bool) -> None:
    for run in runs:
        if run.record.adapted:
            raise UserError(f"{run.path} was adapted to a site. Merge the runs first, and then adapt the result.")
    first = runs[0]
    for run in runs[1:]:
        for name, value_of in _MUST_MATCH.items():
            if value_of(run.record) != value_of(first.record):
                raise UserError(
                    f"{first.path} and {run.path} differ in {name}: {value_of(first.record)} and "
                    f"{value_of(run.record)}. Merge runs that share it."
                )
        if not np.array_equal(run.near_copies(), first.near_copies()):  # type: ignore[arg-type]
            raise UserError(f"{first.path} and {run.path} were split by other near copies. Leave one out.")
        if same_start and run.record.weights != first.record.weights:
            raise UserError(
                f"{first.path} and {run.path} did not start from the same weights, so their mean would be "
                "meaningless. Train them with --set init_seed=0, or use --method eoa."
            )


def _load_matching_network(run: RunFolder, first: Model, first_run: RunFolder) -> Network:
    """Loads a run's network, which must differ from the first run's only in its weights and dropout."""

    def structure(model: Model) -> tuple[object, ...]:
        frozen_backbone = model.extractor.digest if model.extractor else None
        return replace(model.architecture, dropout=0), model.preprocessing, frozen_backbone

    model = load_model(run, str(first.device))
    if model.network.own_head is not None:
        raise UserError(f"{run.path} has a predict of its own, and only linear heads can be merged. Leave it out.")
    if structure(model) != structure(first):
        raise UserError(
            f"{first_run.path} and {run.path} have different networks or input sizes, and cannot be merged."
        )
    return model.network


def _average_weights(
    first: Model, runs: Sequence[RunFolder], validator: Validator, splits: Splits, *, restricted: bool
) -> tuple[Network, list[RunFolder]]:
    """Returns the mean network and the runs in it. Runs are loaded one at a time, the best first.

    With `restricted`, a run is left out if it would lower the mean's validation accuracy.
    """
    pooled = {"all": joined(splits.validation)}
    mean = None
    best_accuracy = 0.0
    kept: list[RunFolder] = []
    for run in sorted(runs, key=_validation_score, reverse=True):
        candidate = _load_matching_network(run, first, runs[0])
        if mean is not None:
            _fold_in(mean, len(kept), candidate)
        if restricted:
            _update_batch_norm(candidate, validator.inputs, splits)
            scores = validator.scores(candidate, pooled)["all"]
            accuracy = scores["balanced_accuracy" if validator.metric == "balanced_accuracy" else "accuracy"]
            if accuracy < best_accuracy:
                continue
            best_accuracy = accuracy
        mean = candidate
        kept.append(run)
    assert mean is not None
    if not restricted:
        _update_batch_norm(mean, validator.inputs, splits)
    return mean, kept


@torch.no_grad()
def _fold_in(mean: Network, count: int, candidate: Network) -> None:
    """Makes `candidate` the mean of itself and the `count` networks in `mean`, which is left unchanged."""
    mean = copy.deepcopy(mean)
    if not (mean.explainer and candidate.explainer and mean.explainer.vocabulary == candidate.explainer.vocabulary):
        mean.explainer = candidate.explainer = None  # `explain` then fits a new one
    torch._foreach_lerp_(candidate.float_tensors(), mean.float_tensors(), count / (count + 1))


def _update_batch_norm(network: Network, inputs: Inputs, splits: Splits) -> None:
    """Measures the batch norm statistics on training images, since averaged ones do not fit the averaged weights."""
    if not network.has_live_batch_norm:
        return
    indices = joined(splits.train)
    sampler = DomainSampler([indices], inputs.batch_size, 0)
    steps = min(_STATISTICS_BATCHES, len(indices) // inputs.batch_size + 1)
    batches = (inputs.load(sampler(step).indices[0], seeded_rng(0, "augment", step)) for step in range(steps))
    torch.optim.swa_utils.update_bn(batches, network)


@torch.no_grad()
def _ensemble(members: list[Network]) -> Network:
    """Returns a network for the mean of the members' logits, as one linear head on all their features.

    Every command can therefore treat it as an ordinary model.
    """
    architecture = members[0].architecture
    if architecture.summary != "none" or architecture.context or architecture.members > 1:
        raise UserError("--method eoa cannot ensemble MTL, ARM or other ensembles. Use --method diwa.")
    featurizer = Ensemble([member.featurizer for member in members], architecture.unit_features)
    features = architecture.features * len(members)
    network = Network(featurizer, replace(architecture, members=len(members), features=features))
    network.place(members[0].device, members[0].precision)
    network.classifier.weight.copy_(torch.cat([member.classifier.weight for member in members], 1) / len(members))
    network.classifier.bias.copy_(torch.stack([member.classifier.bias for member in members]).mean(0))
    return network


def _merged_record(runs: Sequence[RunFolder], kept: Sequence[RunFolder], method: str, digest: str) -> RunRecord:
    records = [run.record for run in runs]
    first = records[0]
    algorithms = ", ".join(sorted({record.algorithm for record in records}))
    labels = ", ".join(sorted({record.algorithm_label for record in records}))
    shared = {
        name: value
        for name, value in first.overrides.items()
        if all(record.overrides.get(name) == value for record in records)
    }
    changes = {
        "algorithm": f"{method}({algorithms})",
        "algorithm_label": f"{LABELS[method]}({labels})",
        "draw": 0,
        "purpose": "result",
        "code": {name: code for record in records for name, code in record.code.items()},
        "overrides": {**shared, "members": len(runs)},  # so that a larger merge gets a row of its own
        "request": replace(first.request, track_target=False),
        "command": shell_command(["dgcli", "merge", *(str(run.path) for run in runs), "--method", method]),
        "merged": Merged(digest=digest, kept=[str(run.path) for run in kept]),
    }
    if any(record.saw_target for record in records):
        changes["saw_target"] = True
    return first.model_copy(update=changes)
