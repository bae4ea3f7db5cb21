"""`dgcli export`: writes a run's model as one ONNX file, after checking that it computes what the model does."""

import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from dgcli.core.devices import explaining_memory_errors, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.extras import require_extra
from dgcli.core.files import replacing
from dgcli.core.log import say
from dgcli.core.ownership import check_outputs, writing_outputs
from dgcli.core.paths import StrPath, as_paths
from dgcli.core.runtime import probe_image
from dgcli.core.space import require_space
from dgcli.dataset.splits import joined
from dgcli.exporting import onnx_graph
from dgcli.exporting.agreement import MIN_AGREEMENT, Fidelity, smallest_faithful_graph
from dgcli.exporting.distil import MINUTES, distil
from dgcli.inference.calibration import Calibration, thresholds_of
from dgcli.inference.images import GivenImage, Pixels
from dgcli.inference.loading import load_model
from dgcli.inference.operating_point import OperatingPoint, Recall, announce, at_recall
from dgcli.models.confidence import Thresholds
from dgcli.models.model import Model
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder, find_run

_REAL_IMAGES = 6
_MAX_BYTES = 2_000_000_000


class Export(TypedDict):
    """The result of `export`."""

    file: str
    run: str
    bytes: int
    classes: list[str]
    resize: dict[str, Any]
    outputs: list[str]
    checked_images: int
    largest_difference: float
    operating_point: NotRequired[OperatingPoint]
    agreement: NotRequired[float]
    small: NotRequired[Fidelity]


@onnx_graph.without_telemetry()
@restoring_torch_state()
@explaining_memory_errors()
def export(
    run: StrPath | None = None,
    *,
    out: StrPath = "model.onnx",
    abstain_rate: float | None = None,
    min_confidence: float = 0.0,
    recall: Recall | None = None,
    small: bool = False,
    images: StrPath | Iterable[StrPath] = (),
    minutes: float | None = None,
    min_agreement: float | None = None,
    device: str = "auto",
) -> Export:
    """Writes a run's model as one ONNX file, from uint8 pixels to probabilities. Returns what `--json` prints.

    Args:
        recall: One class, and the share of its images to find.
        small: Distil the model into a small network. Only this uses the arguments below.
        images: Unlabelled images of the site to learn from too. By default, those that the run was adapted to.
        minutes: About how long the small network may train.
        min_agreement: The share of held-out images on which it must give the run's answer.
    """
    require_extra("export", "Exporting")
    run = find_run(run)
    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out {out} must be a .onnx file.")
    site_paths = as_paths(images)
    _check_small_flags(small, site_paths, minutes, min_agreement)
    check_outputs([out])
    model = load_model(run, "cpu", "float32")
    if model.architecture.support:
        raise UserError(
            f"{run.path} cannot be exported: {run.record.label} is transductive, so its answer for an image "
            "depends on which others are in the batch. Train the model to deploy with another method."
        )
    calibration = Calibration.of(run, model)
    if recall and calibration:
        calibration = calibration.with_logits(run, model)

    def thresholds_for(calibration: Calibration | None) -> tuple[Thresholds, OperatingPoint | None]:
        thresholds = thresholds_of(calibration, abstain_rate, min_confidence)
        return at_recall(thresholds, calibration, model.classes, recall) if recall else (thresholds, None)

    thresholds, point = thresholds_for(calibration)  # even for a small network, so that a refusal comes first
    student = None
    if small:
        student = distil(run, calibration, site_paths, minutes or MINUTES, device)
        thresholds, point = thresholds_for(student.calibration)
    exported = student.model if student else model
    pixels = _images_to_check(run, exported)
    graph, difference = _checked_graph(run, onnx_graph.ServingModel(exported, thresholds), pixels)
    fidelity = None
    if student:
        least = MIN_AGREEMENT if min_agreement is None else min_agreement
        graph, fidelity = smallest_faithful_graph(graph, student, model, thresholds, least)
    _write(graph, out)

    result = Export(
        file=str(out),
        run=str(run.path),
        bytes=out.stat().st_size,
        classes=model.classes,
        resize=onnx_graph.resize_rule(exported.preprocessing.uncropped),
        outputs=onnx_graph.OUTPUTS,
        checked_images=len(pixels),
        largest_difference=difference,
    )
    if point:
        announce(point)
        result["operating_point"] = point
    if fidelity:
        result["agreement"] = fidelity["held_out"][-1]["agreement"]
        result["small"] = fidelity
    return result


def _check_small_flags(small: bool, images: list[Path], minutes: float | None, min_agreement: float | None) -> None:
    for flag, value in (("--images", images or None), ("--minutes", minutes), ("--min-agreement", min_agreement)):
        if value is not None and not small:
            raise UserError(f"{flag} is for a small network. Add --small, or leave it out.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError(f"--minutes must be above 0, not {minutes:g}.")
    if not 0 <= (min_agreement or 0) <= 1:
        raise UserError(f"--min-agreement is a fraction from 0 to 1, not {min_agreement:g}.")


def _checked_graph(run: RunFolder, serving: onnx_graph.ServingModel, pixels: Tensor) -> tuple[Any, float]:
    """Returns the model's graph, and the largest difference between their probabilities."""
    # PyTorch 2.6 can trace SigLIP's pooling for any batch size only if its weights require gradients.
    serving.eval().requires_grad_()
    size = sum(weight.nbytes for weight in serving.parameters())
    if size > _MAX_BYTES:
        raise UserError(f"{run.path} has {size / 1e9:.1f} GB of weights, and one ONNX file holds 2. Add --small.")
    say(f"Exporting {run.path}")
    graph = onnx_graph.to_onnx(serving, example=pixels[:2])
    return graph, onnx_graph.check_against_model(graph, serving, pixels)


def _write(graph: Any, out: Path) -> None:
    content = graph.SerializeToString()
    with writing_outputs([out]):
        require_space(out.parent, len(content), str(out))
        with replacing(out) as scratch:
            scratch.write_bytes(content)


def _images_to_check(run: RunFolder, model: Model) -> Tensor:
    """Returns three synthetic images, and a few validation images if the dataset is available."""
    preprocessing = model.preprocessing.uncropped
    size = preprocessing.size
    synthetic = (255 * probe_image(size, size)).byte().permute(0, 2, 3, 1)
    pixels = [synthetic, 255 - synthetic.flip(2), synthetic.flip(3) // 2]
    with suppress(UserError):
        dataset = dataset_of(run)
        rows = joined(splits_of(run, dataset).validation)
        stride = math.ceil(len(rows) / _REAL_IMAGES)
        files = [GivenImage(dataset.image_path(row)) for row in rows[::stride]]
        pixels.append(Pixels(files, preprocessing, model.device).load(np.arange(len(files))))
    return torch.cat(pixels).contiguous()
