"""The Python API's view of a run, with its records as plain dicts. docs/formats.md describes their keys."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from dgcli.core.paths import StrPath
from dgcli.runs.folder import RunFolder, find_run
from dgcli.runs.records import DatasetInfo, InitialWeights, Merged, NewSource, Purpose, Record, Scores


class _Identity(TypedDict):
    algorithm: str
    preset: str
    sources: list[str]
    targets: list[str]
    transductive: bool
    saw_target: NotRequired[bool]
    command: str


class RecordDict(_Identity):
    """The content of `run.json`."""

    request: dict[str, Any]
    algorithm_label: str
    trial: int
    draw: int
    seed: int
    settings: dict[str, Any]
    hparams: dict[str, Any]
    overrides: dict[str, Any]
    dataset: DatasetInfo
    weights: InitialWeights
    environment: dict[str, Any]
    merged: NotRequired[Merged]
    adapted: NotRequired[dict[str, Any]]
    purpose: NotRequired[Purpose]
    model_search: NotRequired[dict[str, Any]]
    replaced: NotRequired[dict[str, Any]]
    code: NotRequired[dict[str, str]]
    method_files: NotRequired[dict[str, str]]


class LogDict(TypedDict):
    """A line of `log.jsonl`."""

    step: int
    validation: dict[str, float]
    validation_score: float
    validation_loss: float
    centres: dict[str, float]
    losses: dict[str, float]
    seconds: float
    test: NotRequired[dict[str, float]]
    test_holdout: NotRequired[dict[str, float]]


class ResultDict(TypedDict):
    """The content of `result.json`. A failed run has only `status`, `error` and `seconds`."""

    status: Literal["done", "failed"]
    selected_step: int | None
    validation_accuracy: float
    validation_score: float
    test_accuracy: float | None
    test_balanced_accuracy: float | None
    majority_baseline: float | None
    test: dict[str, Scores]
    selection_metric: str
    collapsed: bool
    seconds: float
    warnings: NotRequired[list[str]]
    weaknesses: NotRequired[list[str]]
    final_average: NotRequired[bool]
    test_holdout: NotRequired[dict[str, float]]
    new_source: NotRequired[NewSource]
    devices: NotRequired[int]
    micro_batch_size: NotRequired[int]
    error: NotRequired[str]


class TrainResult(_Identity, ResultDict):
    """What `train` and `merge` return: a run's result, and what identifies the run."""

    run: str
    dataset: str
    members: NotRequired[list[str]]


@dataclass(frozen=True)
class Run:
    """A run's folder. It can be given wherever a path can."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def record(self) -> RecordDict:
        """The run's request, and the settings that it resolved to."""
        record = _as_stored(RunFolder(self.path).record)
        for key in ("targets", "sources"):  # lists, as in the file
            record["request"][key] = list(record["request"][key])
        return record

    def result(self) -> ResultDict | None:
        """Returns how the run ended, or None while it is unfinished."""
        result = RunFolder(self.path).result()
        return None if result is None else _as_stored(result)

    def log(self) -> list[LogDict]:
        """Returns one entry for each evaluation."""
        return [_as_stored(line) for line in RunFolder(self.path).log()]


def open_run(path: StrPath | None = None) -> Run:
    """Returns the run at `path`, or by default the newest one that holds a model."""
    return Run(find_run(path).path)


def train_result(folder: RunFolder) -> TrainResult:
    """Returns the result of a run that has ended, with what identifies the run."""
    run = Run(folder.path)
    identity = {key: value for key, value in run.record.items() if key in _Identity.__annotations__}
    names = {"run": str(run.path), "dataset": run.record["dataset"]["name"]}
    return cast(TrainResult, {**names, **identity, **(run.result() or {})})


def _as_stored(record: Record) -> Any:
    return record.model_dump(exclude_unset=True, exclude={"code_recorded"})
