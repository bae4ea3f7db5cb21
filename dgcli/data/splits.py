"""Which images train, validate and test."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from builders.base.errors import UserError
from builders.manifest import Dataset
from dgcli.data.seeds import seed_hash

Parts = dict[str, np.ndarray]
"""Positions in the dataset's samples, by domain name."""

_CUB_GROUPS = 3


@dataclass(frozen=True)
class Splits:
    train: Parts
    validation: Parts
    test: Parts
    test_holdout: Parts = field(default_factory=dict)
    """The 20% of each target that DomainBed keeps for the oracle rule."""


def joined(*parts: Parts) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(indices for part in parts for indices in part.values())])


def in_and_out(count: int, trial: int, domain: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """DomainBed's split of one domain."""
    order = np.random.RandomState(seed_hash(trial, domain)).permutation(count)
    held_out = int(count * fraction)
    return order[held_out:], order[:held_out]


def make_splits(
    dataset: Dataset, sources: Sequence[str], targets: Sequence[str], trial: int, fraction: float
) -> Splits:
    splitter = _Splitter(dataset, trial, fraction)
    split = {"random": splitter.random, "given": splitter.given, "cub-dg": splitter.cub, "wilds": splitter.wilds}
    splits = split[dataset.protocol](sources, targets)
    for role, parts in (("training", splits.train), ("test", splits.test)):
        for name, indices in parts.items():
            if not len(indices):
                raise UserError(
                    f"Domain {name!r} of {dataset.name} has no {role} images. Add some, or choose other domains with "
                    "--source and --target."
                )
    if not splits.train:
        raise UserError(f"{dataset.name} has no training images. Prepare it again from a complete copy.")
    validation = {name: indices for name, indices in splits.validation.items() if len(indices)}
    if not validation:
        raise UserError(
            f"The sources of {dataset.name} leave no validation images at holdout_fraction={fraction}. "
            "Add images (or groups), or raise it with --set holdout_fraction=0.5."
        )
    return Splits(splits.train, validation, splits.test, {n: i for n, i in splits.test_holdout.items() if len(i)})


class _Splitter:
    def __init__(self, dataset: Dataset, trial: int, fraction: float) -> None:
        self.dataset, self.trial, self.fraction = dataset, trial, fraction
        self.domain = np.asarray(dataset.samples.domain)
        self.split = np.asarray(dataset.samples.split or [], dtype=object)
        self.group = None if dataset.samples.group is None else np.asarray(dataset.samples.group)

    def rows(self, domain: str, *splits: str) -> np.ndarray:
        rows = np.flatnonzero(self.domain == self.dataset.domains.index(domain))
        return rows[np.isin(self.split[rows], splits)] if splits else rows

    def hold_out(self, pools: Parts) -> tuple[Parts, Parts]:
        """Divide each pool at random. A group falls on one side, in every domain that has it."""
        kept, held = {}, {}
        is_held: dict[int, bool] = {}
        for name, rows in pools.items():
            position = self.dataset.domains.index(name)
            if self.group is None:
                inside, outside = in_and_out(len(rows), self.trial, position, self.fraction)
                kept[name], held[name] = rows[inside], rows[outside]
                continue
            groups = np.random.RandomState(seed_hash(self.trial, position)).permutation(np.unique(self.group[rows]))
            wanted = max(int(len(groups) * self.fraction), min(1, len(groups) - 1))
            wanted -= sum(is_held.get(group, False) for group in groups)
            for rank, group in enumerate([group for group in groups if group not in is_held]):
                is_held[group] = rank < wanted
            mask = np.isin(self.group[rows], [group for group in groups if is_held[group]])
            kept[name], held[name] = rows[~mask], rows[mask]
        return kept, held

    def unseen(self, tests: Parts, seen: np.ndarray) -> Parts:
        """Test images without those whose group the sources have too."""
        if self.group is None:
            return tests
        return {name: rows[~np.isin(self.group[rows], self.group[seen])] for name, rows in tests.items()}

    def random(self, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        train, validation = self.hold_out({name: self.rows(name) for name in sources})
        tests = self.unseen({name: self.rows(name) for name in targets}, joined(train, validation))
        return Splits(train, validation, *self.hold_out(tests))

    def given(self, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        train = {name: self.rows(name, "train") for name in sources}
        validation = {name: self.rows(name, "validation") for name in sources}
        if not len(joined(validation)):
            train, validation = self.hold_out(train)
        # A target without test rows is tested whole: none of it was trained on.
        tests = {name: rows if len(rows := self.rows(name, "test")) else self.rows(name) for name in targets}
        return Splits(train, validation, self.unseen(tests, joined(train, validation)))

    def cub(self, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        """Each group of photos is seen in one style only; a lone source takes all three."""

        def part(prefix: str) -> Parts:
            parts = {}
            for position, name in enumerate(sources):
                groups = range(position, _CUB_GROUPS, len(sources)) or [position % _CUB_GROUPS]
                parts[name] = self.rows(name, *(f"{prefix}{group}" for group in groups))
            return parts

        return Splits(part("train"), part("valid"), {name: self.rows(name, "test") for name in targets})

    def wilds(self, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        rows = np.flatnonzero(self.split == "train")
        train = {
            self.dataset.domains[group]: rows[self.domain[rows] == group] for group in np.unique(self.domain[rows])
        }
        return Splits(
            train, {"val": np.flatnonzero(self.split == "val")}, {"test": np.flatnonzero(self.split == "test")}
        )
