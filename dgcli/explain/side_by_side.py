"""`dgcli compare --figures`: the papers' figures of several runs, on the same images."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch.nn import functional as F

from dgcli.core.devices import explaining_memory_errors, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.names import choose
from dgcli.core.ownership import check_outputs, writing_outputs
from dgcli.core.plots import file_names
from dgcli.data.batching import in_batches
from dgcli.dataset.images import open_rgb
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits, joined
from dgcli.explain import figures
from dgcli.explain.comparable import check_comparable, run_labels
from dgcli.explain.heatmaps import GradCam
from dgcli.explain.subjects import Subjects, evenly, from_dataset
from dgcli.inference.loading import load_model
from dgcli.models.model import Model
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder, find_run

_FILES = file_names("tsne-features", "tsne-rationales", "heat-maps", "centre-curves")
_TRAINING_POINTS = 600
_HELD_OUT_POINTS = 300
_HEAT_MAP_IMAGES = 6
_MAX_HEAT_MAP_IMAGES = 60
_HEAT_MAP_SIDE = 28
_BATCH_SIZE = 8
_PANEL_INCHES = 3


class SideBySide(TypedDict):
    """What `dgcli compare --figures --json` prints."""

    dataset: str
    runs: dict[str, str]
    """Each run's folder, by its label."""
    points: int
    images: list[str]
    """The images that have heat maps."""
    files: list[str]


@restoring_torch_state()
def draw_side_by_side(
    paths: Sequence[Path],
    folder: Path,
    *,
    labels: Sequence[str] = (),
    domains: Sequence[str] = (),
    images: Sequence[Path] = (),
    device: str = "auto",
) -> SideBySide:
    """Draws t-SNEs, heat maps and curves of the runs at `paths`, and writes them into `folder`."""
    opened = [find_run(path) for path in paths]
    check_comparable(opened)
    runs = dict(zip(run_labels(opened, labels), opened, strict=True))
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--figures {folder} is a file. Give a folder, which will hold several.")
    outputs = [folder / name for name in _FILES]
    try:
        check_outputs(outputs)
    except UserError as error:
        raise UserError(str(error).replace("another --out", "another --figures")) from None
    dataset = dataset_of(opened[0])
    models = {label: load_model(run, device) for label, run in runs.items()}
    points, held_out = _common_images(dataset, [splits_of(run, dataset) for run in runs.values()], domains)
    pictured = _find_images(dataset, images) if images else _spread_over_classes(dataset, held_out, _HEAT_MAP_IMAGES)

    features = {}
    rationales = {}
    maps = {}
    indices = np.union1d(points, pictured)
    with explaining_memory_errors():
        for label in runs:
            model = models.pop(label)  # so that only one frozen backbone is held at a time
            subjects = from_dataset(model, dataset, indices, f"Reading images for {label}")
            features[label] = subjects.features[np.searchsorted(indices, points)].numpy()
            weights = model.network.weights_at(subjects.features.mean(0)).numpy()
            rationales[label] = figures.rationale_coordinates(features[label], weights)
            maps[label] = _heat_maps(model, subjects, np.searchsorted(indices, pictured))

    say(f"Drawing {len(points):,} images by t-SNE, and {len(pictured)} with heat maps")
    with writing_outputs(outputs):
        for output in outputs:  # a figure of other runs must not remain beside these
            output.unlink(missing_ok=True)
        figures.draw_tsne(folder / "tsne-features", features, _shown(dataset, points), _PANEL_INCHES)
        figures.draw_tsne(folder / "tsne-rationales", rationales, _shown(dataset, points), _PANEL_INCHES)
        pictures = [open_rgb(dataset.image_path(index), dataset.decoding, dataset.scale) for index in pictured]
        figures.draw_heat_maps(folder / "heat-maps", pictures, _shown(dataset, pictured), maps)
        _draw_curves(folder / "centre-curves", runs)
    return {
        "dataset": dataset.name,
        "runs": {label: str(run.path) for label, run in runs.items()},
        "points": len(points),
        "images": [dataset.samples.path[index] for index in pictured],
        "files": [str(output) for output in outputs if output.exists()],
    }


def _common_images(dataset: Dataset, splits: list[Splits], domains: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the t-SNE's images, and all that every run holds out. Each trial splits the domains in its own way."""
    training = reduce(np.intersect1d, [joined(split.train) for split in splits])
    held_out = reduce(np.intersect1d, [joined(split.test or split.validation) for split in splits])
    if domains:
        chosen = [dataset.domains.index(choose(name, dataset.domains, f"domain of {dataset.name}")) for name in domains]
        wanted = np.flatnonzero(np.isin(dataset.samples.domain, chosen))
        training = np.intersect1d(training, wanted)
        held_out = np.intersect1d(held_out, wanted)
    training = _spread_over_classes(dataset, training, _TRAINING_POINTS)
    points = np.union1d(training, _spread_over_classes(dataset, held_out, _HELD_OUT_POINTS))
    if not len(held_out) or len(points) < figures.FEWEST_POINTS:
        remedy = f"Add a held-out domain to --domain {', '.join(domains)}." if domains else "Give runs of one trial."
        raise UserError(f"These runs hold out too few of the same images of {dataset.name} to draw. {remedy}")
    return points, held_out


def _spread_over_classes(dataset: Dataset, indices: np.ndarray, limit: int) -> np.ndarray:
    """Chooses images without regard to what the runs predict, so that no method is flattered."""
    by_class = indices[np.lexsort((indices, np.asarray(dataset.samples.label)[indices]))]
    return by_class[evenly(len(by_class), limit)]


def _find_images(dataset: Dataset, images: Sequence[Path]) -> np.ndarray:
    if len(images) > _MAX_HEAT_MAP_IMAGES:
        raise UserError(f"--image is given {len(images)} times, and a figure holds {_MAX_HEAT_MAP_IMAGES}. Give fewer.")
    index_of = {path: index for index, path in enumerate(dataset.samples.path)}
    root = dataset.root.resolve()
    indices = []
    for image in images:
        name = image.as_posix()
        absolute = image.parent.resolve() / image.name  # the file itself may be a link out of the dataset
        if name not in index_of and absolute.is_relative_to(root):
            name = absolute.relative_to(root).as_posix()
        if name not in index_of:
            raise UserError(
                f"--image {image} is not an image of {dataset.name}. Give a file under {root}, such as "
                f"{dataset.samples.path[0]}; `dgcli explain` takes any other."
            )
        indices.append(index_of[name])
    return np.array(indices)


def _shown(dataset: Dataset, indices: np.ndarray) -> figures.Shown:
    samples = dataset.samples
    return figures.Shown(
        [samples.path[index] for index in indices],
        [dataset.classes[samples.label[index]] for index in indices],
        [dataset.domains[samples.domain[index]] for index in indices],
    )


def _heat_maps(model: Model, subjects: Subjects, rows: np.ndarray) -> list[figures.HeatMap]:
    """Returns heat maps for the true classes, so that every run answers the same question."""
    assert subjects.labels is not None
    grad_cam = GradCam(model)
    grids: list[np.ndarray | None] = []
    for batch in in_batches(rows, _BATCH_SIZE):
        heat = grad_cam(subjects.pixels(batch), torch.tensor(subjects.labels[batch]))
        grids.extend([None] * len(batch) if heat is None else F.adaptive_avg_pool2d(heat.cpu(), _HEAT_MAP_SIDE).numpy())
    return [
        figures.HeatMap(grid, subjects.window(row), model.classes[int(subjects.predicted[row])])
        for row, grid in zip(rows, grids, strict=True)
    ]


def _draw_curves(stem: Path, runs: dict[str, RunFolder]) -> None:
    logs = {}
    for label, run in runs.items():
        log = run.log()
        if log:
            logs[label] = log
        else:
            warn(f"{run.path} has no log of training, so it has no sample-to-centre curve.")
    if logs:
        figures.draw_centres(stem, logs)
