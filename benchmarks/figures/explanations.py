"""Measures the sentences, claims and reasons that `dgcli explain` wrote for CUB-DG, each beside a baseline."""

import json
import math
import tarfile
from collections import defaultdict
from functools import cached_property
from itertools import chain, product
from pathlib import PurePosixPath

import numpy as np
import torch
from PIL import Image
from pycocoevalcap.cider.cider import Cider

from benchmarks.figures.intervals import by_domain, differences, shown
from benchmarks.figures.targets import Target, picture_of
from dgcli.dataset.splits import joined
from dgcli.explain import quality
from dgcli.explain.because import RADIUS, OcclusionTest, occlude
from dgcli.explain.claims.grammar import Grammar, tokens_of
from dgcli.explain.generator import training_corpus
from dgcli.scoring.tokens import stanford_tokens
from tests.support.needs import shared

_MAX_DISTANCE_TO_PART = 0.1
_SAME_PART = {"beak": "bill", "head": "crown", "forehead": "crown", "neck": "throat", "foot": "leg", "feet": "leg"}
_SAME_PART |= {"tarsus": "leg", "chest": "breast", "abdomen": "belly"}


def part_named(phrase):
    """Returns the part that a phrase ends with, under one name for all its synonyms."""
    word = phrase.split()[-1]
    singular = word.removesuffix("s")
    return _SAME_PART.get(word) or _SAME_PART.get(singular, singular)


def _read_table(archive, name):
    with tarfile.open(shared(f"data/CUB_200_2011-{archive}.tgz")) as tar:
        text = tar.extractfile(f"CUB_200_2011/{name}").read().decode()
    return [line.split(" ", 1) for line in text.splitlines()]


def marked_parts():
    """Returns the places that CUB's crowd workers marked for each photo's visible parts, in fractions of its sides."""
    with tarfile.open(shared("data/CUB_200_2011-first30.tgz")) as tar:
        photos = (member for member in tar if member.name.endswith(".jpg"))
        sizes = {PurePosixPath(photo.name).stem: Image.open(tar.extractfile(photo)).size for photo in photos}
    stems = {number: PurePosixPath(path).stem for number, path in _read_table("metadata", "images.txt")}
    names = dict(_read_table("parts", "parts/parts.txt"))
    marks = defaultdict(lambda: defaultdict(list))
    for number, rest in _read_table("parts", "parts/part_locs.txt"):
        part, x, y, visible = rest.split()
        stem = stems[number]
        if visible == "1" and stem in sizes:
            marks[stem][part_named(names[part])].append(np.array([float(x), float(y)]) / sizes[stem])
    return marks


class ExplainedTarget(Target):
    """A run's target with its `captions.json`. Each measurement yields the names of table rows, with their scores."""

    def __init__(self, run, marks):
        super().__init__(run)
        self.items = json.loads(run.explanation_file.with_name("captions.json").read_bytes())
        assert [item["image_id"] for item in self.items] == self.test.names, f"{run.path} was explained with --limit"
        self.train = np.sort(joined(self.splits.train))
        self.marks = [marks[picture_of(self.dataset, row)] for row in self.test.indices]
        self.captions = [self.dataset.captions_of(row) for row in self.test.indices]
        self.partner = quality.swapped_rows(range(len(self.items)), self.test.predicted.tolist())
        places = defaultdict(list)
        for row in self.train:
            for part, points in marks[picture_of(self.dataset, row)].items():
                places[part] += points
        self.usual_place = {part: np.median(points, 0) for part, points in places.items()}

    def _cider(self, sentences):
        candidates = {number: [tokens] for number, tokens in enumerate(stanford_tokens(sentences))}
        return self.scores(Cider().compute_score(self._references, candidates)[1])

    @cached_property
    def _references(self):
        by_image = [quality.filter_references(captions) for captions in self.captions]
        tokens = iter(stanford_tokens([caption for captions in by_image for caption in captions]))
        return {number: [next(tokens) for _ in captions] for number, captions in enumerate(by_image)}

    def sentences(self):
        """Yields the sentences' CIDEr-D."""
        sentences = [item["caption"] for item in self.items]
        corpus = training_corpus(self.dataset, self.train)
        class_caption = quality.class_captions(corpus, np.asarray(self.dataset.samples.label))
        yield "CIDEr-D", self._cider(sentences)
        yield "CIDEr-D: class baseline", self._cider([class_caption[label] for label in self.test.predicted.tolist()])
        yield "CIDEr-D: swapped", self._cider([sentences[self.partner[number]] for number in range(len(sentences))])

    def places(self):
        """Yields whether each claim lies on the part that it names."""
        for row, item, marks in zip(self.test.indices, self.items, self.marks, strict=True):
            for claim in item["claims"]:
                part = part_named(claim["phrase"])
                if part not in self.usual_place:
                    continue
                points = {"": (claim["x"], claim["y"]), ": its usual place": self.usual_place[part]}
                for suffix, point in points.items():
                    hit = any(math.dist(point, mark) <= _MAX_DISTANCE_TO_PART for mark in marks[part])
                    yield f"On the part{suffix}", [self.score(row, hit)]

    def words(self):
        """Yields whether a caption uses each claimed word too, for the parts that a caption describes."""
        grammar = Grammar.of([[tokens_of(caption) for caption in captions] for captions in self.captions])

        def parts_and_modifiers(texts):
            pairs = set()
            for text in texts:
                for statement in grammar.statements(tokens_of(text)):
                    pairs.update(product(map(part_named, statement.nouns), statement.modifiers))
            return pairs

        for number, row in enumerate(self.test.indices):
            truth = parts_and_modifiers(self.captions[number])
            described_parts = {part for part, _ in truth}
            for suffix, source in (("", number), (": swapped", self.partner[number])):
                claimed = parts_and_modifiers(claim["phrase"] for claim in self.items[source]["claims"])
                hits = [(part, word) in truth for part, word in sorted(claimed) if part in described_parts]
                yield f"Words in a caption{suffix}", [self.score(row, hit) for hit in hits]

    def reasons(self):
        """Yields the drop in margin when the first reason is hidden, and when a random other part is."""
        occlusion_test = OcclusionTest(self.model)
        rng = np.random.default_rng(0)
        for number, (row, item) in enumerate(zip(self.test.indices, self.items, strict=True)):
            if not item["because"]:
                continue
            reasons = [(region["x"], region["y"]) for region in item["because"]["regions"] if region["reason"]]
            yield "Has a reason", [self.score(row, bool(reasons))]
            marks = chain.from_iterable(self.marks[number].values())
            others = [mark for mark in marks if all(math.dist(mark, reason) > RADIUS for reason in reasons)]
            if reasons and others:
                assert self.test.window(number) == (0, 0, 1, 1)
                points = torch.tensor(np.array([reasons[0], others[rng.integers(len(others))]]), dtype=torch.float32)
                predicted = self.dataset.classes.index(item["prediction"])
                runner_up = self.dataset.classes.index(item["because"]["rival"])
                pixels = self.test.pixels([number])
                images = torch.cat([pixels, occlude(pixels[0], points)])
                margin, without_reason, without_other = occlusion_test.margins(images, predicted, runner_up)
                yield "Drop in margin", [self.score(row, margin - without_reason)]
                yield "Drop in margin: another part", [self.score(row, margin - without_other)]


def measure(runs):
    """Yields the header and rows of the table, for the runs that were explained."""
    marks = marked_parts()
    rows = defaultdict(list)
    for run in runs:
        if run.explanation():
            target = ExplainedTarget(run, marks)
            for name, scores in chain(target.sentences(), target.places(), target.words(), target.reasons()):
                rows[name] += scores
    yield "", *dict.fromkeys(score.domain for score in rows["CIDEr-D"]), "Mean", "n"
    for name, scores in rows.items():
        form, scale = (".2f", 1) if name.startswith("Drop") else (".1f", 100)
        yield name, *by_domain(scores, form, scale).values(), shown(scores, form, scale), f"{len(scores):,}"
    for baseline in ("class baseline", "swapped"):
        gaps = differences(rows["CIDEr-D"], rows[f"CIDEr-D: {baseline}"])
        yield f"CIDEr-D over {baseline}", *by_domain(gaps, "+.1f").values(), shown(gaps, "+.1f"), f"{len(gaps):,}"
