"""The phrases that a dataset's captions use often enough to be learnt, and which images they are said of."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dgcli.explain.claims.grammar import Grammar, Tokens

_MOST_PARTS, _MOST_MODIFIERS = 40, 48
_FEWEST_IMAGES = 3
_FEWEST_SHARED, _LEAST_OVER_CHANCE, _MOST_TOGETHER = 50, 1.8, 0.15


@dataclass(frozen=True)
class Phrases:
    """A part is anything that captions name. A phrase is a part with one modifier."""

    grammar: Grammar
    parts: list[str]
    modifiers: list[str]
    subject: str | None
    """The noun for the whole, as in "this bird has", which has no place of its own."""

    @classmethod
    def of(cls, images: Sequence[Sequence[Tokens]]) -> "Phrases":
        grammar = Grammar.of(images)
        images_with: Counter[str] = Counter()
        modifiers: Counter[str] = Counter()
        uses: Counter[str] = Counter()
        bare: Counter[str] = Counter()
        for own in images:
            said = [(grammar.part(n), s.modifiers) for c in own for s in grammar.statements(c) for n in s.nouns]
            images_with.update(sorted({part for part, _ in said}))
            modifiers.update(sorted({word for _, words in said for word in words}))
            uses.update(part for part, _ in said)
            bare.update(part for part, words in said if not words)
        fewest = max(_FEWEST_IMAGES, len(images) // 100)
        parts = [part for part, count in images_with.most_common(_MOST_PARTS) if count >= fewest]
        subject = max(parts, key=bare.__getitem__, default=None)
        if subject and not (3 * bare[subject] > uses[subject] and 2 * images_with[subject] > len(images)):
            subject = None
        return cls(grammar, parts, [w for w, n in modifiers.most_common(_MOST_MODIFIERS) if n >= fewest], subject)

    def count(self, images: Sequence[Sequence[Tokens]]) -> "Mentions":
        parts, modifiers = ({name: n for n, name in enumerate(names)} for names in (self.parts, self.modifiers))
        said = np.zeros((len(images), len(parts), len(modifiers)), np.float32)
        named, together = np.zeros(said.shape[:2], bool), np.zeros((len(parts), len(parts)), np.float32)
        for row, own in enumerate(images):
            for caption in own:
                here = np.zeros(len(parts), np.float32)
                for statement in self.grammar.statements(caption):
                    for part in (parts[p] for p in map(self.grammar.part, statement.nouns) if p in parts):
                        said[row, part, [modifiers[word] for word in statement.modifiers if word in modifiers]] += 1
                        named[row, part] = here[part] = 1
                together += here[:, None] * here
        alone = together.diagonal()
        together *= sum(map(len, images)) / (alone[:, None] * alone).clip(min=1)
        synonyms = _synonyms(said, together)
        return Mentions(synonyms.astype(np.float32) @ said, named @ synonyms, together)


def _synonyms(said: np.ndarray, together: np.ndarray) -> np.ndarray:
    """Parts x parts, such as `bill` and `beak`: no caption names both, and different captions say the same of them."""
    unit = said / np.linalg.norm(said, axis=2, keepdims=True).clip(min=1)
    described = said.any(2).astype(np.float32)
    both = np.matmul(described.T, described)
    usual = unit.sum(0) / described.sum(0).clip(min=1)[:, None]
    agreement = np.tensordot(unit, unit, ((0, 2), (0, 2))) / both.clip(min=1)
    alike = (both >= _FEWEST_SHARED) & (agreement > _LEAST_OVER_CHANCE * usual @ usual.T)
    return np.eye(len(both), dtype=bool) | (alike & (together < _MOST_TOGETHER))


@dataclass(frozen=True)
class Mentions:
    said: np.ndarray
    """Images x parts x modifiers: how many captions use the phrase, or a synonym."""
    named: np.ndarray
    """Images x parts: whether any caption names the part."""
    together: np.ndarray
    """Parts x parts: how often one caption names both, where 1 is chance. Synonyms are near 0."""
