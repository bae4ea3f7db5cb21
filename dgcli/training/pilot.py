"""The pilot: on the sources alone, which frozen backbone to use, and how strongly to hold the head."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.config.settings import AUTO, Settings
from dgcli.core.documents import Format, RecordFormat
from dgcli.core.errors import UserError
from dgcli.core.files import locked
from dgcli.core.log import say
from dgcli.core.ownership import cache_entry
from dgcli.data.transforms import Preprocessing
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits
from dgcli.models.backbone_names import JOIN
from dgcli.models.backbones.joined import part_specs
from dgcli.models.class_names import are_words, has_text_tower, name_directions
from dgcli.models.frozen import FrozenBackbone
from dgcli.runs.records import Candidate, Pilot
from dgcli.training.linear_head import held_out_logits
from dgcli.training.pilot_sample import PilotSample, draw_sample

BACKBONES = (
    ("hf:google/siglip2-base-patch16-224",),
    ("hf:facebook/dinov2-base", "hf:facebook/dinov2-small"),
)
"""The cheaper first. A second name is tried only if the first cannot be loaded."""

_STRENGTHS = (10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_TIED_LOSS = 0.005
_TIED_ERROR = 0.01
"""Joining backbones more than doubles the time of training and of every prediction."""
_FORMAT = RecordFormat[Pilot](Format("dgcli-pilot", 1, "Delete it."), Pilot)


class _Tried(NamedTuple):
    candidate: Candidate
    errors: np.ndarray
    losses: np.ndarray


def run_pilot(dataset: Dataset, splits: Splits, settings: Settings, device: torch.device, workers: int | None) -> Pilot:
    """The choice is cached, so that all the methods and trials of a table's cell share it."""
    sample = draw_sample(dataset, splits)
    backbones, warnings = _load_candidates(settings, device)
    directions = [_directions(backbone, dataset, sample, settings, warnings) for backbone in backbones]
    preprocessing = Preprocessing(settings.image_size, settings.augmentation, (), (), dataset.scale)
    images = [sample.digests, sample.classes, sample.labels.tolist(), sample.folds.tolist(), dataset.decoding]
    models = [[b.spec.name, b.digest, d is None] for b, d in zip(backbones, directions, strict=True)]
    asked = [asdict(preprocessing), settings.head_init, settings.l2_sp, settings.precision, settings.runtime]
    file = cache_entry("pilots", [images, models, asked, _STRENGTHS, _TIED_LOSS, _TIED_ERROR], ".json")
    with locked(file.with_suffix(".lock"), "the pilot", wait=True):
        with suppress(UserError):  # there is none yet, or a damaged one that is made again
            return _FORMAT.read(file).model_copy(update={"warnings": warnings})
        say(f"Pilot: trying {', '.join(b.spec.name for b in backbones)} on {len(sample.rows):,} source images")
        if dataset.captions:  # the last candidate has all the parts, of which only one's patches are read
            backbones[-1].features(dataset, preprocessing, sample.rows, workers, settings.runtime, keep_patches=True)
        tried = []
        for backbone, names in zip(backbones, directions, strict=True):
            own = replace(preprocessing, mean=backbone.spec.mean, std=backbone.spec.std)
            features = backbone.features(dataset, own, sample.rows, workers, settings.runtime).load(sample.rows)
            tried.append(_best_head(backbone.spec.name, features.cpu(), sample, names, settings))
        pilot = _choose(tried, sample)
        _FORMAT.write(file, pilot)
    return pilot.model_copy(update={"warnings": warnings})


def _load_candidates(settings: Settings, device: torch.device) -> tuple[list[FrozenBackbone], list[str]]:
    def load(name: str) -> FrozenBackbone:
        return FrozenBackbone.named(name, settings.image_size, settings.pretrained, device, settings.precision)

    if settings.backbone != AUTO:
        return [load(settings.backbone)], []
    found, causes = [], {}
    for names in BACKBONES:
        for name in names:
            try:
                found.append(load(name))
                break
            except UserError as error:
                causes[name] = _cause(error)
    if not found:
        repositories = " and ".join(f"`hf download {names[0].removeprefix('hf:')}`" for names in BACKBONES)
        raise UserError(
            f"None of the pilot's backbones can be loaded: {next(iter(causes.values()))} On a machine with a network, "
            f"run {repositories} (1.9 GB), and copy its Hugging Face cache (HF_HOME) here. Or give a --backbone."
        )
    if len(found) > 1 and settings.augmentation != "rxrx1":
        found.append(load(JOIN.join(backbone.spec.name for backbone in found)))
    used = ", ".join(backbone.spec.name for backbone in found)
    return found, [
        f"The pilot chose among {used} only, since {name} cannot be loaded: {why}" for name, why in causes.items()
    ]


def _cause(error: UserError) -> str:
    return f"{' '.join(str(error.__cause__ or error).split())[:160].rstrip('.')}."


def _directions(
    backbone: FrozenBackbone, dataset: Dataset, sample: PilotSample, settings: Settings, warnings: list[str]
) -> Tensor | None:
    can_read = settings.pretrained and any(map(has_text_tower, part_specs(backbone.spec)))
    required = settings.head_init == "class-names"
    if not (can_read and (required or (settings.head_init == AUTO and are_words(dataset.classes)))):
        return None
    try:
        every = name_directions(backbone.spec, dataset.classes, backbone.device)
    except UserError as error:
        if required:
            raise
        warnings.append(f"The class names are not used, since the text tower cannot be loaded: {_cause(error)}")
        return None
    return every[[dataset.classes.index(name) for name in sample.classes]]


def _best_head(name: str, features: Tensor, sample: PilotSample, names: Tensor | None, settings: Settings) -> _Tried:
    """By held-out loss, which tells heads apart where few images are wrong. The most firmly held wins a tie."""
    labels, folds = torch.from_numpy(sample.labels), torch.from_numpy(sample.folds)
    strengths = _STRENGTHS if settings.l2_sp is None else (settings.l2_sp,)
    starts = {False: torch.zeros(len(sample.classes), features.shape[1])}
    if names is not None:
        starts = {True: names} if settings.head_init == "class-names" else {**starts, True: names}
    tried = []
    for from_names, directions in starts.items():
        logits = torch.zeros(len(strengths), len(labels), len(sample.classes))
        for fold in folds.unique() if folds.any() else ():  # one image of each class leaves nothing to hold out
            fitted = held_out_logits(features, labels, folds == fold, directions, strengths)
            logits[:, folds == fold] = torch.stack(list(fitted))
        for strength, own in zip(strengths, logits, strict=True):
            errors, losses = (own.argmax(1) != labels).double(), F.cross_entropy(own, labels, reduction="none")
            scores = Candidate(
                backbone=name,
                class_names=from_names,
                l2_sp=strength,
                accuracy=1 - errors.mean().item(),
                loss=losses.mean().item(),
            )
            tried.append(_Tried(scores, errors.numpy(), losses.numpy()))
    return tried[_first_that_ties([one.losses for one in tried], _TIED_LOSS)]


def _choose(tried: list[_Tried], sample: PilotSample) -> Pilot:
    best = max(tried, key=lambda one: one.candidate.accuracy)
    chosen = tried[_first_that_ties([one.errors for one in tried], _TIED_ERROR)]
    scores = ", ".join(f"{one.candidate.backbone} {100 * one.candidate.accuracy:.1f}%" for one in tried)
    held_out = "each source left out in turn" if sample.by_source else "parts of the one source left out in turn"
    verdict = "it is the most accurate" if chosen is best else "it is cheaper, and ties with the most accurate"
    reason = f"{verdict if len(tried) > 1 else 'no head had a clearly lower loss'}, with {held_out} ({scores})"
    return Pilot(
        chosen=chosen.candidate, reason=reason, images=len(sample.rows), candidates=[t.candidate for t in tried]
    )


def _first_that_ties(costs: list[np.ndarray], margin: float) -> int:
    """With the lowest mean, that is: within `margin`, or one standard error of the difference by image."""
    gaps = np.array(costs) - min(costs, key=np.mean)
    return int(np.argmax(gaps.mean(1) <= np.maximum(margin, gaps.std(1) / np.sqrt(gaps.shape[1]))))


def describe(pilot: Pilot) -> str:
    chosen = pilot.chosen
    start = "the class names" if chosen.class_names else "zero"
    return (
        f"Pilot: chose {chosen.backbone}, with a head from {start} and l2_sp={chosen.l2_sp:g}, because {pilot.reason}."
    )
