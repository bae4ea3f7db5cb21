"""Classifying image files."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
from torch import Tensor

from dgcli.core.devices import restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.paths import StrPath, as_paths
from dgcli.core.progress import progress
from dgcli.dataset.walk import EXTENSIONS, images_left_out, is_image, walk, warn_of_left_out
from dgcli.inference.model import TrainedModel
from dgcli.inference.outputs import forward_batches
from dgcli.runs.folder import find_run


class Guess(TypedDict):
    label: str
    probability: float


class Prediction(Guess):
    path: str
    top: list[Guess]


def top_guesses(model: TrainedModel, logits: Tensor, count: int) -> list[list[Guess]]:
    """For each row of `logits`, the likeliest classes in order."""
    classes = model.spec.classes
    best = model.predictor.probabilities(logits).topk(min(count, len(classes)))
    return [
        [{"label": classes[label], "probability": probability} for label, probability in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def image_files(paths: Sequence[Path]) -> list[Path]:
    """The files given, and the images anywhere in the folders given."""
    files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
        found = [path] if path.is_file() else _images_in(path)
        if not found:
            raise UserError(f"{path} holds no images. dgcli reads {', '.join(EXTENSIONS)}.")
        files += found
    return files


def _images_in(folder: Path) -> list[Path]:
    found = [(folder.joinpath(*parts), names) for parts, names in walk(folder)]
    warn_of_left_out([path for parent, names in found for path in images_left_out(parent, names)])
    return [parent / name for parent, names in found for name in names if is_image(name)]


@restoring_torch_state()
def predict(
    run: StrPath | None, paths: StrPath | Iterable[StrPath], *, top: int = 1, device: str = "auto"
) -> list[Prediction]:
    """Classify image files, or folders of them. Returns what `--json` prints."""
    if top < 1:
        raise UserError(f"--top must be at least 1, not {top}.")
    files = image_files(as_paths(paths))
    model = TrainedModel(find_run(run), device)
    if model.spec.architecture.support:
        say("This model is transductive: each prediction depends on the other images given with it.")
    predictions: dict[int, Prediction] = {}
    with progress("Predicting", len(files)) as meter:
        for rows, _, logits in forward_batches(model.predictor, model.file_pixels(files), np.arange(len(files))):
            for row, ranked in zip(rows, top_guesses(model, logits, top), strict=True):
                predictions[row] = {"path": str(files[row]), **ranked[0], "top": ranked}
            meter.advance(len(rows))
    return [predictions[row] for row in sorted(predictions)]
