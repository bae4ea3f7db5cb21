"""Writing an adapted model as a run of its own, which needs nothing from the one that it came from."""

import shutil
import time

from dgcli.adaptation.evidence import Evidence
from dgcli.adaptation.methods import LABELS
from dgcli.core.files import remove_partials, replacing
from dgcli.core.shell import shell_command
from dgcli.dataset.splits import joined
from dgcli.inference.batches import fitting_inputs
from dgcli.inference.calibration import Calibration
from dgcli.inference.evaluate import mean_of, score_parts
from dgcli.runs.datasets import splits_of
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import RESULT_FORMAT, Adapted, Result, RunRecord, Scores
from dgcli.runs.seen import write_site


def save_adapted_run(
    run: RunFolder, evidence: Evidence, adapted: Adapted, calibration: Calibration, warnings: list[str], started: float
) -> None:
    """Fills the folder. Its result comes last, so a run that was stopped is unfinished, and is simply made again."""
    original = evidence.run
    site = evidence.site
    remove_partials(run.path)
    run.write_record(_record(original.record, adapted))
    for file in (original.log_file, original.seen_file, original.trained_file, original.near_copies_file):
        if file.exists():
            with replacing(run.path / file.name) as scratch:
                shutil.copyfile(file, scratch)
    write_site(run, labelled=site.digests[site.is_labelled], unlabelled=site.digests[~site.is_labelled])
    evidence.model.save(run.path)
    calibration.write(run)
    result = _result(evidence, adapted, warnings)
    RESULT_FORMAT.write(run.result_file, result.model_copy(update={"seconds": time.monotonic() - started}))


def _record(original: RunRecord, adapted: Adapted) -> RunRecord:
    files = adapted.files
    words = ["dgcli", "adapt", adapted.run, *files.paths]
    flags = [("--labelled", files.labelled), ("--encoding", files.encoding), ("--method", adapted.asked)]
    for flag, value in [*flags, *(("--columns", column) for column in files.columns)]:
        if value:
            words += [flag, value]
    if files.skip_bad:
        words.append("--skip-bad")
    changes = {
        "algorithm": f"{adapted.asked}({original.algorithm})",
        "algorithm_label": f"{LABELS[adapted.asked]}({original.algorithm_label})",
        "command": shell_command(words),
        "method_files": {},
        "saw_target": original.saw_target or files.are_the_target,
        "adapted": adapted,
    }
    return original.model_copy(update=changes)


def _result(evidence: Evidence, adapted: Adapted, warnings: list[str]) -> Result:
    """Keeps the validation by which the original was selected. Only a run that was adapted to its target is tested."""
    original = evidence.run.result()
    assert isinstance(original, Result)
    test: dict[str, Scores] = {}
    holdout: dict[str, Scores] = {}
    if adapted.files.are_the_target:
        dataset = evidence.site.dataset
        splits = splits_of(evidence.run, dataset)
        tracked = splits.test_holdout if evidence.run.record.request.track_target else {}
        inputs = fitting_inputs(evidence.model, dataset, joined(splits.test, tracked))
        test, _ = score_parts(evidence.model, inputs, dataset, splits.test)
        holdout, _ = score_parts(evidence.model, inputs, dataset, tracked)
    changes = {
        "test": test,
        "test_accuracy": mean_of(test, "accuracy"),
        "test_balanced_accuracy": mean_of(test, "balanced_accuracy"),
        "majority_baseline": mean_of(test, "majority_baseline"),
        "test_holdout": {name: scores["accuracy"] for name, scores in holdout.items()},
        "final_average": True,  # no line of the log describes this model
        "new_source": None,
        "warnings": [warning for warning in original.warnings if warning not in original.weaknesses] + warnings,
        "weaknesses": [],
    }
    return original.model_copy(update=changes)
