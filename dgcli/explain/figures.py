"""The papers' figures: t-SNE of features and rationales, the sample-to-centre curves, and a grid of heat maps."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from sklearn.manifold import TSNE

from dgcli.core.names import readable
from dgcli.core.plots import save_plot, set_step_ticks
from dgcli.data.transforms import Box
from dgcli.explain.pictures import overlay
from dgcli.runs.records import LogLine

FEWEST_POINTS = 4
"""The fewest images that a t-SNE can be drawn of."""

_MAX_LEGEND_ENTRIES = 12
_DISTANCES = ("rationale", "feature", "logit")
_MAX_LINEAR_RATIO = 30
"""Curves whose peaks differ by a larger ratio get logarithmic axes."""
_THUMBNAIL_PIXELS = 300


@dataclass(frozen=True)
class Shown:
    """The path, class and domain of each image in a figure."""

    paths: Sequence[str]
    classes: Sequence[str]
    domains: Sequence[str]


@dataclass(frozen=True)
class HeatMap:
    """Where in an image a model looked, and what it predicted."""

    values: np.ndarray | None
    """A square grid of 0 to 1, or None for a backbone that has no heat maps."""
    window: Box
    """The part of the image that the grid covers, in fractions."""
    prediction: str


def rationale_coordinates(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns N x D points that lie as far apart as the N flattened C x D rationales do."""
    return features * np.linalg.norm(weights, axis=0)


def draw_tsne(stem: Path, panels: Mapping[str, np.ndarray], shown: Shown, panel_size: float) -> None:
    """Saves a t-SNE of each panel's points, coloured by class above and by domain below. `panel_size` is in inches."""
    tsne = TSNE(perplexity=min(30, (len(shown.paths) - 1) / 3), max_iter=500, init="random", random_state=0)
    embeddings = {name: tsne.fit_transform(points) for name, points in panels.items()}
    save_plot(stem, lambda: _tsne_figure(embeddings, shown, panel_size), _tsne_numbers(embeddings, shown))


def _tsne_figure(embeddings: Mapping[str, np.ndarray], shown: Shown, panel_size: float) -> Figure:
    figure = Figure(figsize=(panel_size * len(embeddings) + 1.5, 2 * panel_size), layout="constrained")
    rows = figure.subplots(2, len(embeddings), squeeze=False)
    groupings = {"class": [readable(name) for name in shown.classes], "domain": shown.domains}
    for row, (grouping, groups) in zip(rows, groupings.items(), strict=True):
        for axes, points in zip(row, embeddings.values(), strict=True):
            handles = _scatter(axes, points, groups)
        row[0].set_ylabel(f"By {grouping}")
        if len(handles) <= _MAX_LEGEND_ENTRIES:
            _add_legend(row[-1], handles)
    for axes, name in zip(rows[0], embeddings, strict=True):
        axes.set_title(_wrap(name))
    return figure


def _scatter(axes: Axes, points: np.ndarray, groups: Sequence[str]) -> dict[str, Artist]:
    """Draws each point in the style of its group, and returns a legend handle for each group."""
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.85")
    group_of_point = np.array(groups)
    names = sorted(set(groups))
    handles: dict[str, Artist] = {}
    for index, name in enumerate(names):
        x, y = points[group_of_point == name].T
        handles[name] = axes.scatter(x, y, s=12, lw=0, **_series_style(index, len(names)))
    return handles


def _tsne_numbers(embeddings: Mapping[str, np.ndarray], shown: Shown) -> Iterator[Sequence[object]]:
    yield "panel", "path", "class", "domain", "x", "y"
    for name, points in embeddings.items():
        for path, label, domain, (x, y) in zip(shown.paths, shown.classes, shown.domains, points, strict=True):
            yield name, path, label, domain, x, y


def draw_centres(stem: Path, logs: Mapping[str, Sequence[LogLine]]) -> None:
    """Saves curves of the distance from samples to their class's centre during training. `logs` is by run label."""
    save_plot(stem, lambda: _centres_figure(logs), _centres_numbers(logs))


def _centres_figure(logs: Mapping[str, Sequence[LogLine]]) -> Figure:
    figure = Figure(figsize=(10, max(2.8, 0.2 * len(logs))), layout="constrained")
    panels = figure.subplots(1, len(_DISTANCES))
    # The panels are read side by side, so they are all logarithmic or all linear.
    logarithmic = _need_logarithms(logs)
    handles: dict[str, Artist] = {}
    for axes, kind in zip(panels, _DISTANCES, strict=True):
        for index, (label, log) in enumerate(logs.items()):
            steps = [line.step for line in log]
            distances = [line.centres[kind] for line in log]
            (handles[label],) = axes.plot(steps, distances, markersize=3, **_series_style(index, len(logs)))
        _set_y_scale(axes, logarithmic=logarithmic)
        axes.set(title=f"{kind.capitalize()} to its class's centre", xlabel="step")
        set_step_ticks(axes)
    if len(logs) > 1:
        _add_legend(panels[-1], handles)
    return figure


def _need_logarithms(logs: Mapping[str, Sequence[LogLine]]) -> bool:
    """Whether linear axes would flatten a run's curve. Peaks decide, as an untrained model's distances are tiny."""
    peaks_by_kind = [[max(line.centres[kind] for line in log) for log in logs.values()] for kind in _DISTANCES]
    drawable = all(0 < peak < math.inf for peaks in peaks_by_kind for peak in peaks)
    return drawable and any(max(peaks) > min(peaks) * _MAX_LINEAR_RATIO for peaks in peaks_by_kind)


def _set_y_scale(axes: Axes, *, logarithmic: bool) -> None:
    if logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are mathtext, which is off
        axes.yaxis.set_minor_formatter("")
    else:
        axes.update_datalim([(0, 0)], updatex=False)  # so that the margin above is a share of the whole height
        axes.autoscale_view()
        axes.set_ylim(0, None)


def _centres_numbers(logs: Mapping[str, Sequence[LogLine]]) -> Iterator[Sequence[object]]:
    yield "run", "step", *_DISTANCES
    for label, log in logs.items():
        for line in log:
            yield label, line.step, *(line.centres[kind] for kind in _DISTANCES)


def draw_heat_maps(
    stem: Path, images: Sequence[Image.Image], shown: Shown, maps: Mapping[str, Sequence[HeatMap]]
) -> None:
    """Saves a grid with a row for each image: the image, and then each run's heat map and prediction."""
    save_plot(stem, lambda: _heat_map_figure(images, shown, maps), _heat_map_numbers(shown, maps))


def _heat_map_figure(images: Sequence[Image.Image], shown: Shown, maps: Mapping[str, Sequence[HeatMap]]) -> Figure:
    columns = len(maps) + 1
    figure = Figure(figsize=(1.7 * columns, 1.8 * len(images) + 0.4), layout="constrained")
    rows = figure.subplots(len(images), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for index, (row, image) in enumerate(zip(rows, images, strict=True)):
        true_class = shown.classes[index]
        scale = _THUMBNAIL_PIXELS / max(image.size)
        thumbnail = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)))
        _show_image(row[0], thumbnail, readable(true_class), "black")
        for axes, run_maps in zip(row[1:], maps.values(), strict=True):
            heat_map = run_maps[index]
            correct = heat_map.prediction == true_class
            caption = f"{'✓' if correct else '✗'} {readable(heat_map.prediction)}"
            if heat_map.values is None:
                caption += " (no heat map)"
            _show_image(axes, _apply_heat_map(thumbnail, heat_map), caption, "black" if correct else "firebrick")
    for axes, name in zip(rows[0], ("Image", *maps), strict=True):
        axes.set_title(_wrap(name, 18))
    return figure


def _show_image(axes: Axes, image: Image.Image, caption: str, colour: str) -> None:
    axes.imshow(image, interpolation="none")
    axes.set_xlabel(_wrap(caption, 22), color=colour)
    axes.spines[:].set_visible(False)


def _apply_heat_map(image: Image.Image, heat_map: HeatMap) -> Image.Image:
    """Returns the whole image under its heat map, and grey where the model did not see it."""
    canvas = image.convert("L").convert("RGB")
    if heat_map.values is not None:
        width, height = image.size
        left, top, right, bottom = np.multiply(heat_map.window, (width, height, width, height))
        box = (math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))
        canvas.paste(overlay(image.crop(box), heat_map.values), box[:2])
    return canvas


def _heat_map_numbers(shown: Shown, maps: Mapping[str, Sequence[HeatMap]]) -> Iterator[Sequence[object]]:
    yield "run", "path", "class", "prediction", "x", "y", "heat"
    for label, run_maps in maps.items():
        for path, true_class, heat_map in zip(shown.paths, shown.classes, run_maps, strict=True):
            names = (label, path, true_class, heat_map.prediction)
            if heat_map.values is None:
                yield *names, "", "", ""
                continue
            left, top, right, bottom = heat_map.window
            side = len(heat_map.values)
            for (row, column), value in np.ndenumerate(heat_map.values):
                x = left + (right - left) * (column + 0.5) / side
                y = top + (bottom - top) * (row + 0.5) / side
                yield *names, round(x, 4), round(y, 4), round(float(value), 4)


def _series_style(index: int, count: int) -> dict[str, Any]:
    """Returns the colour and marker of one of `count` series. The marker changes when the colours run out."""
    colours = matplotlib.colormaps["tab10" if count <= 10 else "tab20"]
    return {"color": colours(index % colours.N), "marker": "o^sD"[index // 20 % 4]}


def _add_legend(axes: Axes, handles: Mapping[str, Artist]) -> None:
    axes.legend(handles.values(), map(_wrap, handles), loc="center left", bbox_to_anchor=(1, 0.5))


def _wrap(name: str, width: int = 30) -> str:
    return textwrap.fill(name, width, max_lines=3, placeholder="…")
