"""What every source of CUB-DG comes down to: a list of birds, each with a class, a split and captions."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from dgcli.core.errors import UserError
from dgcli.dataset.manifest import Dataset, Samples

DOMAINS = ("Photo", "Cartoon", "Art", "Paint")
GROUPS = 3
SPLITS = (*(f"{part}{group}" for group in range(GROUPS) for part in ("train", "valid")), "test")

_VALIDATE_EVERY = 5


@dataclass(frozen=True)
class Bird:
    name: str
    """`class/file`, the same in every domain."""
    label: int
    split: str
    captions: tuple[str, ...] = ()


@dataclass(frozen=True)
class BirdList:
    classes: list[str]
    birds: list[Bird]
    skipped: int = 0
    """How many birds --skip-bad left out."""

    def first(self, count: int | None) -> "BirdList":
        """The birds of the first `count` classes."""
        if count is None:
            return self
        if count > len(self.classes):
            raise UserError(f"--classes {count} is more than the {len(self.classes)} classes that this copy has.")
        return BirdList(self.classes[:count], [bird for bird in self.birds if bird.label < count])

    def check_splits(self) -> None:
        if empty := sorted(set(SPLITS) - {bird.split for bird in self.birds}):
            raise UserError(f"Too few photos: none is left for {', '.join(empty)}. Use more classes, or a whole copy.")

    def as_dataset(self, kind: str, name: str | None, folder: Path, root: Path) -> Dataset:
        """Every bird once in each domain. Its four copies share a split and a list of captions."""
        birds = sorted(self.birds, key=lambda bird: (bird.label, bird.name))
        samples = Samples(
            path=[f"{domain}/{bird.name}" for domain in DOMAINS for bird in birds],
            label=[bird.label for bird in birds] * len(DOMAINS),
            domain=[domain for domain in range(len(DOMAINS)) for _ in birds],
            split=[bird.split for bird in birds] * len(DOMAINS),
            captions=list(range(len(birds))) * len(DOMAINS),
        )
        captions = [list(bird.captions) for bird in birds]
        return Dataset(
            name or kind, kind, folder, root, self.classes, list(DOMAINS), samples, "cub-dg", "domainbed", captions
        )


def deal_into_groups(birds: Iterable[Bird]) -> list[Bird]:
    """Deal training birds, class by class, into three equal groups, and give a fifth of each to validation.

    A hash does the shuffling, so neither a library's version nor the classes that follow can move a bird.
    """
    shuffled = sorted(birds, key=lambda bird: (bird.label, hashlib.sha256(bird.name.encode()).digest()))
    return [
        replace(bird, split=f"{'train' if turn // GROUPS % _VALIDATE_EVERY else 'valid'}{turn % GROUPS}")
        for turn, bird in enumerate(shuffled)
    ]


def checked_name(name: str, origin: Path) -> str:
    """An image's name as a list gives it. It is joined to our folders, so it must stay inside them."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if len(parts) != 2 or any(part in ("/", "..") or ":" in part or not part.isprintable() for part in parts):
        raise UserError(f"{origin} lists the image {name!r}, which is not of the form class/file. Use a fresh copy.")
    return "/".join(parts)
