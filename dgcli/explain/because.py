"""The occlusion test: hides regions of an image in turn, and measures how far the prediction's margin drops.

The margin is the predicted class's logit minus the runner-up's. A point is x and y from 0 to 1, in what the model sees.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.devices import one_core_per_call
from dgcli.core.process import usable_cores
from dgcli.core.runtime import Unsupported
from dgcli.core.threads import in_threads
from dgcli.explain.patches import CENTRES
from dgcli.models.model import Model
from dgcli.models.patch_grid import SIDE

RADIUS = 0.12
"""The radius of a region, as a fraction of the side of the model's input."""

_REGIONS = 6
_MIN_UNCLAIMED_REGIONS = 3
_EXTRA_REGIONS = 3
_WEAK_DROP_FRACTION = 0.2
"""If no region lowers the margin by this fraction, the extra regions are tried."""
_MIN_SPACING = 1.5 * RADIUS
_BLUR = 0.4 * RADIUS
"""The standard deviation of the Gaussian that spreads a region's surroundings into it."""
_MAX_THREADS = 16

# A region is a reason if its drop in margin reaches all three.
_MIN_DROP = 0.1
_MIN_DROP_FRACTION = 0.1
_MIN_RATIO_TO_OTHERS = 2.0
_MIN_JOINT_DROP_FRACTION = 1 / 3
"""Regions that are hidden together must take more of the margin."""
_MOST_TOGETHER = 3


@dataclass(frozen=True)
class Occlusion:
    """The result of hiding one region."""

    point: tuple[float, float]
    drop: float
    drop_elsewhere: float
    """The mean drop in margin for the regions that do not overlap this one."""
    decisive: bool


@dataclass(frozen=True)
class JointOcclusion:
    """The result of hiding several regions at once, and of hiding as many others."""

    regions: list[int]
    drop: float
    drop_elsewhere: float


class OcclusionTest:
    """Runs a model on copies of an image that each have one region hidden."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._backbone = _openvino_backbone(model)

    def __call__(self, pixels: Tensor, points: Tensor, predicted: int, runner_up: int) -> list[Occlusion]:
        """Returns a result for each point, followed by those of a few more regions if none mattered much."""
        margins_of = partial(self.margins, predicted=predicted, runner_up=runner_up)
        margins = margins_of(torch.cat([pixels[None], occlude(pixels, points)]))
        # Grad-CAM misses a cue that acts by silencing features, as a dark mark does.
        if margins[1:].min() > (1 - _WEAK_DROP_FRACTION) * margins[0]:
            points = _add_conspicuous_points(points, pixels)
            margins = torch.cat([margins, margins_of(occlude(pixels, points[-_EXTRA_REGIONS:]))])
        margin = float(margins[0])
        drops = margin - margins[1:]
        # Where most discs lower the margin, a flat disc may itself be evidence, as a defect in a solar cell is.
        if drops.median() >= _MIN_DROP_FRACTION * margin:
            inpainted = judge(points, margin, drops=margin - margins_of(_inpaint(pixels, points)))
            if any(occlusion.decisive for occlusion in inpainted):
                return inpainted
        return judge(points, margin, drops)

    def together(
        self, pixels: Tensor, occlusions: list[Occlusion], predicted: int, runner_up: int
    ) -> JointOcclusion | None:
        """Returns the fewest of the regions that mattered most which are a reason when hidden at once, if any are."""
        ranked = _apart(occlusions, sorted(range(len(occlusions)), key=lambda index: -occlusions[index].drop))
        points = torch.tensor([occlusions[index].point for index in ranked])
        for count in range(2, min(_MOST_TOGETHER, len(ranked) // 2) + 1):
            images = [pixels, _occlude_all(pixels, points[:count]), _occlude_all(pixels, points[count : 2 * count])]
            margin, without_these, without_others = self.margins(torch.stack(images), predicted, runner_up).tolist()
            joint = JointOcclusion(ranked[:count], margin - without_these, margin - without_others)
            least = max(_MIN_DROP, _MIN_JOINT_DROP_FRACTION * margin, _MIN_RATIO_TO_OTHERS * joint.drop_elsewhere)
            if joint.drop >= least:
                return joint
        return None

    def margins(self, pixels: Tensor, predicted: int, runner_up: int) -> Tensor:
        """Returns the margin in each of N images."""
        logits = self.logits(pixels)
        return logits[:, predicted] - logits[:, runner_up]

    @torch.no_grad()
    def logits(self, pixels: Tensor) -> Tensor:
        """Returns the logits on the CPU, for N x S x S x 3 bytes."""
        return self.model.logits(self._features(pixels)).cpu()

    def _features(self, pixels: Tensor) -> Tensor:
        if self._backbone is None:
            return self.model.features(pixels.to(self.model.device))
        with one_core_per_call():
            return self.model.network.features(self._backbone(pixels))


def _openvino_backbone(model: Model) -> Callable[[Tensor], Tensor] | None:
    """Returns the frozen backbone as a function of pixels, if OpenVINO computed all of the run's features."""
    extractor = model.extractor
    if not extractor or not extractor.can_use_openvino or set(extractor.runtimes) != {"openvino"}:
        return None
    threads = min(usable_cores(), _MAX_THREADS)
    with suppress(Unsupported):  # PyTorch measures the same, more slowly
        backbone = extractor.in_openvino(model.preprocessing, threads)
        return lambda pixels: torch.cat(list(in_threads(backbone, pixels.split(1), threads)))
    return None


def choose_points(given: Tensor, contrast: Tensor, objectness: Tensor) -> Tensor:
    """Returns the centres of the regions to hide: those given, two peaks of `contrast`, and others on the object.

    Args:
        given: The places of the claims, and of any shortcut.
        contrast: For each patch, how much it favours the predicted class over the runner-up.
        objectness: For each patch, how much it seems to belong to the object.
    """
    off_centre = 1e-3 * (CENTRES - 0.5).norm(dim=1)  # breaks ties
    # The strongest evidence is tried even beside a claim, whose region may only graze it.
    points = _add_best_point(given, contrast - off_centre, spacing=RADIUS / 2)
    points = _add_best_point(points, contrast - off_centre)
    while len(points) < max(_REGIONS, len(given) + _MIN_UNCLAIMED_REGIONS):
        points = _add_best_point(points, objectness - off_centre)
    return points


def _add_conspicuous_points(points: Tensor, pixels: Tensor) -> Tensor:
    """Appends the untried places where the image differs most from its mean colour."""
    difference = (pixels.float() - pixels.float().mean((0, 1))).abs().sum(2)
    by_patch = F.adaptive_avg_pool2d(difference[None], SIDE)
    scores = F.avg_pool2d(by_patch, kernel_size=3, stride=1, padding=1).flatten()
    for _ in range(_EXTRA_REGIONS):
        points = _add_best_point(points, scores)
    return points


def _add_best_point(points: Tensor, scores: Tensor, spacing: float = _MIN_SPACING) -> Tensor:
    """Appends the centre of the highest-scoring patch that is at least `spacing` from all of `points`."""
    too_close = (torch.cdist(CENTRES, points) < spacing).any(1)
    return torch.cat([points, CENTRES[scores.masked_fill(too_close, -1).argmax(), None]])


def occlude(pixels: Tensor, points: Tensor) -> Tensor:
    """Returns a copy of an S x S x 3 image for each point, with a soft disc of its mean colour there."""
    return torch.lerp(pixels.float(), pixels.float().mean((0, 1)), _discs(points, len(pixels))).round().byte()


def _inpaint(pixels: Tensor, points: Tensor) -> Tensor:
    """Returns a copy of an S x S x 3 image for each point, with a soft disc of the surrounding colours there."""
    size = len(pixels)
    discs = _discs(points, size)
    offsets = (torch.arange(size) - torch.arange(size)[:, None]) / size
    gaussian = torch.exp(-0.5 * (offsets / _BLUR) ** 2)

    def blur(images: Tensor) -> Tensor:
        return (gaussian @ images.movedim(3, 1) @ gaussian).movedim(1, 3)

    outside = (discs == 0).float()
    surroundings = blur(pixels * outside) / blur(outside)
    return torch.lerp(pixels.float(), surroundings, discs).round().byte().contiguous()


def _discs(points: Tensor, size: int) -> Tensor:
    """Returns the opacity of a soft disc around each point: N x size x size x 1."""
    positions = (torch.arange(size) + 0.5) / size
    distances = torch.hypot(positions - points[:, 0, None, None], positions[:, None] - points[:, 1, None, None])
    return (0.5 + 4 * (1 - distances / RADIUS)).clamp(0, 1)[..., None]


def _occlude_all(pixels: Tensor, points: Tensor) -> Tensor:
    for point in points:
        pixels = occlude(pixels, point[None])[0]
    return pixels


def judge(points: Tensor, margin: float, drops: Tensor) -> list[Occlusion]:
    """Decides which regions are reasons, by comparing each one's drop in margin with the others'."""
    apart = torch.cdist(points, points) >= RADIUS
    elsewhere = (drops * apart).sum(1) / apart.sum(1).clamp(min=1)
    min_drop = max(_MIN_DROP_FRACTION * abs(margin), _MIN_DROP)
    decisive = drops >= (_MIN_RATIO_TO_OTHERS * elsewhere).clamp(min=min_drop)
    return [
        Occlusion((x, y), float(drops[index]), float(elsewhere[index]), bool(decisive[index]))
        for index, (x, y) in enumerate(points.tolist())
    ]


def distinct_reasons(occlusions: list[Occlusion], claims: int) -> list[int]:
    """Returns the indices of the decisive regions, largest drop first, without those that repeat a place.

    The first `claims` regions lie on claims. They have names, so they are preferred to any region that they overlap.
    """
    decisive = [index for index, occlusion in enumerate(occlusions) if occlusion.decisive]
    decisive.sort(key=lambda index: -occlusions[index].drop)
    kept = _apart(occlusions, sorted(decisive, key=lambda index: index >= claims))
    return [index for index in decisive if index in kept]


def _apart(occlusions: list[Occlusion], preferred: list[int]) -> list[int]:
    """Returns those of the indices whose region is not mostly that of an earlier one."""
    kept: list[int] = []
    for index in preferred:
        if all(math.dist(occlusions[index].point, occlusions[other].point) >= _MIN_SPACING for other in kept):
            kept.append(index)
    return kept
