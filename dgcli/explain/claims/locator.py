"""Learning where each part is from captions alone.

Each part attends to patches by their features and looks. Its modifiers must then be named from the raw colour and
texture of those patches, by one namer that all parts share. Features would give the class away from anywhere; pixels
do so only at the right place.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgcli.explain.claims.phrases import Mentions
from dgcli.explain.patches import CENTRES, Patches
from dgcli.models.patch_grid import SIDE

_FAINTEST_LOGIT = -20
"""Anything fainter would soon give subnormal numbers, which some processors are very slow with."""


def _bell(distances: Tensor, width: float) -> Tensor:
    return (-(distances / width).square() / 2).clamp(min=_FAINTEST_LOGIT).exp()


def _bands(along: Tensor, count: int) -> Tensor:
    return _bell(along - torch.linspace(0, 1, count)[:, None], 0.7 / (count - 1))


_NEARNESS, _AROUND = (_bell(torch.cdist(CENTRES, CENTRES), patches / SIDE) for patches in (1, 3))
_BANDS = 2 * torch.cat([_bands(CENTRES[:, 1], 8), _bands((2 * CENTRES[:, 0] - 1).abs(), 4)])
"""By height and by distance from the middle, for where a part tends to be. Weak features need this most."""
_LOOKS_WEIGHT = 4
"""A CNN's features spread far around an object, and only the pixels tell where it ends."""


@dataclass(frozen=True)
class LocatorFitting:
    """Chosen on source validation images; see docs/explanations.md."""

    steps: int = 300
    batch: int = 32
    lr: float = 0.03
    decay: float = 0.03
    dropout: float = 0.1
    presence: float = 0.3
    """The weight of telling from a part's best patches whether captions name it at all."""
    compactness: float = 0.3
    """The weight of keeping a part's attention in one place."""
    repulsion: float = 0.3
    """The weight of keeping apart parts that one caption names together."""


class Locator(nn.Module):
    def __init__(self, features: int, looks: int, parts: int, modifiers: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.zeros(parts, features))
        self.look_queries = nn.Parameter(torch.zeros(parts, looks))
        self.habits = nn.Parameter(torch.zeros(parts, len(_BANDS)))
        self.namer = nn.Parameter(torch.zeros(looks, modifiers))
        self.namer_bias = nn.Parameter(torch.zeros(modifiers))
        # What is not read from pixels, such as "long", is drawn from each part's usual modifiers.
        self.usual = nn.Parameter(torch.zeros(parts, modifiers))
        self.read_share = nn.Parameter(torch.zeros(parts, 1))
        self.presence_bias = nn.Parameter(torch.zeros(parts))

    @classmethod
    def of(cls, weights: dict[str, Tensor]) -> "Locator":
        (parts, features), (looks, modifiers) = weights["queries"].shape, weights["namer"].shape
        locator = cls(features, looks, parts, modifiers)
        locator.load_state_dict(weights)
        return locator.requires_grad_(False)

    def attend(self, patches: Patches, kept: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Images x parts x patches, and for each part how well its best patches match. `kept` is dropout's mask."""
        count = len(patches.features)
        logits = (self.queries * kept).expand(count, -1, -1) @ patches.features.mT + self.habits @ _BANDS
        logits = logits + (_LOOKS_WEIGHT * self.look_queries).expand(count, -1, -1) @ patches.looks.mT
        best = logits.detach().amax(2, keepdim=True)
        weights = (logits - best).clamp(min=_FAINTEST_LOGIT).exp()
        return weights / weights.sum(2, keepdim=True), best[..., 0] + weights.mean(2).log()

    def name(self, attention: Tensor, looks: Tensor) -> Tensor:
        """Images x parts x modifiers, as the attended pixels suggest."""
        return attention @ self.name_patches(looks).mT

    def name_patches(self, looks: Tensor) -> Tensor:
        """Images x modifiers x patches."""
        return ((3 * self.namer.T).expand(len(looks), -1, -1) @ looks.mT + self.namer_bias[:, None]).softmax(1)

    def log_likelihood(self, attention: Tensor, looks: Tensor) -> Tensor:
        mixed = torch.lerp(self.usual.softmax(1), self.name(attention, looks), self.read_share.sigmoid())
        return (mixed + 1e-5).log()


def shares_of(mentions: Mentions) -> Tensor:
    """How the captions divide a part among modifiers. An image that more captions describe counts for more."""
    said = torch.from_numpy(mentions.said)
    return said / said.sum(2, keepdim=True).clamp(min=1).sqrt()


def fit_locator(
    patches: Patches, mentions: Mentions, rows: np.ndarray, fitting: LocatorFitting, rng: np.random.Generator
) -> Locator:
    shares, named = shares_of(mentions), torch.from_numpy(mentions.named).float()
    locator = Locator(patches.features.shape[2], patches.looks.shape[2], *shares.shape[1:])
    usual = shares[rows].sum(0)
    mass = usual.sum(1) / len(rows)
    weights = (mass * mass.mean()).clamp(min=1e-4).rsqrt()  # rare parts are not drowned by common ones
    apart = torch.from_numpy(mentions.together).clamp(max=1).fill_diagonal_(0) * (mass / mass.max().clamp(min=1e-4))
    with torch.no_grad():
        locator.usual.add_((usual + 0.1).log())
        locator.namer_bias.add_((usual.sum(0) + 0.1).log())
        locator.presence_bias.add_(named[rows].mean(0).logit(0.01))
    queries = [locator.queries, locator.look_queries]
    others = [parameter for name, parameter in locator.named_parameters() if not name.endswith("queries")]
    optimizer = torch.optim.Adam([{"params": queries}, {"params": others}], betas=(0.9, 0.98), fused=True)
    for step in range(fitting.steps):
        rate = fitting.lr * min(1, 2 - 2 * step / fitting.steps)
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate, 2 * rate
        batch = torch.from_numpy(rng.choice(rows, min(fitting.batch, len(rows)), replace=False))
        features, looks = (values.index_select(0, batch).float() for values in (patches.features, patches.looks))
        kept = torch.from_numpy(rng.random((len(batch), 1, features.shape[2])) >= fitting.dropout)
        attention, strength = locator.attend(Patches(features, looks), kept)
        naming = -(shares[batch] * locator.log_likelihood(attention, looks)).sum(2).mean(0) * weights
        presence = F.binary_cross_entropy_with_logits(strength + locator.presence_bias, named[batch], reduction="none")
        unit = F.normalize(attention, dim=2)
        overlap = (unit @ unit.detach().mT).mean(0) * apart
        loss = naming + fitting.presence * presence.mean(0) + fitting.repulsion * overlap.mean(1)
        spread = 1 - ((attention @ _AROUND) * attention).sum(2).mean(0)
        size = torch.cat([*queries, locator.habits], 1).square().sum(1)
        # Early on, compactness would fix a faint part at whichever place it tries first.
        compactness = fitting.compactness * min(1, max(0, 3 * step / fitting.steps - 1))
        (loss + compactness * spread + fitting.decay * size).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return locator.requires_grad_(False)


def points_of(attention: Tensor) -> Tensor:
    """The centre of each map's heaviest cluster, as x and y from 0 to 1. A mean would fall between two wings."""
    point = CENTRES[(attention @ _NEARNESS).argmax(-1)]
    for _ in range(2):
        near = attention * _bell((point[..., None, :] - CENTRES).norm(dim=-1), 2 / SIDE)
        point = near @ CENTRES / near.sum(-1, keepdim=True)
    return point
