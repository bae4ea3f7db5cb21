"""Cheap measurements on a network before it is fine-tuned: how much of the image to show it, and how to augment."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from dgcli.auto.label_check import check_label
from dgcli.auto.probes import cross_validated_logits, standardized
from dgcli.auto.sample import rank_within
from dgcli.auto.scoreboard import Score, Scoreboard
from dgcli.config.run_config import RunConfig
from dgcli.core.devices import autocast, memory_format
from dgcli.core.progress import Meter, progress
from dgcli.core.seeds import seeded_rng
from dgcli.data.batching import in_batches
from dgcli.data.loader import ImageInputs
from dgcli.data.transforms import Preprocessing
from dgcli.dataset.images import open_rgb
from dgcli.models.backbones import identity_of, load_backbone
from dgcli.models.backbones.base import Backbone
from dgcli.models.network import reshaped
from dgcli.runs.records import LabelCheck

_STRENGTHS = (1, 0.1)
_LABEL_STRENGTH = 0.1
_LABEL_FOLDS = 3
_KEPT_SIDE = 320
"""The sample's images are decoded once, and kept at no more than this side."""
_GREY_CHROMA = 2
"""An image whose channels differ by less than this on average, of 255, has no colour."""


class PatchProbes:
    """Fits linear probes on the sample's features, for configs that differ in their network or their framing."""

    def __init__(self, board: Scoreboard) -> None:
        self.board = board
        self._loaded: tuple[object, Backbone] | None = None

    def score(self, config: RunConfig, count: int, settings: dict[str, Any]) -> Score:
        """Returns the score of a probe on the sample's first images, with each fold left out in turn."""
        board = self.board
        sample = board.sample
        positions = np.arange(count)

        def compute() -> Score:
            with progress("Probing", count) as meter:
                features = self._features(config, count, None, lambda backbone, images: backbone(images), meter)
            zero = torch.zeros(len(sample.classes), features.shape[1])
            all_logits = cross_validated_logits(
                standardized(features),
                sample.labels[:count],
                sample.folds[:count],
                zero,
                _STRENGTHS,
                config.is_balanced,
            )
            described = {"backbone": config.backbone, "kind": "probe", "settings": settings}
            scores = [board.score(logits, positions, **described) for logits in all_logits]
            return max(scores, key=lambda score: score.accuracy)

        return board.measure(["probe", _key(config), count, settings], Score, compute)

    def label_checks(self, config: RunConfig, count: int, augmentations: Sequence[str]) -> dict[str, LabelCheck]:
        """Returns, for each augmentation, whether a probe that learns from its images can still classify plain ones.

        Every source is in every fold, since the question is about the label and not about the shift.
        """
        sample = self.board.sample
        labels = sample.labels[:count]
        folds = rank_within(labels) % _LABEL_FOLDS

        def hits(plain: Tensor, augmented: Tensor) -> np.ndarray:
            zero = torch.zeros(len(sample.classes), plain.shape[1])
            scored, fitted = (standardized(features, like=augmented) for features in (plain, augmented))
            (logits,) = cross_validated_logits(scored, labels, folds, zero, [_LABEL_STRENGTH], True, fitted)
            return logits.argmax(1).numpy() == labels

        def compute() -> dict[str, LabelCheck]:
            checks = {}
            with progress("Checking augmentations", count * (1 + len(augmentations))) as meter:
                plain = self._features(config, count, None, _by_quadrant, meter)
                plain_hits = hits(plain, plain)
                for name in augmentations:
                    augmented = self._features(config, count, name, _by_quadrant, meter)
                    checks[name] = check_label(labels, plain_hits, hits(plain, augmented))
            return checks

        return self.board.measure(["labels", _key(config), count, augmentations], dict[str, LabelCheck], compute)

    def has_colour(self) -> bool:
        def compute() -> bool:
            chroma = [np.ptp(np.asarray(image.reduce(4)), axis=2).mean() for image in self._images]
            return bool(max(chroma) >= _GREY_CHROMA)

        return self.board.measure("colour", bool, compute)

    def _features(
        self,
        config: RunConfig,
        count: int,
        augmentation: str | None,
        pool: Callable[[Backbone, Tensor], Tensor],
        meter: Meter,
    ) -> Tensor:
        device = self.board.device
        backbone = self._backbone(config)
        preprocessing = replace(_preprocessing(config), mean=backbone.spec.mean, std=backbone.spec.std)
        inputs = _KeptImages(self._images, preprocessing, device)
        inputs.augment = [augmentation] if augmentation else None
        rng = seeded_rng(0, "label check") if augmentation else None
        features = []
        with torch.no_grad():
            for positions in in_batches(np.arange(count), inputs.batch_size):
                images = inputs.load(positions, rng)
                with autocast(device, config.precision):
                    features.append(pool(backbone, images).float().cpu())
                meter.advance(len(positions))
        return torch.cat(features)

    def _backbone(self, config: RunConfig) -> Backbone:
        key = (config.backbone, config.image_size, config.depth)
        if self._loaded is None or self._loaded[0] != key:
            backbone = reshaped(load_backbone(config.backbone, config.image_size), config.depth, "patches")
            device = self.board.device
            self._loaded = key, backbone.eval().to(memory_format=memory_format(device)).to(device)
        return self._loaded[1]

    @cached_property
    def _images(self) -> list[Image.Image]:
        dataset = self.board.config.dataset
        images = []
        for row in self.board.sample.rows:
            image = open_rgb(dataset.image_path(row), dataset.decoding, dataset.scale)
            image.thumbnail((_KEPT_SIDE, _KEPT_SIDE), Image.Resampling.BILINEAR)
            images.append(image)
        return images


class _KeptImages(ImageInputs):
    """Loads images that are in memory, by their position in a list."""

    def __init__(self, images: list[Image.Image], preprocessing: Preprocessing, device: torch.device) -> None:
        super().__init__(lambda index: Path(str(index)), "faithful", preprocessing, device, workers=1)
        self.images = images

    def _open(self, index: int) -> Image.Image:
        return self.images[index]


def _preprocessing(config: RunConfig) -> Preprocessing:
    return Preprocessing(config.image_size, config.augmentation, (), (), center_crop=config.center_crop)


def _key(config: RunConfig) -> list[object]:
    return [identity_of(config.backbone), config.depth, config.image_size, config.augmentation, config.center_crop]


def _by_quadrant(backbone: Backbone, images: Tensor) -> Tensor:
    """Returns the features, and how those of the left and right, and of the top and bottom halves differ.

    Pooled features hardly change when an image is mirrored, and could not show that its label does.
    """
    features, grid = backbone.forward_with_grid(images)
    quadrants = F.adaptive_avg_pool2d(grid.float(), 2)
    across = quadrants.diff(dim=3).mean(2).flatten(1)
    down = quadrants.diff(dim=2).mean(3).flatten(1)
    return torch.cat([features, across, down], 1)
