"""Ending a run: the model is saved and calibrated, and the target is scored, once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.messages import counted, first_few
from dgcli.dataset.fingerprint import watch_for_edits
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Parts, Splits, joined
from dgcli.inference.calibration import Calibration
from dgcli.inference.evaluate import mean_of, score_parts, write_leaderboard_files
from dgcli.inference.metrics import class_scores
from dgcli.models.model import Model
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import Result
from dgcli.runs.seen import write_seen
from dgcli.training.new_source import estimate_for_new_source
from dgcli.training.trainer import Selection, Trainer
from dgcli.training.validation import Validator
from dgcli.training.verdicts import find_weaknesses


def finalize_training(run: RunFolder, trainer: Trainer, selection: Selection, warnings: Sequence[str]) -> Result:
    """Calls `finalize` for a trainer that has been fitted, and adds how it was trained to the result."""
    details: dict[str, object] = {
        "devices": trainer.group.size,
        "micro_batch_size": trainer.learner.sharding.micro_batch_size,
    }
    trainer.leave_group()
    result = finalize(
        run, trainer.model, selection, trainer.validator, trainer.splits, seconds=trainer.elapsed(), warnings=warnings
    )
    estimate = estimate_for_new_source(trainer)
    if estimate:
        details["new_source"] = estimate
    return result.model_copy(update=details)


def finalize(
    run: RunFolder,
    model: Model,
    selection: Selection,
    validator: Validator,
    splits: Splits,
    *,
    seconds: float,
    warnings: Sequence[str],
) -> Result:
    """Saves the model and its calibration in the run, and scores the target. The caller writes the result.

    `warnings` are those that the user has been shown already.
    """
    dataset = validator.dataset
    network = model.network
    model.save(run.path)
    balanced = validator.metric == "balanced_accuracy"
    calibration = Calibration.measure(network, validator.inputs, dataset, splits, balanced=balanced)
    calibration.write(run)
    test, predicted = score_parts(model, validator.inputs, dataset, splits.test)
    test_holdout = {}
    if selection.final_average and run.record.request.track_target:
        test_holdout = validator.accuracies(network, splits.test_holdout)
    write_leaderboard_files(run, dataset, predicted)

    accuracy = float(np.mean(list(selection.validation.validation.values())))
    collapsed = validator.is_at_chance(selection.validation, splits.validation)
    new_warnings = list(selection.warnings)
    weaknesses: list[str] = []
    if collapsed:
        new_warnings.append(f"Validation accuracy stayed at chance ({accuracy:.1%}). Try another lr, or more --steps.")
    elif calibration.labels is not None and calibration.predicted is not None:
        on_sources = class_scores(calibration.labels.numpy(), calibration.predicted.numpy(), dataset.classes)
        weaknesses += find_weaknesses("the sources' validation images", on_sources, dataset.classes)
    for name, scores in test.items():
        weaknesses += find_weaknesses(name, scores, dataset.classes)
    new_warnings += weaknesses
    for warning in new_warnings:
        warn(warning)
    return Result(
        status="done",
        selected_step=selection.step,
        validation_accuracy=accuracy,
        validation_score=selection.validation.validation_score,
        test_accuracy=mean_of(test, "accuracy"),
        test_balanced_accuracy=mean_of(test, "balanced_accuracy"),
        majority_baseline=mean_of(test, "majority_baseline"),
        test=test,
        selection_metric=validator.metric,
        collapsed=collapsed,
        seconds=seconds,
        warnings=[*warnings, *new_warnings],
        weaknesses=weaknesses,
        final_average=selection.final_average,
        test_holdout=test_holdout,
    )


@contextmanager
def reading_images(run: RunFolder, dataset: Dataset, splits: Splits) -> Iterator[None]:
    """Wraps all work that a result rests on. It records the images that the run sees, and refuses edits meanwhile."""
    edited_paths = watch_for_edits(dataset)
    write_seen(run, dataset, splits)
    yield
    edited = set(edited_paths())
    if not edited:
        return

    def edited_among(*parts: Parts) -> list[str]:
        paths = (dataset.samples.path[row] for row in joined(*parts))
        return [path for path in paths if path in edited]

    seen = edited_among(splits.train, splits.validation)
    tested = edited_among(splits.test, splits.test_holdout)
    if seen or (tested and run.record.request.track_target):  # the weights or the log may rest on them
        run.drop_checkpoints()
    if seen or tested:
        raise UserError(
            f"{counted(len(seen + tested), 'image')} of {dataset.name} changed while {run.path} ran "
            f"({first_few(seen + tested)}), so it has no result. Undo the change or prepare the dataset again, then "
            "run the same command."
        )
