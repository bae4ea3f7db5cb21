"""All that is learnt from a run's training captions: it reads claims off an image, and writes a sentence of them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.documents import Format
from dgcli.core.progress import progress
from dgcli.core.seeds import seeded_rng
from dgcli.explain.claims.composer import Assertion, Composer, Composing
from dgcli.explain.claims.consensus import Consensus
from dgcli.explain.claims.grammar import Tokens, text_of, tokens_of
from dgcli.explain.claims.locator import Locator
from dgcli.explain.claims.phrases import Phrases
from dgcli.explain.claims.reader import PhraseReader, Readout, Sightings, fit_reader
from dgcli.explain.claims.regression import affine, principal_axes
from dgcli.explain.patches import Patches, PatchReader, looks_of, on_common_grid
from dgcli.explain.subjects import Subjects, evenly
from dgcli.models.tensors import read_weights, write_weights

CLAIMS_FORMAT = Format("dgcli-claims", 1, "Delete that file, and `dgcli explain` learns the phrases again.")

_MOST_IMAGES, _MOST_CAPTIONS = 4000, 10
_PATCH_FEATURES, _CONTEXT_FEATURES = 96, 128
_WHITENING = 0.5
_AXES_IMAGES = 96
_FEWEST_CLAIMS, _LIKELY, _SURE = 2, 0.5, 0.7


@dataclass(frozen=True)
class Expecting:
    """Kernel ridge regression from an image to its captions' n-grams. Chosen with each source left out in turn."""

    context_weight: float = 0.1
    phrase_weight: float = 0.1
    penalty: float = 0.3


@dataclass(frozen=True)
class Encoding:
    """The axes on which patches and whole images are described."""

    patch_axes: Tensor
    context_axes: Tensor

    @classmethod
    def of(cls, source: PatchReader, training: Subjects, rows: np.ndarray) -> "Encoding":
        grids = source.grids(training, rows[evenly(len(rows), _AXES_IMAGES)])
        sample = torch.cat([grid.flatten(2).mT.flatten(0, 1) for _, grid in grids])
        patch_axes = principal_axes(sample, _PATCH_FEATURES, _WHITENING)
        context_axes = principal_axes(_whole_images(training, rows), _CONTEXT_FEATURES)
        return cls(patch_axes * patch_axes.shape[1] ** 0.5, context_axes)

    def context(self, subjects: Subjects, rows: np.ndarray) -> Tensor:
        return affine(_whole_images(subjects, rows), self.context_axes)

    def patches(
        self, source: PatchReader, subjects: Subjects, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Patches]]:
        for batch, grid in source.grids(subjects, rows):
            reduced = affine(grid.permute(0, 2, 3, 1), self.patch_axes).permute(0, 3, 1, 2)
            yield batch, Patches(on_common_grid(reduced), looks_of(subjects.pixels(batch)))


def _whole_images(subjects: Subjects, rows: np.ndarray) -> Tensor:
    return torch.cat([F.normalize(subjects.features[rows]), subjects.logits[rows].softmax(1) / 2], 1)


@dataclass(frozen=True)
class Memory:
    """The training images, as the sentence's regression sees them."""

    contexts: Tensor
    readings: Tensor


@dataclass
class Describer:
    captions: list[list[Tokens]]
    phrases: Phrases
    encoding: Encoding
    reader: PhraseReader
    memory: Memory
    expecting: Expecting = Expecting()
    composing: Composing = Composing()  # noqa: RUF009

    @classmethod
    def fit(cls, source: PatchReader, training: Subjects, seed: int) -> "Describer | None":
        """None if too few images have captions to learn any phrase."""
        assert training.dataset is not None and training.indices is not None
        written = [[tokens_of(c) for c in training.dataset.captions_of(index)] for index in training.indices.tolist()]
        rows = np.flatnonzero([any(own) for own in written])
        rows = rows[evenly(len(rows), _MOST_IMAGES)]
        captions = [[caption for caption in written[row] if caption][:_MOST_CAPTIONS] for row in rows]
        phrases = Phrases.of(captions)
        if not phrases.parts or not phrases.modifiers:
            return None
        encoding = Encoding.of(source, training, rows)
        batches = [(p.features.half(), p.looks.half()) for _, p in encoding.patches(source, training, rows)]
        patches, context = Patches(*map(torch.cat, zip(*batches, strict=True))), encoding.context(training, rows)
        del batches
        reader = fit_reader(phrases, phrases.count(captions), patches, context, seeded_rng(seed, "claims"))
        pieces = np.array_split(np.arange(len(rows)), -(-len(rows) // 64))
        readings = torch.cat([_reading(reader.read(patches[piece], context[piece])) for piece in pieces])
        return cls(captions, phrases, encoding, reader, Memory(context, readings))

    def read(self, source: PatchReader, subjects: Subjects) -> Sightings:
        batches = self.encoding.patches(source, subjects, np.arange(len(subjects.paths)))
        read = [self.reader.read(patches, self.encoding.context(subjects, rows)) for rows, patches in batches]
        return Sightings(*(torch.cat([getattr(own, field.name) for own in read]) for field in fields(Sightings)))

    def sentences(self, sightings: Sightings, subjects: Subjects) -> list[str]:
        contexts, sentences = self.encoding.context(subjects, np.arange(len(subjects.paths))), []
        with progress("Writing sentences", len(contexts)) as meter:
            for row, expected in enumerate(self._expected_references(sightings, contexts)):
                sentences.append(text_of(self.composer.compose(sightings, row, expected)))
                meter.advance()
        return sentences

    def _expected_references(self, sightings: Sightings, contexts: Tensor) -> Iterator[np.ndarray]:
        memory, consensus = self.memory, self.composer.consensus
        among_training = self._kernel(memory.contexts, memory.readings)
        factor = torch.linalg.cholesky(among_training + self.expecting.penalty * torch.eye(len(among_training)))
        per_image = np.bincount(consensus.image_of)[consensus.image_of]
        means = sparse.csr_array((1 / per_image, (consensus.image_of, np.arange(len(per_image)))), dtype=np.float32)
        references, readings = (means @ consensus.references).T.tocsr(), _reading(sightings)
        for rows in torch.arange(len(contexts)).split(256):
            weights = torch.cholesky_solve(self._kernel(contexts[rows], readings[rows]).T, factor).T
            weights += (1 - weights.sum(1, keepdim=True)) / len(factor)
            yield from (references @ own.numpy() for own in weights)

    def assertions(self, sentence: str, sightings: Sightings, row: int) -> list[Assertion]:
        """What a sentence says that was read at a place; and if that is little, sure phrases of other parts."""
        said = {a.part: a for clause in self.composer.clauses_of(tokens_of(sentence)) for a in clause.assertions if a}
        least = self.composing.least_confidence
        claims = [a for a in said.values() if sightings.placed[row, a.part] and a.confidence(sightings, row) >= least]
        confidence, modifiers = sightings.confidence[row].max(1)
        for part in torch.where(sightings.placed[row] & (confidence >= _SURE))[0].tolist():  # the commonest first
            if len(claims) < _FEWEST_CLAIMS and not self.reader.readout.same_place[part, [*said]].any():
                phrase = self.phrases.grammar.phrase(self.phrases.modifiers[modifiers[part]], self.phrases.parts[part])
                said[part] = Assertion(phrase, part, (int(modifiers[part]),))
                claims.append(said[part])
        return claims

    def phrase_at(self, sightings: Sightings, row: int, point: Sequence[float], reach: float) -> str | None:
        """The nearest part within `reach` of a point, with its likeliest modifier."""
        distances = (sightings.points[row] - torch.tensor(point)).norm(dim=1).masked_fill(~sightings.placed[row], 9)
        part = int(distances.argmin())
        if distances[part] > reach:
            return None
        confidence, modifier = sightings.confidence[row, part].max(0)
        description = self.phrases.modifiers[modifier] if confidence >= _LIKELY else ""
        return self.phrases.grammar.phrase(description, self.phrases.parts[part])

    @cached_property
    def composer(self) -> Composer:
        return Composer(self.phrases, self.reader.readout, Consensus(self.captions), self.composing)

    def _kernel(self, contexts: Tensor, readings: Tensor) -> Tensor:
        known = self.memory.readings
        spread = known.var(0).sum().clamp(min=1e-6)
        distances = self.expecting.context_weight * torch.cdist(contexts, self.memory.contexts).square()
        return torch.exp(-distances - self.expecting.phrase_weight * torch.cdist(readings, known).square() / spread)

    def write(self, path: Path) -> None:
        groups = {"encoding": vars(self.encoding), "readout": vars(self.reader.readout), "memory": vars(self.memory)}
        groups |= {f"locator{n}": locator.state_dict() for n, locator in enumerate(self.reader.locators)}
        weights = {f"{group}.{name}": tensor for group, own in groups.items() for name, tensor in own.items()}
        captions = [[" ".join(caption) for caption in own] for own in self.captions]
        write_weights(path, CLAIMS_FORMAT, weights, {"phrases": asdict(self.phrases), "captions": captions})

    @classmethod
    def stored(cls, path: Path) -> "Describer":
        weights, description = read_weights(path, CLAIMS_FORMAT)

        def group(name: str) -> dict[str, Tensor]:
            return {key.partition(".")[2]: tensor for key, tensor in weights.items() if key.startswith(f"{name}.")}

        try:
            locators = [Locator.of(group(f"locator{n}")) for n in range(2)]
            return cls(
                [[tuple(caption.split(" ")) for caption in own] for own in description["captions"]],
                TypeAdapter(Phrases).validate_python(description["phrases"]),
                Encoding(**group("encoding")),
                PhraseReader(locators, Readout(**group("readout"))),
                Memory(**group("memory")),
            )
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise CLAIMS_FORMAT.damaged(path, "a part of it is missing") from None


def _reading(sightings: Sightings) -> Tensor:
    """An image's phrases as one vector."""
    return (sightings.confidence * sightings.visibility.clamp(0, 1)[..., None]).flatten(1)
