"""Classifying image files."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
from torch import Tensor

from dgcli.core.devices import restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.paths import StrPath, as_paths
from dgcli.core.progress import progress
from dgcli.dataset.images import Unreadable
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


class SomeUnreadable(UserError):
    def __init__(self, message: str, predictions: Sequence[Prediction] = ()) -> None:
        super().__init__(message)
        self.predictions = list(predictions)


def warn_of_unreadable(unreadable: Sequence[Unreadable], total: int) -> None:
    """Name each file, and refuse if none is left."""
    for error in unreadable[: total - 1]:
        warn(str(error))
    if len(unreadable) == total:
        raise unreadable[-1]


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
    run: StrPath | None,
    paths: StrPath | Iterable[StrPath],
    *,
    top: int = 1,
    device: str = "auto",
    skip_bad: bool = False,
) -> list[Prediction]:
    """Classify image files, or folders of them. Returns what `--json` prints.

    Each file that cannot be read is named in a warning, and the rest are classified. Unless `skip_bad`, a `UserError`
    is then raised, whose `predictions` holds their rows.
    """
    if top < 1:
        raise UserError(f"--top must be at least 1, not {top}.")
    files = image_files(as_paths(paths))
    model = TrainedModel(find_run(run), device)
    if model.spec.architecture.support:
        say("This model is transductive: each prediction depends on the other images given with it.")
    predictions: dict[int, Prediction] = {}
    unreadable: list[Unreadable] = []
    pixels, everything = model.file_pixels(files), np.arange(len(files))
    with progress("Predicting", len(files)) as meter:
        for rows, _, logits in forward_batches(model.predictor, pixels, everything, unreadable=unreadable):
            for row, ranked in zip(rows, top_guesses(model, logits, top), strict=True):
                predictions[row] = {"path": str(files[row]), **ranked[0], "top": ranked}
            meter.advance(len(rows))
    warn_of_unreadable(unreadable, len(files))
    answered = [predictions[row] for row in sorted(predictions)]
    if unreadable and not skip_bad:
        raise SomeUnreadable(
            f"{len(unreadable):,} of {len(files):,} images could not be read ({unreadable[0].path}"
            f"{', ...' * (len(unreadable) > 1)}); the rest were classified. With --skip-bad, this is no error.",
            answered,
        )
    return answered
