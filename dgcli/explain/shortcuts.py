"""What a model relies on across its sources, and whether that is a shortcut such as a mark in a corner.

The test takes two training images of one source and different classes, and copies one zone of the second into the
first. The zone's share is how far that moves the margin between their classes, from the first's value to the second's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from dgcli.core.progress import progress
from dgcli.data.batching import in_batches
from dgcli.data.transforms import Box
from dgcli.explain import wording
from dgcli.explain.because import OcclusionTest
from dgcli.explain.results import Reliance, Shortcut
from dgcli.explain.subjects import Subjects

_GRID = 4
_WINDOW = 0.31
"""The side of a window. Neighbours overlap, so that a small mark lies wholly in one."""
_BORDER = 0.06
_BACKGROUND_DISTANCE = 40
"""How far from the border's colour a pixel is still background, in levels of 255."""

_MOST_SOURCES = 6
_SCREENING_COUPLES = 5
_COUPLES = 18
_FEWEST_COUPLES = 6
"""In each source. A couple is tested in both directions."""
_SUSPECTS = 3
_BATCH_SIZE = 16

_LEAST_AUROC = 0.75
"""Below it, a source's right answers are largely luck. Any change undoes luck, so every zone would seem to matter."""
_SHORTCUT_SHARE = 0.3
_SHORTCUT_SHARE_IN_ONE_SOURCE = 0.4

Swap = Callable[[Tensor, Tensor], Tensor]
"""Takes two batches of N x S x S x 3 bytes, and returns the first with something of the second."""


@dataclass(frozen=True)
class _Pairs:
    """Images, of which each is the donor of its neighbour: rows 0 and 1, rows 2 and 3, and so on."""

    pixels: Tensor
    labels: Tensor
    sources: np.ndarray
    position: np.ndarray
    """Each couple's number within its source."""

    def first(self, couples: int) -> "_Pairs":
        return self[self.position < couples]

    def __getitem__(self, mask: np.ndarray) -> "_Pairs":
        return _Pairs(self.pixels[mask], self.labels[mask], self.sources[mask], self.position[mask])

    @property
    def donors(self) -> Tensor:
        return torch.arange(len(self.labels)) ^ 1


class _Swapper:
    """Measures zones on some pairs."""

    def __init__(self, test: OcclusionTest, pairs: _Pairs) -> None:
        self.test = test
        self.pairs = pairs
        self.before = self._margins(pairs.pixels)
        self.gaps = -self.before[pairs.donors.numpy()] - self.before

    def _margins(self, pixels: Tensor) -> np.ndarray:
        """Returns the logit of each donor's class, less that of the image's own."""
        pairs = self.pairs
        rows = np.arange(len(pixels))
        logits = torch.cat([self.test.logits(pixels[batch]) for batch in in_batches(rows, _BATCH_SIZE)])
        return (logits[rows, pairs.labels[pairs.donors]] - logits[rows, pairs.labels]).numpy()

    def shares(self, swap: Swap) -> dict[str, float]:
        """Returns a zone's share in each source."""
        pairs = self.pairs
        moved = self._margins(swap(pairs.pixels, pairs.pixels[pairs.donors])) - self.before
        by_source = {str(name): pairs.sources == name for name in np.unique(pairs.sources)}
        return {name: float(moved[rows].sum() / max(self.gaps[rows].sum(), 1e-6)) for name, rows in by_source.items()}


def measure_reliance(test: OcclusionTest, training: Subjects) -> Reliance | None:
    """Returns where the model reads the class, or None if it tells the classes apart in no source."""
    pairs = _draw_pairs(training)
    if pairs is None:
        return None
    windows = _windows((0, 0, 1, 1), _WINDOW, _GRID)
    inner = [box for box in windows if min(box) > 0.01 and max(box) < 0.99]
    swaps: dict[Box | str, Swap] = {box: partial(_swap_box, box) for box in windows}
    swaps |= {"border": _swap_border, "background": _swap_background}

    with progress("Looking for shortcuts", len(swaps) + _SUSPECTS + 1) as meter:
        sources = len(np.unique(pairs.sources))
        screening = _Swapper(test, pairs.first(max(1, round(_SCREENING_COUPLES / sources))))
        shares = {}
        for zone, swap in swaps.items():
            shares[zone] = screening.shares(swap)
            meter.advance()
        ranked = sorted(swaps, key=lambda zone: -max(shares[zone].values()))
        suspects = [zone for zone in ranked if zone not in inner][:_SUSPECTS]
        centre = max(inner, key=lambda box: _mean(shares[box]))
        swapper = _Swapper(test, pairs)
        for zone in (centre, *suspects):
            shares[zone] = swapper.shares(swaps[zone])
            meter.advance()

    shortcuts = []
    # The smallest first: a mark lies in the border too, and the border in the background.
    suspects.sort(key=lambda zone: (zone == "background", zone == "border", -max(shares[zone].values())))
    for zone in suspects:
        in_sources = _shortcut_sources(shares[zone], shares[centre])
        if in_sources:
            shortcuts.append(_describe(zone, shares[zone], in_sources, test, pairs))
            break
    outer = max(_mean(shares[zone]) for zone in suspects)
    return {
        "pairs": len(pairs.labels),
        "grid": np.reshape([_mean(shares[box]) for box in windows], (_GRID, _GRID)).round(3).tolist(),
        "shortcuts": shortcuts,
        "summary": wording.reliance(shortcuts, sources, centre=_mean(shares[centre]), outer=outer),
    }


def _shortcut_sources(of_zone: dict[str, float], of_centre: dict[str, float]) -> list[str]:
    """Returns the sources in which a zone is a shortcut."""
    is_general = _mean(of_zone) >= max(_SHORTCUT_SHARE, _mean(of_centre))
    least = _SHORTCUT_SHARE / 2 if is_general else _SHORTCUT_SHARE_IN_ONE_SOURCE
    return [name for name, share in of_zone.items() if share >= least and (is_general or share > 2 * of_centre[name])]


def _describe(
    zone: Box | str, shares: dict[str, float], sources: list[str], test: OcclusionTest, pairs: _Pairs
) -> Shortcut:
    share = _mean({name: shares[name] for name in sources})
    if isinstance(zone, str):
        return {"kind": zone, "share": share, "sources": sources, "point": None}
    # Smaller windows say where in this one the mark is.
    swapper = _Swapper(test, pairs[np.isin(pairs.sources, sources)].first(max(1, _FEWEST_COUPLES // len(sources))))
    boxes = _windows(zone, _WINDOW / 2, 3)
    weights = np.clip([_mean(swapper.shares(partial(_swap_box, box))) for box in boxes], 1e-3, None) ** 2
    left, top, right, bottom = np.average(boxes, 0, weights).tolist()
    return {"kind": "region", "share": share, "sources": sources, "point": [(left + right) / 2, (top + bottom) / 2]}


def _mean(shares: dict[str, float]) -> float:
    return float(np.mean(list(shares.values())))


def _draw_pairs(training: Subjects) -> _Pairs | None:
    assert training.labels is not None and training.domains is not None
    labels = training.labels
    domains = np.array(training.domains)
    is_right = training.predicted.numpy() == labels
    names, sizes = np.unique(domains[is_right], return_counts=True)
    largest_first = names[np.argsort(-sizes, kind="stable")]
    logits = training.logits.numpy()
    learnt = [name for name in largest_first if _is_learnt(logits[domains == name], labels[domains == name])]
    sources = learnt[:_MOST_SOURCES]
    rng = np.random.default_rng(0)
    rows = []
    positions = []
    for name in sources:
        in_source = np.flatnonzero(is_right & (domains == name))
        classes = np.unique(labels[in_source])
        couples = max(_FEWEST_COUPLES, _COUPLES // len(sources)) if len(classes) > 1 else 0
        for position in range(couples):
            rows += [rng.choice(in_source[labels[in_source] == label]) for label in rng.choice(classes, 2, False)]
            positions += [position, position]
    if not rows:
        return None
    return _Pairs(training.pixels(np.array(rows)), torch.from_numpy(labels[rows]), domains[rows], np.array(positions))


def _is_learnt(logits: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether each class's logit, on average, ranks that class's images well above the others."""
    classes = np.unique(labels)
    if len(classes) < 2:
        return False
    centred = logits - logits.mean(1, keepdims=True)
    return fmean(roc_auc_score(labels == label, centred[:, label]) for label in classes) >= _LEAST_AUROC


def _windows(area: Box, side: float, count: int) -> list[Box]:
    """Returns `count` x `count` squares that cover an area, row after row."""
    left, top, right, bottom = area
    tops = np.linspace(top, bottom - side, count).tolist()
    lefts = np.linspace(left, right - side, count).tolist()
    return [(x, y, x + side, y + side) for y, x in product(tops, lefts)]


def _swap_box(box: Box, images: Tensor, donors: Tensor) -> Tensor:
    left, top, right, bottom = (round(edge * images.shape[1]) for edge in box)
    swapped = images.clone()
    swapped[:, top:bottom, left:right] = donors[:, top:bottom, left:right]
    return swapped


def _swap_border(images: Tensor, donors: Tensor) -> Tensor:
    return _swap_box((_BORDER, _BORDER, 1 - _BORDER, 1 - _BORDER), donors, images)


def _swap_background(images: Tensor, donors: Tensor) -> Tensor:
    """Shifts the pixels that have the colour of the image's border, to the colour of the donor's."""
    own = _border_colour(images)
    distances = (images - own).norm(dim=3, keepdim=True)
    is_background = (2 - distances / _BACKGROUND_DISTANCE).clamp(0, 1)
    return (images + is_background * (_border_colour(donors) - own)).round().clamp(0, 255).byte()


def _border_colour(images: Tensor) -> Tensor:
    edges = torch.cat([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], 1)
    return edges.float().median(1).values[:, None, None]
