"""The parts of a split, and the seeded draws that protocols make them from."""

from dataclasses import dataclass, field

import numpy as np

from dgcli.core.seeds import seed_hash
from dgcli.dataset.manifest import Dataset

Parts = dict[str, np.ndarray]
"""Positions in the dataset's samples, by domain name."""


@dataclass(frozen=True)
class Splits:
    train: Parts
    validation: Parts
    test: Parts
    test_holdout: Parts = field(default_factory=dict)
    """The 20% of each target that DomainBed keeps for the oracle rule."""
    warnings: list[str] = field(default_factory=list)
    """What was left out of the test images, and why."""


def joined(*parts: Parts) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(indices for part in parts for indices in part.values())])


def in_and_out(count: int, trial: int, domain: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """DomainBed's split of one domain."""
    order = np.random.RandomState(seed_hash(trial, domain)).permutation(count)
    held_out = int(count * fraction)
    return order[held_out:], order[:held_out]


class Splitter:
    def __init__(self, dataset: Dataset, trial: int = 0, fraction: float = 0.2) -> None:
        self.dataset, self.trial, self.fraction = dataset, trial, fraction
        self.domain = np.asarray(dataset.samples.domain)
        self.split = np.asarray(dataset.samples.split or [], dtype=object)
        self.group = None if dataset.samples.group is None else np.asarray(dataset.samples.group)

    def rows(self, domain: str, *splits: str) -> np.ndarray:
        rows = np.flatnonzero(self.domain == self.dataset.domains.index(domain))
        return rows[np.isin(self.split[rows], splits)] if splits else rows

    def test_rows(self, domain: str) -> np.ndarray:
        return self.rows(domain, "test") if len(self.split) else np.empty(0, np.int64)

    def whole_test(self, domain: str) -> np.ndarray:
        """For a domain that was not trained on: its test images if it sets some apart, and otherwise all."""
        return rows if len(rows := self.test_rows(domain)) else self.rows(domain)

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

    def unseen(self, tests: Parts, seen: np.ndarray) -> tuple[Parts, list[str]]:
        """Test images without those whose group the sources have too, and a warning for each part that shrank."""
        if self.group is None:
            return tests, []
        kept = {name: rows[~np.isin(self.group[rows], self.group[seen])] for name, rows in tests.items()}
        return kept, [
            f"{len(rows) - len(kept[name]):,} of the {len(rows):,} images of {name} share their group with images "
            "that the model is trained or selected on. They are left out of the test."
            for name, rows in tests.items()
            if len(kept[name]) < len(rows)
        ]
