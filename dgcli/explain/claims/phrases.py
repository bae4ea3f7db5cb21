"""The phrases that a dataset's captions use often enough to be learnt, and which images they are said of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dgcli.explain.claims.grammar import Grammar, Tokens

_MAX_PARTS = 40
_MAX_MODIFIERS = 48
_MIN_IMAGES = 3

_SYNONYM_MIN_IMAGES = 50
_SYNONYM_MIN_AGREEMENT = 1.8
"""As a multiple of the agreement that chance gives."""
_SYNONYM_MAX_COOCCURRENCE = 0.15


@dataclass(frozen=True)
class Mentions:
    """What the captions of some images say. A mention of a part counts for its synonyms too."""

    counts: np.ndarray
    """Images x parts x modifiers: how many captions use the phrase."""
    named: np.ndarray
    """Images x parts: whether any caption names the part."""
    cooccurrence: np.ndarray
    """Parts x parts: how often one caption names both, where 1 is chance. Synonyms are near 0."""


@dataclass(frozen=True)
class Phrases:
    """The vocabulary of claims. Claims files store the fields.

    A part is anything that captions name, and a phrase is a part with one modifier.
    """

    grammar: Grammar
    parts: list[str]
    """The commonest first."""
    modifiers: list[str]
    subject: str | None
    """The noun for the whole, as in "this bird has", which has no place of its own."""

    @classmethod
    def fit(cls, images: Sequence[Sequence[Tokens]]) -> "Phrases":
        """Finds the common parts and modifiers in each image's captions."""
        grammar = Grammar.of(images)
        images_with_part: Counter[str] = Counter()
        images_with_modifier: Counter[str] = Counter()
        uses: Counter[str] = Counter()
        bare_uses: Counter[str] = Counter()
        for captions in images:
            mentions = [mention for caption in captions for mention in _mentions(grammar, caption)]
            # Sorted, since ties in the counts are broken by the order of insertion.
            images_with_part.update(sorted({part for part, _ in mentions}))
            images_with_modifier.update(sorted({word for _, words in mentions for word in words}))
            uses.update(part for part, _ in mentions)
            bare_uses.update(part for part, words in mentions if not words)

        min_images = max(_MIN_IMAGES, len(images) // 100)
        parts = [part for part, count in images_with_part.most_common(_MAX_PARTS) if count >= min_images]
        modifiers = [word for word, count in images_with_modifier.most_common(_MAX_MODIFIERS) if count >= min_images]

        subject = max(parts, key=lambda part: bare_uses[part], default=None)
        if subject:
            is_often_bare = bare_uses[subject] > uses[subject] / 3
            is_in_most_images = images_with_part[subject] > len(images) / 2
            if not (is_often_bare and is_in_most_images):
                subject = None
        return cls(grammar, parts, modifiers, subject)

    def usual_nouns(self, images: Sequence[Sequence[Tokens]]) -> list[str]:
        """Returns the noun that captions use most for each part, which may be a plural, such as `rectrices`."""
        statements = (each for captions in images for caption in captions for each in self.grammar.statements(caption))
        uses = Counter(noun for statement in statements for noun in statement.nouns)
        commonest = {self.grammar.part(noun): noun for noun in sorted(uses, key=uses.__getitem__)}
        return [commonest.get(part, part) for part in self.parts]

    def count_mentions(self, images: Sequence[Sequence[Tokens]]) -> Mentions:
        """Counts the phrases in each image's captions."""
        part_index = {part: index for index, part in enumerate(self.parts)}
        modifier_index = {word: index for index, word in enumerate(self.modifiers)}
        counts = np.zeros((len(images), len(self.parts), len(self.modifiers)), np.float32)
        named = np.zeros((len(images), len(self.parts)), bool)
        cooccurrence = np.zeros((len(self.parts), len(self.parts)), np.float32)
        for row, captions in enumerate(images):
            for caption in captions:
                in_caption = np.zeros(len(self.parts), bool)
                for part, words in _mentions(self.grammar, caption):
                    if part in part_index:
                        modifiers = [modifier_index[word] for word in words if word in modifier_index]
                        counts[row, part_index[part], modifiers] += 1
                        in_caption[part_index[part]] = True
                named[row] |= in_caption
                cooccurrence += np.outer(in_caption, in_caption)

        captions_with_part = cooccurrence.diagonal()
        caption_count = sum(map(len, images))
        cooccurrence *= caption_count / np.outer(captions_with_part, captions_with_part).clip(min=1)
        synonyms = _find_synonyms(counts, cooccurrence)
        return Mentions(synonyms.astype(np.float32) @ counts, named @ synonyms, cooccurrence)


def _mentions(grammar: Grammar, caption: Tokens) -> Iterator[tuple[str, Tokens]]:
    """Yields each part that a caption names, with its modifiers."""
    for statement in grammar.statements(caption):
        for noun in statement.nouns:
            yield grammar.part(noun), statement.modifiers


def _find_synonyms(counts: np.ndarray, cooccurrence: np.ndarray) -> np.ndarray:
    """Returns parts x parts: whether two are one thing, as `bill` and `beak` are.

    Hardly a caption names both, and different captions of an image say the same of them.
    """
    directions = counts / np.linalg.norm(counts, axis=2, keepdims=True).clip(min=1)
    described = counts.any(2).astype(np.float32)
    images_with_both = np.matmul(described.T, described)
    mean_directions = directions.sum(0) / described.sum(0).clip(min=1)[:, None]
    agreement = np.tensordot(directions, directions, ((0, 2), (0, 2))) / images_with_both.clip(min=1)
    min_agreement = _SYNONYM_MIN_AGREEMENT * mean_directions @ mean_directions.T
    alike = (images_with_both >= _SYNONYM_MIN_IMAGES) & (agreement > min_agreement)
    return np.eye(len(alike), dtype=bool) | (alike & (cooccurrence < _SYNONYM_MAX_COOCCURRENCE))
