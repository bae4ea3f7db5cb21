"""Puts a sentence together from clauses of the training captions.

A caption is cut into clauses that each say one thing, and its frame is the series of words that open them: "this bird
has a | , a | and a". Any clause fits a slot that opens with the same words, so the sentence keeps a real caption's
grammar. Only clauses that were read off the image are offered, and the choice among them goes by expected CIDEr-D.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from dgcli.explain.claims.consensus import Consensus, Expected, length_penalty, word_count
from dgcli.explain.claims.grammar import Statement, Tokens
from dgcli.explain.claims.phrases import Phrases
from dgcli.explain.claims.reader import Readout, Sightings

# Chosen with each source domain left out in turn; see docs/explanations.md.
MIN_CONFIDENCE = 0.5
_CLAIM_BONUS = 0.2
"""What each claim adds to a sentence's merit, as a share of its expected score."""
_MAX_REWARDED_CLAIMS = 3
_UNPLACED_COST = 0.08
"""The share of its merit that a sentence loses for each part that it speaks of without a place."""
_PRECISION_BONUS = 1.5
"""The same share for a sentence whose every 4-gram is expected in a caption. CIDEr-D alone ignores common ones."""
_FRAMES = 32
"""How many frames are tried from the captions that fit the image best, and how many of the commonest."""
_REFINED_DRAFTS = 6
_ALTERNATIVES_PER_CLAUSE = 8

_LARGE_CORPUS = 2000
_MIN_SCORE = 1e-3
"""Added to every expected score, so that claims still decide among sentences that are expected to score nothing."""

Draft = tuple[int, ...]
"""A sentence, as indices into `Composer.clauses`."""


class Slot(NamedTuple):
    """The place of a clause in a frame."""

    opening_words: Tokens
    is_about_subject: bool


@dataclass(frozen=True)
class Assertion:
    """That a part has some modifiers or, if there are none, that it is there."""

    phrase: str
    part: int
    modifiers: tuple[int, ...]

    def confidence(self, sightings: Sightings, row: int) -> float:
        """Returns the confidence of the least certain modifier in one image, or else the part's visibility."""
        if not self.modifiers:
            return min(1.0, float(sightings.visibility[row, self.part]))
        return float(sightings.confidence[row, self.part, list(self.modifiers)].min())


@dataclass(frozen=True)
class Clause:
    """A stretch of a caption that makes one statement."""

    tokens: Tokens
    slot: Slot
    assertions: tuple[Assertion, ...]
    is_checkable: bool
    """False if it also says something that cannot be read off an image, such as a rare word or a denial."""


class Composer:
    """Holds the clauses and frames of the training captions, and writes an image's sentence from them."""

    def __init__(self, phrases: Phrases, readout: Readout, consensus: Consensus) -> None:
        self.phrases = phrases
        self.consensus = consensus
        self._optional_parts = readout.optional.tolist()
        self._part_index = {part: index for index, part in enumerate(phrases.parts)}
        self._modifier_index = {word: index for index, word in enumerate(phrases.modifiers)}

        captions = [list(self.split_into_clauses(caption)) for caption in consensus.captions]
        self._caption_frames = [tuple(clause.slot for clause in caption) for caption in captions]
        self._common_frames = [frame for frame, _ in Counter(self._caption_frames).most_common(_FRAMES)]

        # In a large corpus, a clause that only one person wrote is often a slip.
        min_uses = 2 if len(captions) > _LARGE_CORPUS else 1
        uses = Counter(chain.from_iterable(captions))
        self.clauses = [clause for clause, count in uses.items() if clause.is_checkable and count >= min_uses]
        clause_index = {clause: index for index, clause in enumerate(self.clauses)}
        self._caption_clauses = [tuple(map(clause_index.get, caption)) for caption in captions]
        self._clause_vectors = consensus.candidate_matrix([clause.tokens for clause in self.clauses])
        self._precision_vector = lru_cache(200_000)(consensus.precision_vector)
        self._sentence_vector = lru_cache(200_000)(consensus.candidate_vector)

        # For each clause, the parts that it speaks of, and those in the same place.
        same_place = readout.same_place.numpy()
        self._covered_parts = [
            np.asarray(same_place[[assertion.part for assertion in clause.assertions]].any(0))
            for clause in self.clauses
        ]
        # The cells that each clause depends on, end to end, so that an image's clauses are checked in one call.
        cells = [self._required_cells(clause) for clause in self.clauses]
        self._cells = np.array(list(chain.from_iterable(cells)), np.intp)
        self._cell_starts = np.cumsum([0, *map(len, cells)])[:-1]

        # For each length of sentence, its mean penalty against the training captions.
        lengths = np.arange(consensus.lengths.max() + 1)
        self._length_penalty = length_penalty(lengths, lengths) @ np.bincount(consensus.lengths) / len(captions)

    def split_into_clauses(self, tokens: Tokens) -> Iterator[Clause]:
        """Cuts a sentence into clauses. A conjunction between two statements opens the second clause."""
        grammar = self.phrases.grammar
        statements = [statement for statement in grammar.statements(tokens) if self._needs_clause(statement)]
        start = 0
        for statement, following in zip(statements, [*statements[1:], None], strict=False):
            end = len(tokens)
            if following:
                gap = range(statement.end, following.start)
                end = next((index for index in gap if grammar.is_conjunction(tokens[index])), statement.end)
            yield self._make_clause(tokens, start, end, statement)
            start = end

    def _needs_clause(self, statement: Statement) -> bool:
        """A bare noun, such as "this bird", says nothing, unless only some images show that part."""
        if statement.modifiers or not statement.nouns:
            return True
        part = self._part_index.get(self.phrases.grammar.part(statement.nouns[0]))
        return part is not None and self._optional_parts[part]

    def _make_clause(self, tokens: Tokens, start: int, end: int, statement: Statement) -> Clause:
        grammar = self.phrases.grammar
        opening_end = statement.start
        if statement.modifiers and not grammar.noun_first:
            opening_end = tokens.index(statement.modifiers[0], statement.start)
        opening_words = tuple("a" if word == "an" else word for word in tokens[start:opening_end])
        parts = [grammar.part(noun) for noun in statement.nouns]
        slot = Slot(opening_words, is_about_subject=self.phrases.subject in parts)

        assertions = []
        if all(word in self._modifier_index for word in statement.modifiers):
            modifiers = tuple(self._modifier_index[word] for word in statement.modifiers)
            for noun, part in zip(statement.nouns, parts, strict=True):
                if part in self._part_index:
                    phrase = grammar.phrase(statement.description, noun)
                    assertions.append(Assertion(phrase, self._part_index[part], modifiers))
        is_checkable = bool(parts) and len(assertions) == len(parts)
        return Clause(tokens[start:end], slot, tuple(assertions), is_checkable)

    def _required_cells(self, clause: Clause) -> list[int]:
        """Returns where the clause's modifiers and visibilities are in an image's parts x (modifiers + 1) table."""
        visibility_column = len(self.phrases.modifiers)
        cells = []
        for assertion in clause.assertions:
            row_start = assertion.part * (visibility_column + 1)
            cells += [row_start + column for column in (*assertion.modifiers, visibility_column)]
        return cells

    def compose(self, sightings: Sightings, row: int, expected: Expected) -> Tokens:
        """Returns the sentence for one image, or the likeliest training caption if no clause was read off it.

        Args:
            sightings: What was read off the images.
            row: The image's row in `sightings`.
        """
        caption_scores = (self.consensus.candidates @ expected.reference) * self._length_penalty[self.consensus.lengths]
        best_captions = np.argsort(-caption_scores, kind="stable")[:_FRAMES]
        claims = self._true_clauses(sightings, row)
        if not claims:
            return self.consensus.captions[best_captions[0]]

        clause_scores = (self._clause_vectors @ expected.reference).clip(min=0) + _MIN_SCORE
        ranked = sorted(claims, key=lambda clause: -clause_scores[clause] * _claim_factor(claims[clause]))
        options: dict[Slot, list[int]] = defaultdict(list)
        for clause in ranked:
            options[self.clauses[clause].slot].append(clause)

        @lru_cache(None)
        def merit(draft: Draft) -> float:
            confidences = [confidence for clause in draft for confidence in claims[clause]]
            return self._expected_score(self._tokens(draft), expected) * _claim_factor(confidences)

        frames = dict.fromkeys([*(self._caption_frames[caption] for caption in best_captions), *self._common_frames])
        drafts = [self._fill(frame, options) for frame in frames]
        # Changing one clause at a time does not reach every good caption, so those are starting points too.
        for caption in best_captions:
            true_clauses = [clause if clause in claims else None for clause in self._caption_clauses[caption]]
            drafts.append(self._fill(self._caption_frames[caption], options, preferred=true_clauses))
        drafts = sorted((draft for draft in dict.fromkeys(drafts) if draft), key=merit, reverse=True)
        if not drafts:  # no frame opens with anything that was read
            return tuple(self.clauses[ranked[0]].assertions[0].phrase.split())

        refined = []
        for draft in drafts[:_REFINED_DRAFTS]:
            for position in range(len(draft)):
                draft = max([draft, *self._alternatives(draft, position, options)], key=merit)
            refined.append(draft)
        return self._tokens(max(refined, key=merit))

    def _true_clauses(self, sightings: Sightings, row: int) -> dict[int, list[float | None]]:
        """Maps each clause that holds for an image to its claims' confidences, with None for a part without a place.

        A clause about the subject makes no claims.
        """
        if not self.clauses:
            return {}
        table = np.column_stack([sightings.confidence[row].numpy(), sightings.visible[row].numpy()])
        confidence = np.minimum.reduceat(table.ravel()[self._cells], self._cell_starts)
        placed = sightings.placed[row].numpy()
        claims: dict[int, list[float | None]] = {}
        for index in np.flatnonzero(confidence >= MIN_CONFIDENCE).tolist():
            clause = self.clauses[index]
            assertions = () if clause.slot.is_about_subject else clause.assertions
            claims[index] = [float(confidence[index]) if placed[assertion.part] else None for assertion in assertions]
        return claims

    def _expected_score(self, tokens: Tokens, expected: Expected) -> float:
        columns, values = self._sentence_vector(tokens)
        penalty = self._length_penalty[min(word_count(tokens), len(self._length_penalty) - 1)]
        cider = max(float(expected.reference[columns] @ values) * penalty, 0) + _MIN_SCORE
        columns, values = self._precision_vector(tokens)
        return cider * (1 + _PRECISION_BONUS * float(expected.presence[columns] @ values))

    def _fill(
        self, frame: tuple[Slot, ...], options: dict[Slot, list[int]], preferred: Sequence[int | None] = ()
    ) -> Draft:
        """Gives each slot its preferred clause, or else its best option, without speaking of a place twice.

        A slot that nothing fits is left out. If that is the first, the draft is empty.
        """
        draft: Draft = ()
        for slot, first_choice in zip_longest(frame, preferred):
            for clause in chain([first_choice], options.get(slot, ())):
                if clause is not None and self._is_new(clause, draft):
                    draft += (clause,)
                    break
            if not draft:
                break
        return draft

    def _alternatives(self, draft: Draft, position: int, options: dict[Slot, list[int]]) -> list[Draft]:
        """Returns the draft with each of the best other options for one of its slots."""
        before = draft[:position]
        after = draft[position + 1 :]
        slot = self.clauses[draft[position]].slot
        fitting = [clause for clause in options[slot] if self._is_new(clause, before + after)]
        return [(*before, clause, *after) for clause in fitting[:_ALTERNATIVES_PER_CLAUSE]]

    def _is_new(self, clause: int, others: Draft) -> bool:
        """Whether a clause speaks only of places that the others do not."""
        assertions = self.clauses[clause].assertions
        return not any(self._covered_parts[other][assertion.part] for assertion in assertions for other in others)

    def _tokens(self, draft: Draft) -> Tokens:
        return tuple(token for clause in draft for token in self.clauses[clause].tokens)


def _claim_factor(confidences: list[float | None]) -> float:
    """Returns what a score is multiplied by: more for confident claims, and less for parts without a place."""
    placed = sorted((confidence for confidence in confidences if confidence is not None), reverse=True)
    bonus = _CLAIM_BONUS * sum(placed[:_MAX_REWARDED_CLAIMS])
    unplaced_count = len(confidences) - len(placed)
    return (1 + bonus) * (1 - _UNPLACED_COST) ** unplaced_count
