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
from matplotlib.ticker import MaxNLocator
from PIL import Image
from sklearn.manifold import TSNE

from dgcli.core.names import readable
from dgcli.data.transforms import Box
from dgcli.explain.pictures import overlay
from dgcli.explain.plot_files import plotting
from dgcli.runs.records import LogLine

FEWEST_POINTS = 4

_LEGEND_ENTRIES = 12
_LONGEST_NAME = 30
_DISTANCES = ("rationale", "feature", "logit")
_LINEAR_RANGE = 30
"""Curves whose values span a larger ratio get a logarithmic axis."""
_PICTURE_SIDE = 300


@dataclass(frozen=True)
class Shown:
    """The images in a figure, one entry each."""

    paths: Sequence[str]
    classes: Sequence[str]
    domains: Sequence[str]


@dataclass(frozen=True)
class HeatMap:
    values: np.ndarray | None
    """A square grid of 0 to 1, or None for a backbone that gives none."""
    window: Box
    """The part of the image that it covers, in fractions."""
    prediction: str


def rationale_coordinates(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """N x D points as far apart as the N flattened C x D rationales."""
    return features * np.linalg.norm(weights, axis=0)


def draw_tsne(stem: Path, panels: Mapping[str, np.ndarray], shown: Shown, panel_size: float) -> None:
    """A column for each panel's points, coloured by class above and by domain below."""
    tsne = TSNE(perplexity=min(30, (len(shown.paths) - 1) / 3), max_iter=500, init="random", random_state=0)
    placed = {name: tsne.fit_transform(points) for name, points in panels.items()}
    numbers = [("panel", "path", "class", "domain", "x", "y")] + [
        (name, *about, *place)
        for name, places in placed.items()
        for *about, place in zip(shown.paths, shown.classes, shown.domains, places, strict=True)
    ]
    with plotting(stem, (panel_size * len(panels) + 1.5, 2 * panel_size), numbers) as figure:
        rows = figure.subplots(2, len(panels), squeeze=False)
        colourings = {"class": [readable(name) for name in shown.classes], "domain": shown.domains}
        for row, (kind, names) in zip(rows, colourings.items(), strict=True):
            for axes, places in zip(row, placed.values(), strict=True):
                marks = _scatter(axes, places, names)
            row[0].set_ylabel(f"By {kind}")
            if len(marks) <= _LEGEND_ENTRIES:
                _legend(row[-1], marks)
        for axes, name in zip(rows[0], panels, strict=True):
            axes.set_title(_wrapped(name))


def _scatter(axes: Axes, points: np.ndarray, names: Sequence[str]) -> dict[str, Artist]:
    kinds, column = sorted(set(names)), np.array(names)
    x, y = points.T
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.85")
    return {
        kind: axes.scatter(x[column == kind], y[column == kind], s=12, lw=0, **_look(number, len(kinds)))
        for number, kind in enumerate(kinds)
    }


def _look(number: int, count: int) -> dict[str, Any]:
    colours = matplotlib.colormaps["tab10" if count <= 10 else "tab20"]
    return {"color": colours(number % colours.N), "marker": "o^sD"[number // 20 % 4]}


def _legend(axes: Axes, marks: Mapping[str, Artist]) -> None:
    axes.legend(marks.values(), map(_wrapped, marks), loc="center left", bbox_to_anchor=(1, 0.5))


def _wrapped(name: str, width: int = _LONGEST_NAME) -> str:
    return textwrap.fill(name, width, max_lines=3, placeholder="…")


def draw_centres(stem: Path, logs: Mapping[str, Sequence[LogLine]]) -> None:
    """A curve for each log, under its run's label."""
    numbers = [("run", "step", *_DISTANCES)] + [
        (label, line.step, *(line.centres[kind] for kind in _DISTANCES)) for label, log in logs.items() for line in log
    ]
    with plotting(stem, (10, max(2.8, 0.2 * len(logs))), numbers) as figure:
        for axes, kind in zip(figure.subplots(1, 3), _DISTANCES, strict=True):
            curves: dict[str, Artist] = {}
            for number, (label, log) in enumerate(logs.items()):
                steps, distances = [line.step for line in log], [line.centres[kind] for line in log]
                (curves[label],) = axes.plot(steps, distances, markersize=3, **_look(number, len(logs)))
            values = [line.centres[kind] for log in logs.values() for line in log]
            if 0 < min(values) * _LINEAR_RANGE < max(values) < math.inf:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are mathtext, which is off
                axes.yaxis.set_minor_formatter("")
            else:
                axes.set_ylim(0, None)
            axes.set(title=f"{kind.capitalize()} to its class's centre", xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if len(logs) > 1:
            _legend(axes, curves)


def draw_heat_maps(
    stem: Path, images: Sequence[Image.Image], shown: Shown, maps: Mapping[str, Sequence[HeatMap]]
) -> None:
    """A row for each image: the image, and then each run's map over it, with that run's prediction."""
    with plotting(stem, (1.7 * (len(maps) + 1), 1.8 * len(images) + 0.4), _heat_numbers(shown, maps)) as figure:
        rows = figure.subplots(len(images), len(maps) + 1, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for number, (row, image) in enumerate(zip(rows, images, strict=True)):
            scale, truth = _PICTURE_SIDE / max(image.size), shown.classes[number]
            picture = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)))
            _show(row[0], picture, readable(truth), "black")
            for axes, own in zip(row[1:], maps.values(), strict=True):
                heat = own[number]
                caption = f"{'✓' if heat.prediction == truth else '✗'} {readable(heat.prediction)}"
                caption += " (no heat map)" if heat.values is None else ""
                _show(axes, _with_heat(picture, heat), caption, "black" if heat.prediction == truth else "firebrick")
        for axes, name in zip(rows[0], ("Image", *maps), strict=True):
            axes.set_title(_wrapped(name, 18))


def _show(axes: Axes, picture: Image.Image, caption: str, colour: str) -> None:
    axes.imshow(picture, interpolation="none")
    axes.set_xlabel(_wrapped(caption, 22), color=colour)
    axes.spines[:].set_visible(False)


def _with_heat(picture: Image.Image, heat: HeatMap) -> Image.Image:
    """The whole image, grey where the model did not see it."""
    whole = picture.convert("L").convert("RGB")
    if heat.values is not None:
        left, top, right, bottom = np.multiply(heat.window, picture.size * 2)
        box = (math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))
        whole.paste(overlay(picture.crop(box), heat.values), box[:2])
    return whole


def _heat_numbers(shown: Shown, maps: Mapping[str, Sequence[HeatMap]]) -> Iterator[Sequence[object]]:
    yield "run", "path", "class", "prediction", "x", "y", "heat"
    for label, own in maps.items():
        for path, truth, heat in zip(shown.paths, shown.classes, own, strict=True):
            if heat.values is None:
                yield label, path, truth, heat.prediction, "", "", ""
                continue
            (left, top, right, bottom), side = heat.window, len(heat.values)
            for (row, column), value in np.ndenumerate(heat.values):
                x, y = left + (right - left) * (column + 0.5) / side, top + (bottom - top) * (row + 0.5) / side
                yield label, path, truth, heat.prediction, round(x, 4), round(y, 4), round(float(value), 4)
