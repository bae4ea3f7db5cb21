"""CIDEr-D as a product of two sparse vectors, so that it can be averaged, predicted and searched over."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from dgcli.explain.claims.grammar import Tokens
from dgcli.scoring.overlap import LENGTH_SIGMA, ORDERS

_MOST_COMPARED = 1500


def _without_commas(tokens: Tokens) -> Tokens:
    return tuple(word for word in tokens if word != ",")


def _ngrams(tokens: Tokens) -> list[Counter[Tokens]]:
    words = _without_commas(tokens)
    return [Counter(zip(*(words[i:] for i in range(order)), strict=False)) for order in ORDERS]


def length_of(tokens: Tokens) -> int:
    return len(tokens) - tokens.count(",")


def length_penalty(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.exp(-((first[:, None] - second) ** 2) / (2 * LENGTH_SIGMA**2))


class Consensus:
    """A column is the k-th use of an n-gram in a sentence, which makes CIDEr-D's clipping linear.

    Row i of `candidates` times row j of `references` is caption i's score against caption j, before the length penalty.
    """

    def __init__(self, images: Sequence[Sequence[Tokens]]) -> None:
        self.captions = [caption for own in images for caption in own]
        self.image_of = np.repeat(np.arange(len(images)), [len(own) for own in images])
        self.lengths = np.array([length_of(caption) for caption in self.captions])
        counted = [_ngrams(caption) for caption in self.captions]
        images_with: Counter[Tokens] = Counter()
        for start, end in pairwise(np.cumsum([0, *map(len, images)])):
            images_with.update({gram for orders in counted[start:end] for counts in orders for gram in counts})
        self._rarest = math.log(len(images)) ** 2
        self._rarity = {gram: math.log(len(images) / count) ** 2 for gram, count in images_with.items()}
        self._columns: dict[tuple[Tokens, int], int] = {}
        columns, shares, weights, ends = [], [], [], [0]
        for orders in counted:
            for counts in orders:
                share = self._share(counts)
                for gram, count in counts.items():
                    for use in range(count):
                        columns.append(self._columns.setdefault((gram, use), len(self._columns)))
                        shares.append(share)
                        weights.append(share * count * self._rarity[gram] * 10 / len(ORDERS))
            ends.append(len(columns))
        self.candidates, self.references = (
            sparse.csr_array((np.array(values, np.float32), columns, ends), (len(counted), len(self._columns)))
            for values in (shares, weights)
        )

    def _share(self, counts: Counter[Tokens]) -> float:
        length = math.sqrt(sum(count * count * self._rarity.get(gram, self._rarest) for gram, count in counts.items()))
        return 1 / length if length else 0

    def candidate(self, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
        """The columns and values of any sentence."""
        columns, shares = [], []
        for counts in _ngrams(tokens):
            keys = ((gram, use) for gram, count in counts.items() for use in range(count))
            known = [column for column in map(self._columns.get, keys) if column is not None]
            columns += known
            shares += [self._share(counts)] * len(known)
        return np.array(columns, np.intp), np.array(shares, np.float32)

    def matrix(self, sentences: Sequence[Tokens]) -> sparse.csr_array:
        rows = [self.candidate(tokens) for tokens in [(), *sentences]]
        columns, values = map(np.concatenate, zip(*rows, strict=True))
        ends = np.cumsum([len(own) for own, _ in rows])
        return sparse.csr_array((values, columns, ends), (len(sentences), len(self._columns)))

    def most_central(self, rows: np.ndarray) -> int:
        """The caption among `rows` with the highest mean CIDEr-D against the others."""
        compared = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_COMPARED)).astype(int)]
        scores = (self.candidates[compared] @ self.references[compared].T).toarray()
        np.fill_diagonal(scores, 0)
        return int(compared[(scores * length_penalty(*[self.lengths[compared]] * 2)).sum(1).argmax()])
