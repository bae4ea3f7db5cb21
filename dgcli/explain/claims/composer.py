"""Putting a sentence together from clauses of the training captions.

A caption is cut into clauses that each say one thing, and its frame is the series of words that open them: "this bird
has a | , a | and a". Any clause fits a slot that opens with the same words, so the sentence keeps a real caption's
grammar. Only clauses that were read off the image are offered, and the choice among them goes by expected CIDEr-D.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, zip_longest

import numpy as np

from dgcli.explain.claims.consensus import Consensus, length_of, length_penalty
from dgcli.explain.claims.grammar import Statement, Tokens
from dgcli.explain.claims.phrases import Phrases
from dgcli.explain.claims.reader import Readout, Sightings

Slot = tuple[Tokens, bool]
"""The words that open a clause, and whether it speaks of the whole."""


@dataclass(frozen=True)
class Composing:
    """Chosen with each source left out in turn; see docs/explanations.md."""

    least_confidence: float = 0.25
    claim_bonus: float = 0.1
    """What each claim adds to a sentence's merit, as a share of its expected score."""
    most_rewarded: int = 3
    unplaced_cost: float = 0.08
    """What each part costs that is spoken of without a place."""
    frames: int = 32
    choices: int = 8
    refined: int = 6


@dataclass(frozen=True)
class Assertion:
    """That a part has these modifiers, or with none, that it is there."""

    phrase: str
    part: int
    modifiers: tuple[int, ...]

    def confidence(self, sightings: Sightings, row: int) -> float:
        if not self.modifiers:
            return min(1.0, float(sightings.visibility[row, self.part]))
        return float(sightings.confidence[row, self.part, list(self.modifiers)].min())


@dataclass(frozen=True)
class Clause:
    tokens: Tokens
    slot: Slot
    assertions: tuple[Assertion | None, ...]
    """None stands for what cannot be checked, such as a rare word or a denial."""


class Composer:
    def __init__(self, phrases: Phrases, readout: Readout, consensus: Consensus, composing: Composing) -> None:
        self.phrases, self.consensus, self.composing = phrases, consensus, composing
        self._optional, self._same_place = readout.optional.tolist(), readout.same_place.numpy()
        self._parts = {part: number for number, part in enumerate(phrases.parts)}
        self._modifiers = {word: number for number, word in enumerate(phrases.modifiers)}
        cut = [list(self.clauses_of(caption)) for caption in consensus.captions]
        self._frames = [tuple(clause.slot for clause in clauses) for clauses in cut]
        self._common_frames = [frame for frame, _ in Counter(self._frames).most_common(composing.frames)]
        uses = Counter(clause for clauses in cut for clause in clauses if all(clause.assertions))
        # In a large corpus, a clause that only one person wrote is often a slip.
        self._clauses = [clause for clause, count in uses.items() if count > (len(cut) > 2000)]
        numbers = {clause: number for number, clause in enumerate(self._clauses)}
        self._own_clauses = [tuple(numbers.get(clause) for clause in clauses) for clauses in cut]
        self._assertions = [[said for said in clause.assertions if said] for clause in self._clauses]
        self._places = [np.asarray(self._same_place[[said.part for said in own]].any(0)) for own in self._assertions]
        self._scorer = lru_cache(200_000)(consensus.candidate)
        self._vectors = consensus.matrix([clause.tokens for clause in self._clauses])
        lengths = np.arange(consensus.lengths.max() + 1)
        self._length_penalty = length_penalty(lengths, lengths) @ np.bincount(consensus.lengths) / len(cut)
        # Each clause's needs, as positions in an image's parts x (modifiers, visibility) table.
        width = len(phrases.modifiers) + 1
        needs = [[a.part * width + m for a in own for m in (*a.modifiers, width - 1)] for own in self._assertions]
        self._needs = np.array([need for own in needs for need in own], np.intp)
        self._first_needs = np.cumsum([0, *map(len, needs)])[:-1]

    def clauses_of(self, tokens: Tokens) -> Iterator[Clause]:
        grammar, start = self.phrases.grammar, 0
        statements = [s for s in grammar.statements(tokens) if s.modifiers or not s.nouns or self._is_optional(s)]
        for statement, following in zip(statements, [*statements[1:], None], strict=False):
            end = len(tokens)
            if following:
                gap = range(statement.end, following.start)
                end = next((at for at in gap if grammar.is_conjunction(tokens[at])), statement.end)
            opening = tokens.index(statement.modifiers[0], statement.start) if statement.modifiers else statement.start
            opening = statement.start if grammar.noun_first else opening
            words = tuple("a" if word == "an" else word for word in tokens[start:opening])
            is_whole = any(grammar.part(noun) == self.phrases.subject for noun in statement.nouns)
            assertions = tuple(self._assertion(statement, noun) for noun in statement.nouns)
            yield Clause(tokens[start:end], (words, is_whole), assertions or (None,))
            start = end

    def _is_optional(self, statement: Statement) -> bool:
        part = self._parts.get(self.phrases.grammar.part(statement.nouns[0]))
        return part is not None and self._optional[part]

    def _assertion(self, statement: Statement, noun: str) -> Assertion | None:
        grammar = self.phrases.grammar
        if grammar.part(noun) not in self._parts or not self._modifiers.keys() >= set(statement.modifiers):
            return None
        modifiers = tuple(self._modifiers[word] for word in statement.modifiers)
        return Assertion(grammar.phrase(statement.description, noun), self._parts[grammar.part(noun)], modifiers)

    def compose(self, sightings: Sightings, row: int, expected: np.ndarray) -> Tokens:
        """`expected` is the image's mean reference, as predicted. With nothing read, the likeliest caption is given."""
        options, worth = self._options(sightings, row, expected)
        whole = (self.consensus.candidates @ expected) * self._length_penalty[self.consensus.lengths]
        retrieved = np.argsort(-whole, kind="stable")[: self.composing.frames]
        frames = dict.fromkeys([*(self._frames[caption] for caption in retrieved), *self._common_frames])

        @lru_cache(None)
        def merit(chosen: tuple[int, ...]) -> float:
            tokens = self._joined(chosen)
            columns, values = self._scorer(tokens)
            length = self._length_penalty[min(length_of(tokens), len(self._length_penalty) - 1)]
            score = max(float(expected[columns] @ values) * length, 0) + 1e-3
            return score * self._factor([each for clause in chosen for each in worth[clause]])

        filled = [self._fill(frame, options) for frame in frames]
        # Changing one clause at a time does not reach every good caption, so those are starts too.
        for caption in retrieved:
            holding = [clause if clause in worth else None for clause in self._own_clauses[caption]]
            filled.append(self._fill(self._frames[caption], options, holding))
        drafts = sorted(filter(None, dict.fromkeys(filled)), key=merit, reverse=True)
        refined = []
        for draft in drafts[: self.composing.refined]:
            for position in range(len(draft)):
                before, after = draft[:position], draft[position + 1 :]
                free = [c for c in options[self._clauses[draft[position]].slot] if self._is_new(c, (*before, *after))]
                draft = max([draft, *((*before, c, *after) for c in free[: self.composing.choices])], key=merit)
            refined.append(draft)
        if not refined and worth:  # no frame opens with anything that was read
            return self._bare(next(iter(worth)))
        return self._joined(max(refined, key=merit)) if refined else self.consensus.captions[retrieved[0]]

    def _options(
        self, sightings: Sightings, row: int, expected: np.ndarray
    ) -> tuple[dict[Slot, list[int]], dict[int, list[float]]]:
        """The clauses that hold, by slot and best first; and their claims' confidence, or -1 without a place."""
        options: dict[Slot, list[int]] = defaultdict(list)
        if not self._clauses:
            return options, {}
        confidence, visible, placed = (
            v[row].numpy() for v in (sightings.confidence, sightings.visible, sightings.placed)
        )
        least = np.minimum.reduceat(np.column_stack([confidence, visible]).ravel()[self._needs], self._first_needs)
        worth = {
            clause: [float(least[clause]) if placed[said.part] else -1.0 for said in self._assertions[clause]]
            for clause in np.flatnonzero(least >= self.composing.least_confidence).tolist()
        }
        worth |= {clause: [] for clause in worth if self._clauses[clause].slot[1]}
        scores = (self._vectors @ expected).clip(min=0) + 1e-3
        ranked = sorted(worth, key=lambda clause: -scores[clause] * self._factor(worth[clause]))
        for clause in ranked:
            options[self._clauses[clause].slot].append(clause)
        return options, {clause: worth[clause] for clause in ranked}

    def _factor(self, worth: list[float]) -> float:
        claims = sorted((each for each in worth if each >= 0), reverse=True)
        bonus = self.composing.claim_bonus * sum(claims[: self.composing.most_rewarded])
        return (1 + bonus) * (1 - self.composing.unplaced_cost) ** (len(worth) - len(claims))

    def _fill(
        self, frame: tuple[Slot, ...], options: dict[Slot, list[int]], preferred: Sequence[int | None] = ()
    ) -> tuple[int, ...]:
        """A slot that nothing fits is left out, unless it opens the sentence."""
        chosen: tuple[int, ...] = ()
        for slot, first in zip_longest(frame, preferred):
            offered = chain([first], options.get(slot, ()))
            clause = next((c for c in offered if c is not None and self._is_new(c, chosen)), None)
            if clause is not None:
                chosen += (clause,)
            elif not chosen:
                break
        return chosen

    def _is_new(self, clause: int, others: tuple[int, ...]) -> bool:
        return not any(self._places[other][said.part] for said in self._assertions[clause] for other in others)

    def _joined(self, chosen: tuple[int, ...]) -> Tokens:
        return tuple(token for clause in chosen for token in self._clauses[clause].tokens)

    def _bare(self, clause: int) -> Tokens:
        return tuple(self._assertions[clause][0].phrase.split())
