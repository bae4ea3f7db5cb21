"""The demo's species, the birds that vary around each, and model-written sentence patterns that describe them."""

from dataclasses import dataclass
from random import Random

COLOURS = {
    "red": (212, 38, 44),
    "orange": (242, 134, 38),
    "yellow": (250, 214, 44),
    "green": (26, 150, 108),
    "blue": (46, 104, 214),
    "brown": (134, 86, 48),
    "grey": (150, 152, 160),
    "black": (38, 36, 44),
    "white": (246, 244, 238),
}


@dataclass(frozen=True)
class Species:
    """Each bird takes one of the colours listed for a part."""

    back: str
    crown: tuple[str, ...]
    wing: tuple[str, ...]
    belly: tuple[str, ...]
    beak: tuple[str, ...]
    long_beak: bool = False
    crest: bool = False
    tail: float = 1.0


SPECIES = {
    "Bluebird": Species("blue", ("blue",), ("blue",), ("white", "orange"), ("black",)),
    "Cardinal": Species("red", ("red",), ("red", "brown"), ("red",), ("orange", "yellow"), crest=True, tail=1.2),
    "Goldfinch": Species("yellow", ("black", "yellow"), ("black",), ("yellow",), ("orange", "grey"), tail=0.8),
    "Kingfisher": Species("green", ("green",), ("green", "blue"), ("orange",), ("black", "red"), True, tail=0.55),
    "Sparrow": Species("brown", ("brown", "grey"), ("brown",), ("white", "grey"), ("black", "yellow"), tail=0.9),
    "Woodpecker": Species("black", ("red",), ("black",), ("white",), ("grey", "yellow"), long_beak=True, crest=True),
}

_PATTERNS = (
    "this bird has a {crown} {top}, {wing} wings and a {belly} belly.",
    "a bird with a {belly} belly, {wing} wings and a {length} {beak} beak.",
    "this bird has a {length} {beak} beak, a {crown} {top} and a {belly} belly.",
    "the {top} is {crown}, the wings are {wing} {marks}, and the beak is {length}.",
    "a small bird with a {back} back, a {belly} belly and a {length} beak.",
    "this bird has {wing} wings {marks} and a {crown} {top}.",
    "its belly is {belly}, its {top} is {crown} and its {length} beak is {beak}.",
)
_CAPTIONS_PER_BIRD = 5


@dataclass(frozen=True)
class Plumage:
    species: Species
    colours: dict[str, str]
    """By part: back, crown, wing, belly and beak."""
    wing_bars: bool


def random_plumage(species: Species, random: Random) -> Plumage:
    colours = {part: random.choice(getattr(species, part)) for part in ("crown", "wing", "belly", "beak")}
    return Plumage(species, {"back": species.back, **colours}, wing_bars=random.random() < 0.5)


def describe(plumage: Plumage, random: Random) -> tuple[str, ...]:
    words = {
        **plumage.colours,
        "top": "crest" if plumage.species.crest else "crown",
        "length": "long" if plumage.species.long_beak else "short",
        "marks": "with white bars" if plumage.wing_bars else "without bars",
    }
    patterns = random.sample(_PATTERNS, _CAPTIONS_PER_BIRD)
    return tuple(pattern.format(**words).replace(" a orange", " an orange") for pattern in patterns)
