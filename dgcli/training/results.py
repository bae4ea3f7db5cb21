"""Ending a run: the target is scored, once, and the model and result are saved."""

from typing import Any

import numpy as np

from builders.base.progress import warn
from dgcli.data.splits import Splits
from dgcli.inference.evaluate import mean_of, score_parts, write_leaderboard_files
from dgcli.models.network import Network
from dgcli.models.saved import ModelCard, save_model
from dgcli.runs.folder import RESULT_FORMAT, Run
from dgcli.training.validation import Validator


def conclude(
    run: Run,
    network: Network,
    card: ModelCard,
    validator: Validator,
    splits: Splits,
    selected: dict[str, Any],
    seconds: float,
) -> None:
    dataset = validator.dataset
    save_model(run.model_file, network, card)
    test, predicted = score_parts(network, validator.inputs, dataset, splits.test)
    if dataset.protocol == "wilds":
        write_leaderboard_files(run, dataset, predicted)
    accuracy = float(np.mean(list(selected["validation"].values())))
    collapsed = validator.is_at_chance(accuracy, splits.validation)
    if collapsed:
        warn(f"Validation accuracy stayed at chance ({100 * accuracy:.1f}%). Try another lr, or more --steps.")
    result = {
        "status": "done",
        "selected_step": selected["step"],
        "validation_accuracy": accuracy,
        "validation_score": selected["validation_score"],
        "test_accuracy": mean_of(test, "accuracy"),
        "test": test,
        "collapsed": collapsed,
        "seconds": seconds,
    }
    RESULT_FORMAT.write(run.result_file, result)


def outcome(run: Run) -> dict[str, Any]:
    """The result of a run that has ended, with what identifies it."""
    record = run.record
    shown = {key: record[key] for key in ("algorithm", "preset", "sources", "targets", "transductive", "command")}
    return {"run": str(run.path), "dataset": record["dataset"]["name"], **shown, **(run.result() or {})}
