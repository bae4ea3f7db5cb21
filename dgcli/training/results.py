"""Ending a run: the target is scored, once, and the model and result are saved."""

import numpy as np

from dgcli.core.log import warn
from dgcli.dataset.splits import Splits
from dgcli.inference.evaluate import mean_of, score_parts, write_leaderboard_files
from dgcli.models.network import Network
from dgcli.models.saved import ModelSpec, save_model
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import RESULT_FORMAT, Result, Validation
from dgcli.training.validation import Validator


def conclude(
    run: RunFolder,
    network: Network,
    spec: ModelSpec,
    validator: Validator,
    splits: Splits,
    step: int | None,
    validation: Validation,
    seconds: float,
) -> None:
    dataset = validator.dataset
    save_model(run.model_file, network, spec)
    test, predicted = score_parts(network, validator.inputs, dataset, splits.test)
    write_leaderboard_files(run, dataset, predicted)
    accuracy = float(np.mean(list(validation.validation.values())))
    collapsed = validator.is_at_chance(accuracy, splits.validation)
    if collapsed:
        warn(f"Validation accuracy stayed at chance ({100 * accuracy:.1f}%). Try another lr, or more --steps.")
    result = Result(
        status="done",
        selected_step=step,
        validation_accuracy=accuracy,
        validation_score=validation.validation_score,
        test_accuracy=mean_of(test, "accuracy"),
        test=test,
        collapsed=collapsed,
        seconds=seconds,
    )
    RESULT_FORMAT.write(run.result_file, result)
