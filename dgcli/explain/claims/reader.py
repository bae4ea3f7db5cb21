"""Reads phrases off an image: where each part is, whether it can be seen, and which modifiers are true of it.

Two locators, trained on different halves of the images, find the parts. A linear readout turns what they find into
probabilities.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.explain.claims.grammar import PROPERTY_NOUNS
from dgcli.explain.claims.locator import Locator, LocatorFitting, attention_peaks, fit_locator, modifier_targets
from dgcli.explain.claims.phrases import Mentions, Phrases
from dgcli.explain.claims.regression import affine, platt_scaling, ridge
from dgcli.explain.patches import Patches

_BATCH_SIZE = 64
_MIN_IMAGES = 3
"""A phrase that is said of fewer images is never read."""
_NEVER_LOGIT = -30

_AGREEING_DISTANCE = 0.1
_MIN_AGREEMENT = 0.6
"""A part is locatable only if the two locators agree on this share of the images."""
_MIN_INFORMATION_GAIN = 0.01
_MIN_PRESENCE_R2 = 0.5
_MIN_VISIBILITY = 0.6
_FAINTEST_QUANTILE = 0.05
_SAME_PLACE_SIMILARITY = 0.9
_SUBJECT_SIMILARITY = 0.65
_MIN_USUAL_READING = 0.01
"""A modifier that pixels suggest less often than this, such as "long", is not read from them."""
_MIN_READING_RATIO = 0.9

# The scale of each kind of evidence, which sets how strongly the ridge penalty acts on it.
_MODIFIERS_SCALE = 0.5
_LOOKS_SCALE = 0.25
_FEATURES_SCALE = 0.5
_STRENGTH_SCALE = 0.2


@dataclass(frozen=True)
class Sightings:
    """What was read off some images."""

    confidence: Tensor
    """Images x parts x modifiers: the chance that people who describe the part use the modifier.

    It is 0 where the part's pixels speak against the modifier.
    """
    visibility: Tensor
    """Images x parts: how likely the part is to be named, where 1 is usual for images that show it."""
    placed: Tensor
    """Images x parts: whether the part is visible and its point can be trusted."""
    points: Tensor
    """Images x parts x 2: x and y, from 0 to 1."""
    cover: Tensor
    """Images x patches: how much each patch belongs to some part."""

    @property
    def visible(self) -> Tensor:
        return self.visibility >= _MIN_VISIBILITY


@dataclass(frozen=True)
class _Located:
    """What the two locators find together."""

    attention: Tensor
    evidence: Tensor
    """Images x parts x values: what lies under the part's attention, ending with how strongly it matched."""
    points: Tensor
    locators_agree: Tensor


def _locate(locators: list[Locator], patches: Patches) -> _Located:
    outputs = [locator.attend(patches) for locator in locators]
    maps = torch.stack([attention for attention, _ in outputs])
    attention = maps.mean(0)
    strength = torch.stack([strength for _, strength in outputs]).mean(0)
    modifiers = torch.stack([locator.name_modifiers(attention, patches.looks) for locator in locators]).mean(0)
    evidence = [
        modifiers.sqrt() * _MODIFIERS_SCALE,
        (attention @ patches.looks) * _LOOKS_SCALE,
        (attention @ patches.features) * _FEATURES_SCALE * patches.features.shape[2] ** -0.5,
        strength[..., None] * _STRENGTH_SCALE,
    ]
    first_points, second_points = attention_peaks(maps)
    locators_agree = (first_points - second_points).norm(dim=2) <= _AGREEING_DISTANCE
    return _Located(attention, torch.cat(evidence, 2), attention_peaks(attention), locators_agree)


def _readings(evidence: Tensor, modifiers: int) -> Tensor:
    """Returns images x parts x modifiers: the probabilities that the pixels alone suggest."""
    return (evidence[..., :modifiers] / _MODIFIERS_SCALE).square()


@dataclass(frozen=True)
class Readout:
    """What turns evidence into sightings, with one row for each part. Claims files store the fields."""

    weights: Tensor
    """Affine weights from evidence and context to the log-odds of each modifier and, last, to visibility."""
    locatable: Tensor
    """Whether two locators that saw different images agree on the part's place, and find there what captions say."""
    optional: Tensor
    """Whether only some images show the part, so that naming it is a claim in itself."""
    faintest: Tensor
    """The weakest match at which the part is given a place."""
    same_place: Tensor
    """Parts x parts, such as `bill` and `beak`. A sentence speaks of only one of them."""
    weakest_reading: Tensor = field(default_factory=lambda: torch.zeros(1))
    """For each modifier, the least probability that a part's pixels must give it. Earlier files have none."""


@dataclass(frozen=True)
class PhraseReader:
    """The two locators and their readout."""

    locators: list[Locator]
    readout: Readout

    def read(self, patches: Patches, context: Tensor) -> Sightings:
        """Reads a batch of images. `context` describes each image as a whole."""
        located = _locate(self.locators, patches)
        outputs_by_part = [
            affine(torch.cat([located.evidence[:, part], context], 1), weights)
            for part, weights in enumerate(self.readout.weights)
        ]
        outputs = torch.stack(outputs_by_part, 1)
        confidence = outputs[..., :-1].sigmoid()
        visibility = outputs[..., -1]
        strong_enough = located.evidence[..., -1] >= self.readout.faintest
        placed = self.readout.locatable & (visibility >= _MIN_VISIBILITY) & strong_enough & located.locators_agree
        # The readout also knows the class, and would otherwise give a part the colour that it usually has.
        is_contradicted = _readings(located.evidence, confidence.shape[2]) < self.readout.weakest_reading
        confidence = confidence.masked_fill(is_contradicted & placed[..., None], 0)
        relative_attention = located.attention / located.attention.amax(2, keepdim=True)
        cover = (relative_attention * placed[..., None]).amax(1)
        return Sightings(confidence, visibility, placed, located.points, cover)


def split_into_batches(rows: np.ndarray) -> list[np.ndarray]:
    """Splits rows into batches of nearly equal size."""
    return np.array_split(rows, math.ceil(len(rows) / _BATCH_SIZE))


def fit_reader(
    phrases: Phrases, mentions: Mentions, patches: Patches, context: Tensor, rng: np.random.Generator
) -> PhraseReader:
    """Trains a locator on each half of the images, and then the readout on all of them."""
    halves = np.array_split(rng.permutation(len(context)), 2)
    locators = [fit_locator(patches, mentions, half, LocatorFitting(), rng) for half in halves]
    evidence, locators_agree, similarity = _locate_all(locators, patches)
    counts = torch.from_numpy(mentions.counts)
    named = torch.from_numpy(mentions.named)

    weights = []
    presence_r2 = []
    faintest = []
    for part in range(len(phrases.parts)):
        inputs = torch.cat([evidence[:, part], context], 1)
        visibility_weights, r2 = _fit_visibility(inputs, named[:, part])
        weights.append(torch.cat([_fit_modifiers(inputs, counts[:, part]), visibility_weights], 1))
        presence_r2.append(r2)
        # Half a nat fainter than nearly all the images in which people named the part.
        strength_when_named = evidence[named[:, part], part, -1]
        faintest.append(strength_when_named.quantile(_FAINTEST_QUANTILE) - _STRENGTH_SCALE / 2)

    optional = torch.tensor(presence_r2) >= _MIN_PRESENCE_R2
    informative = _information_gain(locators, halves, mentions, patches) >= _MIN_INFORMATION_GAIN
    agreement = (locators_agree & named).sum(0) / named.sum(0)
    placeless = _placeless_parts(phrases, similarity, informative)
    locatable = (agreement >= _MIN_AGREEMENT) & (optional | informative) & ~placeless
    usual_reading = _readings(evidence, len(phrases.modifiers))[:, locatable].mean((0, 1))
    readout = Readout(
        weights=torch.stack(weights),
        locatable=locatable,
        optional=optional & locatable,
        faintest=torch.stack(faintest),
        same_place=similarity >= _SAME_PLACE_SIMILARITY,
        weakest_reading=torch.where(usual_reading >= _MIN_USUAL_READING, _MIN_READING_RATIO * usual_reading, 0),
    )
    return PhraseReader(locators, readout)


def _locate_all(locators: list[Locator], patches: Patches) -> tuple[Tensor, Tensor, Tensor]:
    """Returns every image's evidence, whether the locators agree, and the mean cosine between two parts' attention."""
    images = len(patches.features)
    parts = len(locators[0].queries)
    evidence = []
    locators_agree = []
    similarity = torch.zeros(parts, parts)
    for rows in split_into_batches(np.arange(images)):
        located = _locate(locators, patches[rows])
        evidence.append(located.evidence)
        locators_agree.append(located.locators_agree)
        unit_attention = F.normalize(located.attention, dim=2)
        similarity += (unit_attention @ unit_attention.mT).sum(0) / images
    return torch.cat(evidence), torch.cat(locators_agree), similarity


def _placeless_parts(phrases: Phrases, similarity: Tensor, informative: Tensor) -> Tensor:
    """Marks the subject, the parts that are found where it is (such as `feathers`), and nouns such as `colour`."""
    is_subject = torch.tensor([part == phrases.subject for part in phrases.parts])
    is_like_subject = (similarity[is_subject & informative] >= _SUBJECT_SIMILARITY).any(0)
    is_property = torch.tensor([part in PROPERTY_NOUNS for part in phrases.parts])
    return is_subject | is_like_subject | is_property


def _fit_modifiers(inputs: Tensor, counts: Tensor) -> Tensor:
    """Returns affine weights from one part's inputs to the log-odds of each modifier."""
    weights = torch.zeros(inputs.shape[1] + 1, counts.shape[1])
    weights[-1] = _NEVER_LOGIT
    described = counts.any(1)
    learnable = (counts > 0).sum(0) >= _MIN_IMAGES
    if learnable.any():
        shares = counts / counts.amax(1, keepdim=True)
        targets = shares[described][:, learnable].sqrt()
        linear, held_out = ridge(inputs[described], targets)
        slope, bias = platt_scaling(held_out, targets > 0)
        weights[:, learnable] = slope * linear
        weights[-1, learnable] += bias
    return weights


def _fit_visibility(inputs: Tensor, named: Tensor) -> tuple[Tensor, float]:
    """Returns affine weights from one part's inputs to its visibility, and their held-out R² for its being named."""
    targets = named.float()[:, None]
    weights, held_out = ridge(inputs, targets)
    r2 = 0.0 if named.all() else float(1 - F.mse_loss(held_out, targets) / targets.var())
    return weights / held_out[named].mean().clamp(min=1e-3), r2


def _information_gain(
    locators: list[Locator], halves: list[np.ndarray], mentions: Mentions, patches: Patches
) -> Tensor:
    """Returns by how many nats looking at each part beats guessing its modifiers, on a locator's unseen images."""
    targets = modifier_targets(mentions)
    total = torch.zeros(targets.shape[1])
    for locator, seen, unseen in zip(locators, halves, halves[::-1], strict=True):
        log_prior = F.normalize(targets[seen].sum(0) + 0.1, p=1).log()
        for rows in split_into_batches(unseen):
            batch = patches[rows]
            attention, _ = locator.attend(batch)
            log_likelihood = locator.log_likelihood(attention, batch.looks)
            total += (targets[rows] * (log_likelihood - log_prior)).sum((0, 2))
    return total / targets.sum((0, 2)).clamp(min=1)
