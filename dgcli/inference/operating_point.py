"""`--recall`: moving one class's decision threshold, so that a chosen share of that class is found."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict

from torch import Tensor

from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.names import choose
from dgcli.inference.calibration import Calibration
from dgcli.models.confidence import Thresholds

Recall = Mapping[str, float]
"""One class's name, and the share of its images to find."""

_ROUNDING = 1e-4
"""The threshold lies this far below the image that sets it, which another runtime may score a little lower."""


class OperatingPoint(TypedDict):
    """A class's recall and precision on the validation images, at the threshold and without it."""

    label: str
    wanted: float
    offset: float
    images: int
    recall: float
    precision: float
    recall_before: float
    precision_before: float


def at_recall(
    thresholds: Thresholds, calibration: Calibration | None, classes: list[str], recall: Recall
) -> tuple[Thresholds, OperatingPoint]:
    """Returns the thresholds with that operating point, and what it costs."""
    name, wanted = check_recall(recall, classes)
    if calibration is None or calibration.logits is None or calibration.labels is None:
        raise UserError("--recall needs labelled images: the run's dataset, or some given to `dgcli adapt --labelled`.")
    label = classes.index(name)
    logits = calibration.logits
    is_positive = calibration.labels == label
    others = logits.clone()
    others[:, label] = -math.inf
    margins = logits[:, label] - others.amax(1)

    # A new image of the class ranks anywhere among these with equal chance (split conformal prediction).
    count = int(is_positive.sum())
    rank = math.floor(round((count + 1) * (1 - wanted), 9))
    if rank < 1:
        raise UserError(
            f"--recall {name}={wanted:g} needs at least {math.ceil(round(wanted / (1 - wanted), 9))} validation images "
            f"of {name}, and there are {count}. Lower it, or label more and give them to `dgcli adapt --labelled`."
        )
    offset = _ROUNDING - margins[is_positive].kthvalue(min(rank, count)).values.item()
    found, precision = _recall_and_precision(margins + offset > 0, is_positive)
    found_before, precision_before = _recall_and_precision(margins > 0, is_positive)
    point = OperatingPoint(
        label=name,
        wanted=wanted,
        offset=offset,
        images=count,
        recall=found,
        precision=precision,
        recall_before=found_before,
        precision_before=precision_before,
    )
    return replace(thresholds, offsets={label: offset}), point


def check_recall(recall: Recall, classes: list[str]) -> tuple[str, float]:
    """Returns the class, in the model's spelling, and its share."""
    if len(recall) != 1:
        raise UserError(f"--recall takes one class, not {len(recall)}, since each threshold would move the others.")
    ((name, wanted),) = recall.items()
    if not 0 < wanted < 1:
        raise UserError(f"--recall {name}={wanted:g} must lie between 0 and 1, as in {name}=0.95.")
    return choose(str(name), classes, "class"), wanted


def announce(point: OperatingPoint) -> None:
    say(
        f"On the validation images, {point['label']} is found in {point['recall']:.1%} of {point['images']:,} cases, "
        f"at a precision of {point['precision']:.1%}. Without --recall: {point['recall_before']:.1%}, at "
        f"{point['precision_before']:.1%}. Both can differ at a new site, and the precision follows the class shares."
    )


def _recall_and_precision(is_given: Tensor, is_positive: Tensor) -> tuple[float, float]:
    hits = int((is_given & is_positive).sum())
    return hits / int(is_positive.sum()), hits / max(int(is_given.sum()), 1)
