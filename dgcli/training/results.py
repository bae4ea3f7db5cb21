"""Ending a run: the target is scored, once, and the model is saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.messages import counted, first_few
from dgcli.dataset.fingerprint import watch_for_edits
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits, joined
from dgcli.inference.calibration import Calibration
from dgcli.inference.evaluate import mean_of, score_parts, write_leaderboard_files
from dgcli.models.network import Network
from dgcli.models.saved import ModelSpec, save_model
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import Result, Validation
from dgcli.runs.seen import write_seen
from dgcli.training.validation import Validator


@dataclass(frozen=True)
class Selection:
    """The model that a run ends with."""

    step: int | None
    validation: Validation
    final_average: bool = False
    warnings: Sequence[str] = ()


def conclude(
    run: RunFolder,
    network: Network,
    spec: ModelSpec,
    validator: Validator,
    splits: Splits,
    selection: Selection,
    seconds: float,
    earlier_warnings: Sequence[str],
) -> Result:
    dataset, validation = validator.dataset, selection.validation
    save_model(run.model_file, network, spec)
    Calibration.measure(network, validator.inputs, dataset, splits).write(run)
    test, predicted = score_parts(network, validator.inputs, dataset, splits.test)
    tracked = selection.final_average and run.record.request.track_target
    holdout = validator.accuracies(network, splits.test_holdout) if tracked else {}
    write_leaderboard_files(run, dataset, predicted)
    accuracy = float(np.mean(list(validation.validation.values())))
    collapsed = validator.is_at_chance(accuracy, splits.validation)
    if collapsed:
        warn(f"Validation accuracy stayed at chance ({100 * accuracy:.1f}%). Try another lr, or more --steps.")
    for warning in selection.warnings:
        warn(warning)
    return Result(
        status="done",
        selected_step=selection.step,
        validation_accuracy=accuracy,
        validation_score=validation.validation_score,
        test_accuracy=mean_of(test, "accuracy"),
        test=test,
        collapsed=collapsed,
        seconds=seconds,
        warnings=[*earlier_warnings, *selection.warnings],
        final_average=selection.final_average,
        test_holdout=holdout,
    )


@contextmanager
def reading_images(run: RunFolder, dataset: Dataset, splits: Splits) -> Iterator[None]:
    """Around all work that a result rests on. It notes what the run sees, and refuses images that change meanwhile."""
    edits = watch_for_edits(dataset)
    write_seen(run, dataset, splits)
    yield
    changed = set(edits())
    seen, tested = (
        [path for row in joined(*parts) if (path := dataset.samples.path[row]) in changed] if changed else []
        for parts in ((splits.train, splits.validation), (splits.test, splits.test_holdout))
    )
    if seen or (tested and run.record.request.track_target):  # the weights or the log may rest on them
        run.drop_checkpoints()
    if seen or tested:
        raise UserError(
            f"{counted(len(seen + tested), 'image')} of {dataset.name} changed while {run.path} ran "
            f"({first_few(seen + tested)}), so it has no result. Undo the change or prepare the dataset again, then "
            "run the same command."
        )
