"""Everything that is learnt from a run's training captions, and the claims file that stores it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.documents import Format
from dgcli.core.progress import progress
from dgcli.core.seeds import seeded_rng
from dgcli.explain.claims.composer import MIN_CONFIDENCE, Assertion, Composer
from dgcli.explain.claims.consensus import Consensus, Expected
from dgcli.explain.claims.grammar import Tokens, text_of, tokens_of
from dgcli.explain.claims.locator import Locator
from dgcli.explain.claims.phrases import Phrases
from dgcli.explain.claims.reader import PhraseReader, Readout, Sightings, fit_reader, split_into_batches
from dgcli.explain.claims.regression import affine, kernel_ridge_weights, principal_axes
from dgcli.explain.patches import Patches, PatchReader, looks_of, on_common_grid
from dgcli.explain.subjects import Subjects, evenly
from dgcli.models.tensors import read_weights, write_weights

CLAIMS_FORMAT = Format("dgcli-claims", 1, "Delete that file, and `dgcli explain` learns the phrases again.")

_MAX_IMAGES = 4000
_MAX_CAPTIONS_PER_IMAGE = 10

_PATCH_FEATURES = 96
_PATCH_WHITENING = 0.5
_PATCH_PCA_IMAGES = 96
_CONTEXT_FEATURES = 128

_NAMING_CONFIDENCE = 0.7
"""A region that is no claim gets a modifier only if it is this likely."""

# For the kernel ridge regression from an image to its captions. Chosen with each source domain left out in turn.
_CONTEXT_WEIGHT = 0.2
_PHRASE_WEIGHT = 0.6
_KERNEL_PENALTY = 1.0
_KERNEL_BATCH_SIZE = 2048


@dataclass(frozen=True)
class Encoding:
    """The principal axes on which patches and whole images are described. Claims files store the fields."""

    patch_axes: Tensor
    context_axes: Tensor

    @classmethod
    def fit(cls, source: PatchReader, training: Subjects, rows: np.ndarray) -> "Encoding":
        grids = source.grids(training, rows[evenly(len(rows), _PATCH_PCA_IMAGES)])
        patch_sample = torch.cat([grid.flatten(2).mT.flatten(0, 1) for _, grid in grids])
        patch_axes = principal_axes(patch_sample, _PATCH_FEATURES, _PATCH_WHITENING)
        patch_axes = patch_axes * patch_axes.shape[1] ** 0.5  # for a mean variance of 1
        context_axes = principal_axes(_image_vectors(training, rows), _CONTEXT_FEATURES)
        return cls(patch_axes, context_axes)

    def context(self, subjects: Subjects, rows: np.ndarray) -> Tensor:
        """Returns a short vector for each image as a whole."""
        return affine(_image_vectors(subjects, rows), self.context_axes)

    def patches(
        self, source: PatchReader, subjects: Subjects, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Patches]]:
        """Yields batches of rows with their patches."""
        for batch, grid in source.grids(subjects, rows):
            reduced = affine(grid.permute(0, 2, 3, 1), self.patch_axes).permute(0, 3, 1, 2)
            yield batch, Patches(on_common_grid(reduced), looks_of(subjects.pixels(batch)))

    def all_patches(self, source: PatchReader, subjects: Subjects, rows: np.ndarray) -> Patches:
        """Returns the patches of all the rows at once, in half precision to save memory."""
        features = []
        looks = []
        for _, patches in self.patches(source, subjects, rows):
            features.append(patches.features.half())
            looks.append(patches.looks.half())
        return Patches(torch.cat(features), torch.cat(looks))


def _image_vectors(subjects: Subjects, rows: np.ndarray) -> Tensor:
    """Returns each image's normalized features beside its class probabilities."""
    return torch.cat([F.normalize(subjects.features[rows]), subjects.logits[rows].softmax(1) / 2], 1)


def _phrase_vectors(sightings: Sightings) -> Tensor:
    """Returns the phrases that were read off each image, as one vector."""
    return (sightings.confidence * sightings.visibility.clamp(0, 1)[..., None]).flatten(1)


@dataclass(frozen=True)
class Memory:
    """The training images, as the kernel regression to captions sees them. Claims files store the fields."""

    contexts: Tensor
    readings: Tensor
    """Each image's phrase vector."""

    def kernel(self, contexts: Tensor, readings: Tensor) -> Tensor:
        """Returns the Gaussian kernel between some images and the training images."""
        context_distances = torch.cdist(contexts, self.contexts).square()
        phrase_distances = torch.cdist(readings, self.readings).square()
        phrase_variance = self.readings.var(0).sum().clamp(min=1e-6)
        return torch.exp(-_CONTEXT_WEIGHT * context_distances - _PHRASE_WEIGHT * phrase_distances / phrase_variance)


@dataclass
class Describer:
    """Reads claims off an image, and writes a sentence of them."""

    captions: list[list[Tokens]]
    """Those of each training image."""
    phrases: Phrases
    encoding: Encoding
    reader: PhraseReader
    memory: Memory

    @classmethod
    def fit(cls, source: PatchReader, training: Subjects, seed: int) -> "Describer | None":
        """Learns from the training images' captions. Returns None if too few of them share any phrase."""
        rows, captions = _captioned_images(training)
        phrases = Phrases.fit(captions)
        if not phrases.parts or not phrases.modifiers:
            return None
        encoding = Encoding.fit(source, training, rows)
        patches = encoding.all_patches(source, training, rows)
        contexts = encoding.context(training, rows)
        reader = fit_reader(phrases, phrases.count_mentions(captions), patches, contexts, seeded_rng(seed, "claims"))
        batches = split_into_batches(np.arange(len(rows)))
        readings = torch.cat([_phrase_vectors(reader.read(patches[batch], contexts[batch])) for batch in batches])
        return cls(captions, phrases, encoding, reader, Memory(contexts, readings))

    @cached_property
    def composer(self) -> Composer:
        return Composer(self.phrases, self.reader.readout, Consensus(self.captions))

    @cached_property
    def _nouns(self) -> list[str]:
        return self.phrases.usual_nouns(self.captions)

    def read(self, source: PatchReader, subjects: Subjects) -> Sightings:
        """Reads the phrases off every image."""
        batches = []
        for rows, patches in self.encoding.patches(source, subjects, np.arange(len(subjects.paths))):
            batches.append(self.reader.read(patches, self.encoding.context(subjects, rows)))
        columns = [torch.cat([getattr(batch, field.name) for batch in batches]) for field in fields(Sightings)]
        return Sightings(*columns)

    def sentences(self, sightings: Sightings, subjects: Subjects) -> list[str]:
        """Writes a sentence for every image."""
        contexts = self.encoding.context(subjects, np.arange(len(subjects.paths)))
        sentences = []
        with progress("Writing sentences", len(contexts)) as meter:
            for row, expected in enumerate(self._expected_references(contexts, _phrase_vectors(sightings))):
                sentences.append(text_of(self.composer.compose(sightings, row, expected)))
                meter.advance()
        return sentences

    def _expected_references(self, contexts: Tensor, readings: Tensor) -> Iterator[Expected]:
        """Yields what each image's captions hold, as kernel ridge regression predicts it."""
        training_kernel = self.memory.kernel(self.memory.contexts, self.memory.readings)
        consensus = self.composer.consensus
        references = consensus.mean_by_image(consensus.references).T.tocsr()
        presence = consensus.presence().T.tocsr()
        for rows in torch.arange(len(contexts)).split(_KERNEL_BATCH_SIZE):
            kernel = self.memory.kernel(contexts[rows], readings[rows])
            for weights in kernel_ridge_weights(training_kernel, kernel, _KERNEL_PENALTY):
                yield Expected(references @ weights.numpy(), (presence @ weights.numpy()).clip(0, 1))

    def assertions(self, sentence: str, sightings: Sightings, row: int) -> list[Assertion]:
        """Returns an image's claims: what its sentence says that was also read at a place."""
        by_part = {}
        for clause in self.composer.split_into_clauses(tokens_of(sentence)):
            for assertion in clause.assertions:
                by_part[assertion.part] = assertion
        placed = sightings.placed[row]
        return [
            assertion
            for part, assertion in by_part.items()
            if placed[part] and assertion.confidence(sightings, row) >= MIN_CONFIDENCE
        ]

    def phrase_at(self, sightings: Sightings, row: int, point: Sequence[float], reach: float) -> str | None:
        """Names the nearest part within `reach` of a point, with its best modifier if that is likely."""
        distances = (sightings.points[row] - torch.tensor(point)).norm(dim=1)
        distances[~sightings.placed[row]] = torch.inf
        part = int(distances.argmin())
        if distances[part] > reach:
            return None
        confidence, modifier = sightings.confidence[row, part].max(0)
        description = self.phrases.modifiers[modifier] if confidence >= _NAMING_CONFIDENCE else ""
        return self.phrases.grammar.phrase(description, self._nouns[part])

    def write(self, path: Path) -> None:
        """Writes a claims file."""
        groups = {"encoding": vars(self.encoding), "readout": vars(self.reader.readout), "memory": vars(self.memory)}
        for index, locator in enumerate(self.reader.locators):
            groups[f"locator{index}"] = locator.state_dict()
        weights = {f"{group}.{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}
        captions = [[" ".join(caption) for caption in image] for image in self.captions]
        write_weights(path, CLAIMS_FORMAT, weights, {"phrases": asdict(self.phrases), "captions": captions})

    @classmethod
    def stored(cls, path: Path) -> "Describer":
        """Reads a claims file."""
        weights, description = read_weights(path, CLAIMS_FORMAT)

        def group(name: str) -> dict[str, Tensor]:
            return {key.partition(".")[2]: tensor for key, tensor in weights.items() if key.startswith(f"{name}.")}

        try:
            locators = [Locator.from_state_dict(group(name)) for name in ("locator0", "locator1")]
            return cls(
                captions=[[tuple(caption.split(" ")) for caption in image] for image in description["captions"]],
                phrases=TypeAdapter(Phrases).validate_python(description["phrases"]),
                encoding=Encoding(**group("encoding")),
                reader=PhraseReader(locators, Readout(**group("readout"))),
                memory=Memory(**group("memory")),
            )
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise CLAIMS_FORMAT.damaged(path, "a part of it is missing") from None


def _captioned_images(training: Subjects) -> tuple[np.ndarray, list[list[Tokens]]]:
    """Returns the rows of the training images to learn from, and the tokens of their captions."""
    assert training.dataset is not None and training.indices is not None
    captions_by_row = []
    for index in training.indices.tolist():
        captions = map(tokens_of, training.dataset.captions_of(index))
        captions_by_row.append([caption for caption in captions if caption][:_MAX_CAPTIONS_PER_IMAGE])
    rows = np.flatnonzero([bool(captions) for captions in captions_by_row])
    rows = rows[evenly(len(rows), _MAX_IMAGES)]
    return rows, [captions_by_row[row] for row in rows]
