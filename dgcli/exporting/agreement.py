"""Judging a small network's file against the run, on images that it did not learn from."""

import timeit
from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from dgcli.adaptation.site import UNLABELLED
from dgcli.core.errors import DgcliError
from dgcli.core.log import warn
from dgcli.data.batching import in_batches
from dgcli.dataset.splits import joined
from dgcli.exporting import onnx_graph
from dgcli.exporting.distil import Student
from dgcli.exporting.transfer_set import SITE, SOURCES
from dgcli.inference.images import GivenImage, Pixels
from dgcli.inference.metrics import class_scores
from dgcli.models.confidence import Thresholds
from dgcli.models.model import Model

MIN_AGREEMENT = 0.9

_KEPT_BY_QUANTIZING = 0.98
_ACCURACY_TOLERANCE = 0.02
_FEWEST_OF_A_CLASS = 10
_TIMINGS = 5


class HeldOut(TypedDict):
    """The file's answers on one set of images."""

    name: str
    images: int
    agreement: float
    balanced_agreement: float
    """The mean over the classes that the run gives at least 10 times, which shows a rare class that was lost."""
    balanced_accuracy: NotRequired[float]
    run_balanced_accuracy: NotRequired[float]


class Fidelity(TypedDict):
    """How a small file compares with its run. The times are for one image, and the run's is in PyTorch."""

    quantized: bool
    milliseconds: float
    run_milliseconds: float
    held_out: list[HeldOut]


def smallest_faithful_graph(
    graph: Any, student: Student, teacher: Model, thresholds: Thresholds, min_agreement: float
) -> tuple[Any, Fidelity]:
    """Returns the graph, quantized if that keeps its answers. Raises `DgcliError` if it is a poor copy of the run."""
    rows = joined(student.held_out)
    answers = _answers(graph, student, thresholds)
    quantized = onnx_graph.quantized(graph)
    quantized_answers = _answers(quantized, student, thresholds)
    is_quantized = bool(np.mean(answers[rows] == quantized_answers[rows]) >= _KEPT_BY_QUANTIZING)
    if is_quantized:
        graph = quantized
        answers = quantized_answers

    # An adapted run is not meant for the sources any more, and is not asked about them.
    names = [SITE] if student.calibration.site_logits is not None else list(student.held_out)
    held_out = [_compare(name, answers, student) for name in names]
    for part in held_out:
        _refuse_poor_copy(part, min_agreement)
    if SITE not in names:
        warn("A small network can stray further from the run at a new site. To teach and check it there, add --images.")

    runner = onnx_graph.runner_of(graph)
    fidelity = Fidelity(
        quantized=is_quantized,
        milliseconds=_milliseconds(runner, student.model),
        run_milliseconds=_milliseconds(teacher, teacher),
        held_out=held_out,
    )
    return graph, fidelity


def _answers(graph: Any, student: Student, thresholds: Thresholds) -> np.ndarray:
    """Returns a class for each of the transfer set's rows that is held out, as it is without an operating point."""
    dataset = student.transfer_set.dataset
    files = [GivenImage(dataset.image_path(row)) for row in range(len(dataset.samples))]
    pixels = Pixels(files, student.model.preprocessing.uncropped, torch.device("cpu"))
    offsets = thresholds.decide(torch.zeros(1, len(dataset.classes)))
    runner = onnx_graph.runner_of(graph)
    answers = np.full(len(files), UNLABELLED)
    for rows in in_batches(joined(student.held_out), pixels.batch_size):
        probabilities = torch.from_numpy(runner(pixels.load(rows))[0])
        answers[rows] = (probabilities.log() - offsets).argmax(1).numpy()
    return answers


def _compare(name: str, answers: np.ndarray, student: Student) -> HeldOut:
    rows = student.held_out[name]
    classes = student.transfer_set.dataset.classes
    ours = answers[rows]
    theirs = np.asarray(student.transfer_set.dataset.samples.label)[rows]
    common = np.flatnonzero(np.bincount(theirs) >= _FEWEST_OF_A_CLASS)
    agreement = float(np.mean(ours == theirs))
    by_class = [np.mean(ours[theirs == label] == label) for label in common] or [agreement]
    part = HeldOut(name=name, images=len(rows), agreement=agreement, balanced_agreement=float(np.mean(by_class)))
    if name == SOURCES:
        labels = student.transfer_set.true_labels[rows]
        part["balanced_accuracy"] = class_scores(labels, ours, classes)["balanced_accuracy"]
        part["run_balanced_accuracy"] = class_scores(labels, theirs, classes)["balanced_accuracy"]
    return part


def _refuse_poor_copy(part: HeldOut, min_agreement: float) -> None:
    """Where labels show it to be as accurate, it need not share the run's mistakes."""
    agreement = min(part["agreement"], part["balanced_agreement"])
    is_as_accurate = part.get("balanced_accuracy", -1) >= part.get("run_balanced_accuracy", 0) - _ACCURACY_TOLERANCE
    if agreement < min_agreement and not is_as_accurate:
        accuracies = ""
        if "balanced_accuracy" in part:
            accuracies = (
                f" Its balanced accuracy is {part['balanced_accuracy']:.1%}, to {part['run_balanced_accuracy']:.1%}."
            )
        raise DgcliError(
            f"The small network is a poor copy, so no file was written. Of {part['images']:,} held-out images of the "
            f"{part['name']}, it gives the run's answer on {part['agreement']:.1%}, and "
            f"{part['balanced_agreement']:.1%} by class, where {min_agreement:.0%} is needed.{accuracies} Give it "
            "more --images or --minutes, lower --min-agreement, or export without --small."
        )


@torch.no_grad()
def _milliseconds(predict: Callable[[torch.Tensor], object], model: Model) -> float:
    size = model.preprocessing.uncropped.size
    pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8)
    return 1000 * min(timeit.repeat(lambda: predict(pixels), number=1, repeat=_TIMINGS))
