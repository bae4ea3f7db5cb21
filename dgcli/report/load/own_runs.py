"""Reads dgcli's run folders for a report."""

import math
from functools import cache
from typing import Any

from dgcli.algorithms import registry
from dgcli.config import presets
from dgcli.report.load.entries import METRICS, Data, Entry, Setup, Step, fixed_sources
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import RUN_FORMAT, Failure, Result, RunRecord

_WEAK = "A run misses a class, or is little better than the majority baseline. `dgcli evaluate RUN` shows how."


def read_run(run: RunFolder, selection: str) -> Entry:
    """Returns a run's entry. Its log is read only if the selection rule needs it."""
    try:
        # Not `run.record`, whose cache would hold the class names of every run in a sweep.
        record = RUN_FORMAT.read(run.record_file)
        entry = _unfinished_entry(run, record, selection)
        result = run.result()
        if result is not None:
            _add_result(entry, result)
        if entry.status == "done" and selection != "training-domain":
            entry.steps = read_steps(run)
    except (KeyError, TypeError) as error:
        raise RUN_FORMAT.format.damaged(run.path, f"a value is missing or of the wrong type: {error}") from None
    return entry


def read_steps(run: RunFolder) -> list[Step]:
    """Returns the evaluations in a run's log."""
    return [
        Step(line.step, line.validation_score, test=line.test, holdout=line.test_holdout, loss=line.validation_loss)
        for line in run.log()
    ]


def _unfinished_entry(run: RunFolder, record: RunRecord, selection: str) -> Entry:
    # A user's own split gets a row, except under leave-one-out, which can only use it as a pair.
    could_be_pair = len(record.targets) == 2 and not record.request.sources
    pair = record.purpose == "leave-one-out" or (could_be_pair and selection == "leave-one-out")
    is_for_a_site = record.adapted and not record.adapted.files.are_the_target  # and so has no test
    entry = Entry(
        path=run.path,
        setup=_setup(record, pair),
        targets=() if is_for_a_site else tuple(record.targets),
        trial=record.trial,
        draw=record.draw,
        seed=record.seed,
        hparams=record.hparams,
        command=record.command,
        pair=pair,
        adapted=record.adapted is not None,
        run=run,
    )
    if record.model_search:  # each target has a search of its own, and they share a row
        backbone = record.model_search.chosen.backbone
        entry.searched_backbone = backbone if record.settings["frozen"] else f"{backbone} (fine-tuned)"
    elif record.settings["pretrained"] and record.weights["name"] != "tiny-cnn":  # which is always random
        entry.pretrained_digest = record.weights["digest"]
    return entry


def _setup(record: RunRecord, pair: bool) -> Setup:
    dataset = record.dataset
    data = Data(
        name=dataset["name"],
        kind=dataset["kind"],
        protocol=dataset["protocol"],
        variant=dataset["variant"],
        fingerprint=dataset["fingerprint"],
        domains=tuple(dataset["domains"]),
    )
    # On WILDS these follow from the epochs and the batch size, which a draw may change.
    derived = set() if data.rules.batch_per_source else {"steps", "eval_every"} - record.overrides.keys()
    return Setup(
        data=data,
        algorithm=record.algorithm,
        algorithm_label=record.algorithm_label,
        preset=record.preset,
        settings={name: value for name, value in record.before_search().settings.items() if name not in derived},
        overrides=record.overrides,
        transductive=record.transductive,
        saw_target=record.saw_target,
        sources=fixed_sources(data, tuple(record.sources), tuple(record.targets), pair),
        code=record.code,
        set_by_method=_set_by_methods(record.algorithm, record.preset).difference(record.overrides),
    )


@cache
def _set_by_methods(algorithm: str, preset: str) -> frozenset[str]:
    """Returns the names that have a value from the methods' defaults, or from the preset's sections for them."""
    installed = registry.algorithms()
    sections = presets.extended(preset, None) if preset in presets.presets() else []
    names: set[str] = set()
    for method in registry.split(algorithm):
        names.update(installed[method].defaults if method in installed else ())
        for section in sections:
            names.update(section.get("algorithms", {}).get(method, ()))
    if "model_search" in names:
        names.add("frozen")  # which the search would have chosen
    return frozenset(names)


def _add_result(entry: Entry, result: Result | Failure) -> None:
    entry.status = "failed"
    if result.status != "done":
        entry.error = result.error
    elif not math.isfinite(result.validation_score):
        entry.error = "its validation score is not a number"
    elif set(entry.targets) - set(result.test):
        entry.error = f"it has no test score. {' '.join(result.warnings)}"
    else:
        entry.status = "done"
        entry.collapsed = result.collapsed
        # Each weakness has its own figures, so a sweep's would bury its table in notes.
        entry.warnings = [warning for warning in result.warnings if warning not in result.weaknesses]
        entry.selected_step = result.selected_step
        entry.validation = result.validation_score
        if result.final_average:
            entry.average_holdout = result.test_holdout
        if result.selection_metric == "balanced_accuracy":
            entry.is_balanced = True
            entry.warnings += [_WEAK] if result.weaknesses else []
        metrics = {*entry.setup.data.metrics, *METRICS}
        for target in entry.targets:
            scores: dict[str, Any] = dict(result.test[target])
            entry.test[target] = {name: scores[name] for name in metrics if name in scores}
