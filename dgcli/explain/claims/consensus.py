"""CIDEr-D as a product of two sparse vectors, so that it can be averaged, predicted and searched over.

This only chooses among sentences. The scores that are reported come from `dgcli.scoring`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dgcli.explain.claims.grammar import Tokens

# CIDEr-D's own constants.
_ORDERS = (1, 2, 3, 4)
_LENGTH_SIGMA = 6.0
_SCALE = 10

_MAX_COMPARED = 1500


def word_count(tokens: Tokens) -> int:
    return len(tokens) - tokens.count(",")


def length_penalty(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns CIDEr-D's penalty for every pair of a length in `first` and one in `second`."""
    return np.exp(-((first[:, None] - second) ** 2) / (2 * _LENGTH_SIGMA**2))


def _count_ngrams(tokens: Tokens) -> list[Counter[Tokens]]:
    """Returns a sentence's n-gram counts for each order. Commas are ignored."""
    words = tuple(word for word in tokens if word != ",")
    return [Counter(zip(*(words[i:] for i in range(order)), strict=False)) for order in _ORDERS]


class Expected(NamedTuple):
    """What an image's captions are predicted to hold, with a value for each column of a `Consensus`."""

    reference: np.ndarray
    """Their mean row of `references`."""
    presence: np.ndarray
    """The chance that one of them has the n-gram."""


class Consensus:
    """The training captions as sparse vectors of n-grams.

    Row i of `candidates` times row j of `references` is caption i's score against caption j, before the length penalty.
    A column stands for the k-th use of an n-gram in a sentence, which makes CIDEr-D's clipping linear.
    """

    def __init__(self, images: Sequence[Sequence[Tokens]]) -> None:
        caption_counts = [len(captions) for captions in images]
        self.captions = [caption for captions in images for caption in captions]
        self.image_of = np.repeat(np.arange(len(images)), caption_counts)
        self.lengths = np.array([word_count(caption) for caption in self.captions])

        ngrams_by_caption = [_count_ngrams(caption) for caption in self.captions]
        document_frequency: Counter[Tokens] = Counter()
        for start, end in pairwise(np.cumsum([0, *caption_counts])):
            in_image: set[Tokens] = set()
            for ngrams in ngrams_by_caption[start:end]:
                in_image.update(*ngrams)
            document_frequency.update(in_image)
        self._squared_idf = {ngram: math.log(len(images) / count) ** 2 for ngram, count in document_frequency.items()}
        self._unseen_squared_idf = math.log(len(images)) ** 2

        self._columns: dict[tuple[Tokens, int], int] = {}
        columns = []
        candidate_values = []
        reference_values = []
        row_ends = [0]
        for ngrams in ngrams_by_caption:
            for counts in ngrams:
                inverse_norm = self._inverse_norm(counts)
                for ngram, count in counts.items():
                    for use in range(count):
                        columns.append(self._columns.setdefault((ngram, use), len(self._columns)))
                        candidate_values.append(inverse_norm)
                        reference_values.append(inverse_norm * count * self._squared_idf[ngram] * _SCALE / len(_ORDERS))
            row_ends.append(len(columns))
        shape = (len(self.captions), len(self._columns))
        self.candidates = sparse.csr_array((np.array(candidate_values, np.float32), columns, row_ends), shape)
        self.references = sparse.csr_array((np.array(reference_values, np.float32), columns, row_ends), shape)

    def _inverse_norm(self, counts: Counter[Tokens]) -> float:
        """Returns one over the length of the TF-IDF vector of some n-grams, or 0 if it has none."""
        squares = (count**2 * self._squared_idf.get(ngram, self._unseen_squared_idf) for ngram, count in counts.items())
        norm = math.sqrt(sum(squares))
        return 1 / norm if norm else 0

    def candidate_vector(self, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
        """Returns the columns and values that any sentence would have as a row of `candidates`."""
        columns = []
        values = []
        for counts in _count_ngrams(tokens):
            keys = ((ngram, use) for ngram, count in counts.items() for use in range(count))
            known_columns = [column for column in map(self._columns.get, keys) if column is not None]
            columns += known_columns
            values += [self._inverse_norm(counts)] * len(known_columns)
        return np.array(columns, np.intp), np.array(values, np.float32)

    def candidate_matrix(self, sentences: Sequence[Tokens]) -> sparse.csr_array:
        """Returns the sentences' candidate vectors as rows."""
        # The empty sentence gives the first row its start, and leaves something to concatenate if there are no others.
        columns, values = zip(*map(self.candidate_vector, [(), *sentences]), strict=True)
        row_ends = np.cumsum([len(row) for row in columns])
        shape = (len(sentences), len(self._columns))
        return sparse.csr_array((np.concatenate(values), np.concatenate(columns), row_ends), shape)

    def mean_by_image(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Returns images x columns: the mean of each image's rows of `references` or `candidates`."""
        weights = 1 / np.bincount(self.image_of)[self.image_of]
        averaging = sparse.csr_array((weights, (self.image_of, np.arange(len(weights)))), dtype=np.float32)
        return averaging @ rows

    def presence(self) -> sparse.csr_array:
        """Returns images x columns: whether any of an image's captions has the n-gram."""
        return (self.mean_by_image(self.candidates) > 0).astype(np.float32)

    def precision_vector(self, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
        """Returns the columns of a sentence's longest n-grams, and their weights in its precision."""
        counts = _count_ngrams(tokens)[-1]
        keys = ((ngram, use) for ngram, count in counts.items() for use in range(count))
        columns = [column for column in map(self._columns.get, keys) if column is not None]
        return np.array(columns, np.intp), np.full(len(columns), 1 / max(1, counts.total()), np.float32)

    def most_central(self, rows: np.ndarray) -> int:
        """Returns the caption among `rows` with the highest mean CIDEr-D against the others."""
        sample = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_COMPARED)).astype(int)]
        scores = (self.candidates[sample] @ self.references[sample].T).toarray()
        np.fill_diagonal(scores, 0)
        lengths = self.lengths[sample]
        totals = (scores * length_penalty(lengths, lengths)).sum(1)
        return int(sample[totals.argmax()])
