"""The papers' figures: t-SNE of features and rationales, and the sample-to-centre curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from dgcli.core.files import replacing
from dgcli.core.names import readable
from dgcli.runs.records import LogLine

_LEGEND_ENTRIES = 12
_PLAIN_TEXT: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def rationale_coordinates(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """N x D points as far apart as the N flattened C x D rationales."""
    return features * np.linalg.norm(weights, axis=0)


def draw_tsne(
    path: Path, features: np.ndarray, weights: np.ndarray, classes: Sequence[str], domains: Sequence[str]
) -> None:
    """`classes` and `domains` name each row of `features`."""
    with matplotlib.rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(10, 8), layout="constrained")
        spaces = {"Features": features, "Rationales": rationale_coordinates(features, weights)}
        for column, (name, points) in zip(figure.subplots(2, 2).T, spaces.items(), strict=True):
            tsne = TSNE(perplexity=min(30, (len(points) - 1) / 3), max_iter=500, init="random", random_state=0)
            placed = tsne.fit_transform(points)
            _scatter(column[0], placed, [readable(c) for c in classes], f"{name} by class", legend=name == "Rationales")
            _scatter(column[1], placed, domains, f"{name} by domain", legend=name == "Rationales")
        _save(figure, path)


def _scatter(axes: Axes, points: np.ndarray, names: Sequence[str], title: str, *, legend: bool) -> None:
    kinds, column = list(dict.fromkeys(names)), np.array(names)
    x, y = points.T
    colours = matplotlib.colormaps["tab10" if len(kinds) <= 10 else "tab20"]
    marks = [
        axes.scatter(
            x[column == kind], y[column == kind], s=12, color=colours(n % colours.N), marker="o^sD"[n // 20 % 4], lw=0
        )
        for n, kind in enumerate(kinds)
    ]
    axes.set(title=title, xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    if legend and len(kinds) <= _LEGEND_ENTRIES:
        axes.legend(marks, [kind[:30] for kind in kinds], loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def draw_centres(path: Path, log: Sequence[LogLine]) -> None:
    with matplotlib.rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(10, 2.8), layout="constrained")
        for axes, kind in zip(figure.subplots(1, 3), ("rationale", "feature", "logit"), strict=True):
            axes.plot([entry.step for entry in log], [entry.centres[kind] for entry in log], marker=".")
            axes.set(title=f"{kind.capitalize()} to its class's centre", xlabel="step", ylim=(0, None))
        _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=100)
