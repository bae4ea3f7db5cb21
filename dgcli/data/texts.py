"""The sentences that a run may learn from: those of its training images, and no others."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dgcli.dataset.manifest import Dataset

END = 0
"""Ends a sentence and pads it. It also starts one, unless the vocabulary has `START_WORD`."""
UNKNOWN = 1
START_WORD = "<start of sentence>"

SELF_SUPERVISED = "ste"
"""In place of a text encoder's name: sentences are embedded by the generator itself."""

_INSIDE_WORDS = "-'’"


def words_of(sentence: str) -> list[str]:
    """Lower-case words without punctuation, in any language written with spaces."""
    text = unicodedata.normalize("NFC", sentence).lower()
    spaced = "".join(" " if unicodedata.category(c)[0] == "P" and c not in _INSIDE_WORDS else c for c in text)
    return [word for token in spaced.split() if (word := token.strip(_INSIDE_WORDS))]


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...]

    @classmethod
    def of(cls, counts: Counter[str], min_count: int, *, own_start: bool = False) -> "Vocabulary":
        common = sorted(word for word, count in counts.items() if count >= min_count)
        return cls(("<end>", "<unknown>", *[START_WORD] * own_start, *common))

    @cached_property
    def start(self) -> int:
        return self.words.index(START_WORD) if START_WORD in self.words else END

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words) if number > UNKNOWN}

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self._numbers.get(word, UNKNOWN) for word in words]

    def decode(self, tokens: Iterable[int]) -> str:
        return " ".join(self.words[token] for token in tokens if token not in (END, self.start))


class Corpus:
    """Training sentences, and which of them describe each training image."""

    def __init__(self, by_image: dict[int, Sequence[str]]) -> None:
        self.sentences = sorted({sentence for sentences in by_image.values() for sentence in sentences})
        number = {sentence: position for position, sentence in enumerate(self.sentences)}
        self.choices = {index: [number[s] for s in sentences] for index, sentences in by_image.items() if sentences}

    @classmethod
    def per_image(cls, dataset: Dataset, train: np.ndarray) -> "Corpus":
        return cls({index: dataset.captions_of(index) for index in train.tolist()})

    @classmethod
    def per_class(cls, labels: np.ndarray | Sequence[int], train: Iterable[int], texts: Sequence[str]) -> "Corpus":
        by_class = [[text] if text else [] for text in texts]
        return cls({index: by_class[labels[index]] for index in train})

    @cached_property
    def words(self) -> list[list[str]]:
        return [words_of(sentence) for sentence in self.sentences]

    @cached_property
    def uses(self) -> Counter[int]:
        return Counter(number for numbers in self.choices.values() for number in numbers)

    def vocabulary(self, min_count: int, *, own_start: bool = False) -> Vocabulary:
        counts: Counter[str] = Counter()
        for number, uses in self.uses.items():
            for word in self.words[number]:
                counts[word] += uses
        return Vocabulary.of(counts, min_count, own_start=own_start)

    def tokens(self, vocabulary: Vocabulary, max_words: int) -> tuple[np.ndarray, np.ndarray]:
        """Each sentence's tokens, padded, and its length with the closing END. A sentence that was cut has none."""
        lengths = np.array([min(len(words) + 1, max_words) for words in self.words])
        tokens = np.full((len(lengths), lengths.max()), END)
        for row, words in zip(tokens, self.words, strict=True):
            row[: len(words)] = vocabulary.encode(words[:max_words])
        return tokens, lengths

    def padded_tokens(self, vocabulary: Vocabulary, words: int) -> tuple[np.ndarray, np.ndarray]:
        """As GVRT's code has them: cut or padded with END to `words`, closed by one more, and all of it counted."""
        tokens, _ = self.tokens(vocabulary, words)
        padded = np.pad(tokens, ((0, 0), (0, words + 1 - tokens.shape[1])), constant_values=END)
        return padded, np.full(len(padded), words + 1)

    def draw(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `indices` that have text, and one of its sentences for each."""
        rows = [row for row, index in enumerate(indices.tolist()) if index in self.choices]
        options = [self.choices[indices[row]] for row in rows]
        drawn = [numbers[int(u * len(numbers))] for numbers, u in zip(options, rng.random(len(rows)), strict=True)]
        return np.array(rows, np.int64), np.array(drawn, np.int64)

    def central_sentences(self, labels: Sequence[int], classes: int, embeddings: np.ndarray) -> list[str]:
        """For each class, the sentence nearest the mean embedding of its sentences."""
        numbers: list[list[int]] = [[] for _ in range(classes)]
        for index, choices in sorted(self.choices.items()):
            numbers[labels[index]] += choices
        central = []
        for own in numbers:
            distances = np.linalg.norm(embeddings[own] - embeddings[own].mean(0), axis=1) if own else None
            central.append("" if distances is None else self.sentences[own[distances.argmin()]])
        return central
