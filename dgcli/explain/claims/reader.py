"""Reading phrases off an image: where each part is, whether it can be seen, and what is true of it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.explain.claims.grammar import PROPERTY_NOUNS
from dgcli.explain.claims.locator import Locator, LocatorFitting, fit_locator, points_of, shares_of
from dgcli.explain.claims.phrases import Mentions, Phrases
from dgcli.explain.claims.regression import affine, platt_scaling, ridge
from dgcli.explain.patches import Patches

_BATCH = 64
_FEWEST_IMAGES = 3
_AGREEING_DISTANCE = 0.1
_LEAST_AGREEMENT = 0.6
_LEAST_GAIN = 0.01
_LEAST_PRESENCE_FIT = 0.5
_LEAST_VISIBILITY = 0.6
_FAINTEST_SHARE = 0.05
_SAME_PLACE, _LIKE_THE_WHOLE = 0.9, 0.65
_EVIDENCE_WEIGHTS = (0.5, 0.25, 0.5, 0.2)


@dataclass(frozen=True)
class Sightings:
    """What was read off some images. Axes are images, parts and modifiers."""

    confidence: Tensor
    """The chance that people who describe the part use the modifier."""
    visibility: Tensor
    """How likely the part is to be named, where 1 is usual for images that show it."""
    placed: Tensor
    """Whether the part is visible and its point can be trusted."""
    points: Tensor
    cover: Tensor
    """Images x patches: how much each patch belongs to some part."""

    @property
    def visible(self) -> Tensor:
        return self.visibility >= _LEAST_VISIBILITY


@dataclass(frozen=True)
class _Attended:
    attention: Tensor
    evidence: Tensor
    """Images x parts x values: what was found where the part's attention lies, ending with how well it matched."""
    points: Tensor
    agree: Tensor


def _attend(locators: list[Locator], patches: Patches) -> _Attended:
    maps, strengths = map(torch.stack, zip(*(locator.attend(patches) for locator in locators), strict=True))
    attention, (first, second) = maps.mean(0), points_of(maps)
    named = torch.stack([locator.name(attention, patches.looks) for locator in locators]).mean(0)
    found = (named.sqrt(), attention @ patches.looks, attention @ patches.features, strengths.mean(0)[..., None])
    scales = (1, 1, patches.features.shape[2] ** -0.5, 1)
    evidence = torch.cat([v * w * s for v, w, s in zip(found, _EVIDENCE_WEIGHTS, scales, strict=True)], 2)
    return _Attended(attention, evidence, points_of(attention), (first - second).norm(dim=2) <= _AGREEING_DISTANCE)


@dataclass(frozen=True)
class Readout:
    """One row for each part."""

    weights: Tensor
    """From evidence and context to the log-odds of each modifier and, last, to visibility."""
    locatable: Tensor
    """Whether two locators that saw different images agree on its place, and find there what captions say."""
    optional: Tensor
    """Whether only some images show it, so that naming it is a claim in itself."""
    faintest: Tensor
    same_place: Tensor
    """Parts x parts, such as `bill` and `beak`. A sentence speaks of only one of them."""


@dataclass(frozen=True)
class PhraseReader:
    locators: list[Locator]
    readout: Readout

    def read(self, patches: Patches, context: Tensor) -> Sightings:
        """`context` describes each whole image."""
        seen, readout = _attend(self.locators, patches), self.readout
        outputs = torch.stack(
            [affine(torch.cat([seen.evidence[:, n], context], 1), own) for n, own in enumerate(readout.weights)], 1
        )
        visibility = outputs[..., -1]
        clear = (visibility >= _LEAST_VISIBILITY) & (seen.evidence[..., -1] >= readout.faintest) & seen.agree
        placed = readout.locatable & clear
        cover = (seen.attention / seen.attention.amax(2, keepdim=True) * placed[..., None]).amax(1)
        return Sightings(outputs[..., :-1].sigmoid(), visibility, placed, seen.points, cover)


def fit_reader(
    phrases: Phrases, mentions: Mentions, patches: Patches, context: Tensor, rng: np.random.Generator
) -> PhraseReader:
    halves = np.array_split(rng.permutation(len(context)), 2)
    locators = [fit_locator(patches, mentions, half, LocatorFitting(), rng) for half in halves]
    return PhraseReader(locators, fit_readout(phrases, mentions, patches, context, locators, halves))


def fit_readout(
    phrases: Phrases,
    mentions: Mentions,
    patches: Patches,
    context: Tensor,
    locators: list[Locator],
    halves: list[np.ndarray],
) -> Readout:
    said, named = torch.from_numpy(mentions.said), torch.from_numpy(mentions.named)
    evidence, agree, likeness = [], [], torch.zeros(len(phrases.parts), len(phrases.parts))
    for rows in np.array_split(np.arange(len(context)), -(-len(context) // _BATCH)):
        seen = _attend(locators, patches[rows])
        evidence.append(seen.evidence)
        agree.append(seen.agree)
        likeness += (F.normalize(seen.attention, dim=2) @ F.normalize(seen.attention, dim=2).mT).sum(0) / len(context)
    found, weights, presence_fit, faintest = torch.cat(evidence), [], [], []
    for part in range(len(phrases.parts)):
        values = torch.cat([found[:, part], context], 1)
        visibility, fit = _fit_visibility(values, named[:, part])
        weights.append(torch.cat([_fit_modifiers(values, said[:, part]), visibility], 1))
        presence_fit.append(fit)
        # Fainter than nearly all the images in which people named it.
        faintest.append(found[named[:, part], part, -1].quantile(_FAINTEST_SHARE) - _EVIDENCE_WEIGHTS[-1] / 2)
    optional = torch.tensor(presence_fit) >= _LEAST_PRESENCE_FIT
    agreement = (torch.cat(agree) & named).sum(0) / named.sum(0)
    informative = _gain(locators, halves, mentions, patches) >= _LEAST_GAIN
    subject = torch.tensor([part == phrases.subject for part in phrases.parts])
    whole = subject | (likeness[subject & informative] >= _LIKE_THE_WHOLE).any(0)  # such as `feathers`
    whole |= torch.tensor([part in PROPERTY_NOUNS for part in phrases.parts])
    locatable = (agreement >= _LEAST_AGREEMENT) & (optional | informative) & ~whole
    return Readout(
        torch.stack(weights), locatable, optional & locatable, torch.stack(faintest), likeness >= _SAME_PLACE
    )


def _fit_modifiers(values: Tensor, said: Tensor) -> Tensor:
    weights = torch.zeros(values.shape[1] + 1, said.shape[1])
    weights[-1] = -30
    rows, learnt = said.any(1), (said > 0).sum(0) >= _FEWEST_IMAGES
    if learnt.any():
        shares = (said / said.amax(1, keepdim=True))[rows][:, learnt].sqrt()
        linear, held_out = ridge(values[rows], shares)
        slope, bias = platt_scaling(held_out, shares > 0)
        weights[:, learnt] = slope * linear
        weights[-1, learnt] += bias
    return weights


def _fit_visibility(values: Tensor, named: Tensor) -> tuple[Tensor, float]:
    """The weights, and the share of the variance in whether the part is named that they explain."""
    truth = named.float()[:, None]
    weights, held_out = ridge(values, truth)
    fit = 0.0 if named.all() else float(1 - F.mse_loss(held_out, truth) / truth.var())
    return weights / held_out[named].mean().clamp(min=1e-3), fit


def _gain(locators: list[Locator], halves: list[np.ndarray], mentions: Mentions, patches: Patches) -> Tensor:
    """By how many nats looking at each part beats guessing its modifiers, on images that the locator never saw."""
    shares = shares_of(mentions)
    total = torch.zeros(shares.shape[1])
    for locator, own, others in zip(locators, halves, halves[::-1], strict=True):
        usual = F.normalize(shares[own].sum(0) + 0.1, p=1).log()
        for rows in np.array_split(others, -(-len(others) // _BATCH)):
            batch = patches[rows]
            looked = locator.log_likelihood(locator.attend(batch)[0], batch.looks)
            total += (shares[rows] * (looked - usual)).sum((0, 2))
    return total / shares.sum((0, 2)).clamp(min=1)
