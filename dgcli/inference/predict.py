"""Classifying image files."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dgcli.core.devices import restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.paths import StrPath, as_paths
from dgcli.core.progress import progress
from dgcli.dataset.walk import EXTENSIONS, is_image, walk
from dgcli.inference.model import TrainedModel
from dgcli.inference.outputs import forward_batches
from dgcli.runs.folder import find_run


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
    return [folder.joinpath(*parts, name) for parts, names in walk(folder) for name in names if is_image(name)]


@restoring_torch_state()
def predict(
    run: StrPath | None, paths: StrPath | Iterable[StrPath], *, top: int = 1, device: str = "auto"
) -> list[dict[str, Any]]:
    """Classify image files, or folders of them. Returns what `--json` prints."""
    if top < 1:
        raise UserError(f"--top must be at least 1, not {top}.")
    files = image_files(as_paths(paths))
    model = TrainedModel(find_run(run), device)
    if model.spec.architecture.support:
        say("This model is transductive: each prediction depends on the other images given with it.")
    classes = model.spec.classes
    predictions: list[dict[str, Any]] = [{} for _ in files]
    with progress("Predicting", len(files)) as meter:
        for rows, _, logits in forward_batches(model.network, model.file_inputs(files), np.arange(len(files))):
            best = logits.softmax(1).topk(min(top, len(classes)))
            for row, probabilities, labels in zip(rows, best.values.tolist(), best.indices.tolist(), strict=True):
                ranked = [{"label": classes[c], "probability": p} for c, p in zip(labels, probabilities, strict=True)]
                predictions[row] = {"path": str(files[row]), **ranked[0], "top": ranked}
            meter.advance(len(rows))
    return predictions
