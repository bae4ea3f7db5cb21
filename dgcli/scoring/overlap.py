"""BLEU, CIDEr-D and ROUGE-L of tokenised sentences.

The values are pycocoevalcap's. Here the references are counted once for all metrics and candidate sets, in sparse
matrices, which is over ten times faster.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse

ORDERS = (1, 2, 3, 4)
LENGTH_SIGMA = 6.0
_RECALL_WEIGHT = 1.2**2


def overlap_scores(
    candidate_sets: Sequence[Sequence[str]], references: Sequence[Sequence[str]]
) -> list[dict[str, float]]:
    """For each set, fractions by metric. A set has one sentence for each entry of `references`."""
    images = len(references)
    image_of = np.repeat(np.arange(images), [len(expected) for expected in references])
    words = [sentence.split() for sentence in itertools.chain(*references, *candidate_sets)]
    lengths = np.array([len(sentence) for sentence in words])
    counts = [_ngram_counts(words, order) for order in ORDERS]
    first = len(image_of)
    corpus = _References([matrix[:first] for matrix in counts], lengths[:first], image_of)
    scores = []
    for start, candidates in zip(itertools.count(first, images), candidate_sets):
        rows = slice(start, start + images)
        found = [matrix[rows] for matrix in counts]
        bleu = {f"BLEU-{order}": value for order, value in zip(ORDERS, corpus.bleu(found, lengths[rows]), strict=True)}
        rouge = float(np.mean(list(map(_rouge_l, candidates, references))))
        scores.append({**bleu, "ROUGE-L": rouge, "CIDEr-D": corpus.cider_d(found, lengths[rows])})
    return scores


def _ngram_counts(sentences: list[list[str]], order: int) -> sparse.csr_array:
    """A row per sentence, and a column per n-gram."""
    column: dict[tuple[str, ...], int] = defaultdict(itertools.count().__next__)
    columns = [column[gram] for words in sentences for gram in zip(*(words[i:] for i in range(order)), strict=False)]
    rows = np.repeat(np.arange(len(sentences)), [max(len(words) - order + 1, 0) for words in sentences])
    positions = (rows, np.array(columns, dtype=int))
    return sparse.csr_array((np.ones(len(columns)), positions), shape=(len(sentences), len(column) + 1))


class _References:
    def __init__(self, counts: list[sparse.csr_array], lengths: np.ndarray, image_of: np.ndarray) -> None:
        self.lengths, self.image_of = lengths, image_of
        self.per_image = np.bincount(image_of)
        self.counts = counts
        self.most = [self._most_in_one_reference(matrix) for matrix in counts]
        images_with = [np.bincount(most.indices, minlength=most.shape[1]) for most in self.most]
        self.rarity = [np.log(len(self.per_image)) - np.log(np.maximum(count, 1)) for count in images_with]

    def _most_in_one_reference(self, counts: sparse.csr_array) -> sparse.csr_array:
        entries, width = counts.tocoo(), counts.shape[1]
        cells, cell_of = np.unique(self.image_of[entries.row] * width + entries.col, return_inverse=True)
        most = np.zeros(len(cells))
        np.maximum.at(most, cell_of, entries.data)
        return sparse.csr_array((most, np.divmod(cells, width)), shape=(len(self.per_image), width))

    def bleu(self, found: list[sparse.csr_array], lengths: np.ndarray) -> list[float]:
        # Of each image's references, the one nearest in length counts; in a tie, the shorter.
        by_nearness = np.lexsort((self.lengths, np.abs(self.lengths - lengths[self.image_of]), self.image_of))
        nearest = self.lengths[by_nearness[np.cumsum(self.per_image) - self.per_image]]
        matched = [counts.minimum(most).sum() for counts, most in zip(found, self.most, strict=True)]
        precisions = _smoothed(np.array(matched), np.array([counts.sum() for counts in found]))
        brevity = np.exp(min(1 - 1 / _smoothed(lengths.sum(), nearest.sum()), 0))
        return (brevity * np.cumprod(precisions) ** (1 / np.array(ORDERS))).tolist()

    def cider_d(self, found: list[sparse.csr_array], lengths: np.ndarray) -> float:
        similarity = np.zeros(len(self.image_of))
        for counts, expected, rarity in zip(found, self.counts, self.rarity, strict=True):
            beside, weights = counts[self.image_of], rarity**2
            clipped = beside.minimum(expected).multiply(expected) @ weights
            norms = np.sqrt((beside.power(2) @ weights) * (expected.power(2) @ weights))
            similarity += clipped / np.where(norms > 0, norms, 1)
        # pycocoevalcap measures length in word pairs, which differs for an empty sentence.
        gap = np.maximum(lengths[self.image_of], 1) - np.maximum(self.lengths, 1)
        similarity *= np.exp(-(gap**2) / (2 * LENGTH_SIGMA**2)) * 10 / len(ORDERS)
        return float(np.mean(np.bincount(self.image_of, similarity) / self.per_image))


def _smoothed(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return (part + 1e-15) / (whole + 1e-9)


def _rouge_l(candidate: str, references: Sequence[str]) -> float:
    words = candidate.split(" ")
    word_bits: dict[str, int] = defaultdict(int)
    for position, word in enumerate(words):
        word_bits[word] |= 1 << position
    precision = recall = 0.0
    for reference in references:
        expected = reference.split(" ")
        common = _common_subsequence(word_bits, len(words), expected)
        precision, recall = max(precision, common / len(words)), max(recall, common / len(expected))
    return (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision) if precision else 0.0


def _common_subsequence(word_bits: dict[str, int], length: int, other: list[str]) -> int:
    """The longest one's length, with a whole row of the usual table held in the bits of one integer."""
    row = full = (1 << length) - 1
    for word in other:
        if matches := row & word_bits.get(word, 0):
            row = ((row + matches) | (row - matches)) & full
    return length - row.bit_count()
