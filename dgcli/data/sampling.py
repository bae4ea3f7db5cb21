"""Which images a step trains on. A step's choice depends on the seed and its number alone."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dgcli.core.seeds import seed_hash, seeded_rng


@dataclass(frozen=True)
class Choice:
    domains: list[int]
    """The source that each row of `indices` comes from."""
    indices: np.ndarray


class Sampler(Protocol):
    def __call__(self, step: int) -> Choice: ...


class DomainSampler:
    """`size` images, with replacement, from each source or from `domains_per_step` of them."""

    def __init__(
        self,
        pools: list[np.ndarray],
        size: int,
        seed: int,
        *,
        balance_labels: np.ndarray | None = None,
        domains_per_step: int | None = None,
    ) -> None:
        self.pools, self.size, self.seed, self.domains_per_step = pools, size, seed, domains_per_step
        self.cumulative = None if balance_labels is None else [_balanced(balance_labels[pool]) for pool in pools]

    def __call__(self, step: int) -> Choice:
        rng = seeded_rng(self.seed, "sample", step)
        domains = list(range(len(self.pools)))
        if self.domains_per_step is not None:
            domains = sorted(rng.choice(domains, self.domains_per_step, replace=False).tolist())
        return Choice(domains, np.stack([self.pools[domain][self._draw(domain, rng)] for domain in domains]))

    def _draw(self, domain: int, rng: np.random.Generator) -> np.ndarray:
        if self.cumulative is None:
            return rng.integers(len(self.pools[domain]), size=self.size)
        cumulative = self.cumulative[domain]
        return np.searchsorted(cumulative, rng.random(self.size) * cumulative[-1])


def _balanced(labels: np.ndarray) -> np.ndarray:
    return np.cumsum(1 / np.bincount(labels)[labels])


class ShuffledSampler:
    """`size` images from each source without replacement: all of a source come once before any comes again."""

    def __init__(self, pools: list[np.ndarray], size: int, seed: int) -> None:
        self.sources = [EpochSampler(pool, size, seed_hash(seed, source)) for source, pool in enumerate(pools)]

    def __call__(self, step: int) -> Choice:
        return Choice(list(range(len(self.sources))), np.concatenate([one(step).indices for one in self.sources]))


class EpochSampler:
    """WILDS's plain loader: each epoch visits every image once, whatever its group.

    An epoch's last batch is filled from its start, so that all batches have one size.
    """

    def __init__(self, pool: np.ndarray, size: int, seed: int) -> None:
        self.pool, self.size, self.seed = pool, size, seed
        self._shuffled = (-1, pool)

    def __call__(self, step: int) -> Choice:
        epoch, position = divmod(step, steps_per_epoch(len(self.pool), self.size))
        shuffled_for, order = self._shuffled
        if shuffled_for != epoch:
            order = seeded_rng(self.seed, "epoch", epoch).permutation(self.pool)
            self._shuffled = (epoch, order)
        return Choice([0], order.take(np.arange(self.size) + position * self.size, mode="wrap")[None])


def steps_per_epoch(images: int, batch: int) -> int:
    return -(-images // batch)
