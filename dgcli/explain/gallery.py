"""The gallery: one self-contained HTML page that shows why each image got its class."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dgcli.core.files import data_uri
from dgcli.core.pages import jpeg_uri, render_page
from dgcli.data.transforms import Box
from dgcli.explain import pictures
from dgcli.explain.because import RADIUS
from dgcli.explain.descriptions import Examination
from dgcli.explain.evidence import Contribution, matching_points, nearest, nearest_of_class, rationale
from dgcli.explain.patches import PatchReader
from dgcli.explain.results import Description, Place, Region, Summary
from dgcli.explain.subjects import Subjects, evenly
from dgcli.explain.wording import region_name
from dgcli.runs.folder import RunFolder

_RATIONALE_FEATURES = 4
_NEIGHBOURS = 4
_MATCHES_PER_CLASS = 2
_MIN_MISTAKE_FRACTION = 1 / 3
_IMAGE_PIXELS = 320
_THUMBNAIL_PIXELS = 96
_CLOSE_UP_PIXELS = 64


class Match(NamedTuple):
    """A training image, with a close-up of its patch that is most like the entry's main region."""

    row: int
    similarity: float
    close_up: str


class Mark(NamedTuple):
    """A numbered place of an entry's picture, at fractions of its sides: a claim, a reason, or both."""

    name: str
    x: float
    y: float
    confidence: float | None
    region: Region | None
    is_reason: bool


@dataclass(frozen=True)
class Entry:
    """One image's part of the gallery. The pictures are data URIs."""

    description: Description
    domain: str
    marks: list[Mark]
    runner_up: str
    margin: float
    image: str
    size: tuple[int, int]
    heat: str | None
    close_up: str
    matches: dict[str, list[Match]]
    """By class name, for the predicted class and the runner-up."""
    rationale: list[Contribution]
    neighbours: list[tuple[int, float]]

    @property
    def outcome(self) -> str:
        return _outcome(self.description)


def _outcome(description: Description) -> str:
    if description["label"] is None:
        return ""
    return "right" if description["label"] == description["prediction"] else "wrong"


def rows_to_show(subjects: Subjects, count: int) -> np.ndarray:
    """Chooses `count` images evenly, except that at least a third are mistakes if there are that many."""
    rows = evenly(len(subjects.paths), count)
    if subjects.labels is None:
        return rows
    is_wrong = subjects.predicted.numpy() != subjects.labels
    wrong = np.flatnonzero(is_wrong)
    right = np.flatnonzero(~is_wrong)
    min_mistakes = min(len(wrong), int(_MIN_MISTAKE_FRACTION * count))
    mistakes = max(int(is_wrong[rows].sum()), min_mistakes)
    return np.union1d(wrong[evenly(len(wrong), mistakes)], right[evenly(len(right), count - mistakes)])


def make_entries(
    patches: PatchReader,
    subjects: Subjects,
    descriptions: list[Description],
    examinations: dict[int, Examination],
    training: Subjects | None,
) -> list[Entry]:
    """Returns an entry for each examined image. Without `training` they have no matches or neighbours."""
    classes = patches.model.classes
    matches = _find_matches(patches, subjects, examinations, training) if training else {}
    entries = []
    for row, examination in examinations.items():
        image = _picture(subjects, row, _IMAGE_PIXELS)
        heat = examination.heat
        features = subjects.features[row]
        training_features = training.features if training else features[None]
        weights = patches.model.network.weights_at(features)
        margin_weights = weights[subjects.logits[row].argmax()] - weights[examination.runner_up]
        entry = Entry(
            description=descriptions[row],
            domain=subjects.domains[row] if subjects.domains else "",
            marks=_marks(descriptions[row], subjects.window(row)),
            runner_up=classes[examination.runner_up],
            margin=examination.margin,
            image=jpeg_uri(image),
            size=image.size,
            heat=None if heat is None else jpeg_uri(pictures.overlay(image, heat.numpy())),
            close_up=_close_up(image, _main_point(examination)),
            matches=matches.get(row, {}),
            rationale=rationale(features, margin_weights, training_features, _RATIONALE_FEATURES),
            neighbours=nearest(features, training_features, _NEIGHBOURS) if training else [],
        )
        entries.append(entry)
    return entries


def _marks(description: Description, window: Box) -> list[Mark]:
    """Returns the claims, and then the other reasons. Without either, it is the region that mattered most."""
    left, top, right, bottom = window
    because = description["because"]
    regions = because["regions"] if because else []
    together = because["together"]["regions"] if because and because["together"] else []
    reasons = [region for index, region in enumerate(regions) if region["reason"] or index in together]

    def mark(name: str, place: Place, confidence: float | None) -> Mark:
        region = next((region for region in regions if (region["x"], region["y"]) == (place["x"], place["y"])), None)
        x = (place["x"] - left) / (right - left)
        y = (place["y"] - top) / (bottom - top)
        return Mark(name, x, y, confidence, region, is_reason=region in reasons)

    marks = [mark(claim["phrase"], claim, claim["confidence"]) for claim in description["claims"]]
    claimed = [mark.region for mark in marks]
    others = [region for region in reasons or regions[:1] if region not in claimed]
    return marks + [mark(region_name(region), region, None) for region in others]


def tally(subjects: Subjects, descriptions: list[Description]) -> list[dict[str, object]]:
    """Counts all the explained images by what the page filters on."""
    counts = Counter(
        (
            description["label"] or description["prediction"],
            subjects.domains[row] if subjects.domains else "",
            _outcome(description),
        )
        for row, description in enumerate(descriptions)
    )
    return [
        {"class": name, "domain": domain, "outcome": outcome, "count": count}
        for (name, domain, outcome), count in counts.items()
    ]


def _main_point(examination: Examination) -> tuple[float, float]:
    """Returns the place with the largest drop in margin, or else the heat map's peak, or else the centre."""
    if examination.occlusions:
        return max(examination.occlusions, key=lambda occlusion: occlusion.drop).point
    if examination.heat is None:
        return 0.5, 0.5
    side = len(examination.heat)
    y, x = divmod(int(examination.heat.argmax()), side)
    return x / side, y / side


def _find_matches(
    patches: PatchReader, subjects: Subjects, examinations: dict[int, Examination], training: Subjects
) -> dict[int, dict[str, list[Match]]]:
    similar = {}
    for row, examination in examinations.items():
        for label in (int(subjects.logits[row].argmax()), examination.runner_up):
            similar[row, label] = nearest_of_class(subjects.features[row], training, label, _MATCHES_PER_CLASS)
    pairs = [(row, example) for (row, _), examples in similar.items() for example, _ in examples]
    points = {row: _main_point(examination) for row, examination in examinations.items()}
    places = matching_points(patches, subjects, points, training, pairs) if pairs else {}

    picture = cache(lambda example: _picture(training, example, _IMAGE_PIXELS))
    matches: dict[int, dict[str, list[Match]]] = {row: {} for row in examinations}
    for (row, label), examples in similar.items():
        matches[row][patches.model.classes[label]] = [
            Match(example, cosine, _close_up(picture(example), places[row, example])) for example, cosine in examples
        ]
    return matches


def _picture(subjects: Subjects, row: int, longest_side: int) -> Image.Image:
    return pictures.model_view(subjects.image(row), subjects.preprocessing, longest_side)


def _close_up(image: Image.Image, point: tuple[float, float]) -> str:
    return jpeg_uri(pictures.close_up(image, point, RADIUS, _CLOSE_UP_PIXELS))


def render(
    run: RunFolder,
    classes: list[str],
    entries: list[Entry],
    training: Subjects | None,
    summary: Summary,
    plots: dict[str, Path],
    tallies: list[dict[str, object]],
) -> str:
    """Returns the page's HTML. `plots` has PNG files by their captions."""
    return render_page(
        "dgcli.explain",
        "gallery.html",
        record=run.record,
        run=run.path.absolute().name,
        summary=summary,
        entries=entries,
        classes=sorted({str(one["class"]) for one in tallies}),
        domains=sorted({entry.domain for entry in entries} - {""}),
        examples=_training_examples(entries, training, classes) if training else {},
        plots={caption: data_uri(file.read_bytes(), "image/png") for caption, file in plots.items()},
        radius=RADIUS,
        tallies=tallies,
    )


def _training_examples(entries: list[Entry], training: Subjects, classes: list[str]) -> dict[int, dict[str, str]]:
    """Returns the training images that the entries refer to, so that the page holds each only once."""
    assert training.labels is not None
    rows: set[int] = set()
    for entry in entries:
        rows.update(row for row, _ in entry.neighbours)
        rows.update(contribution.example for contribution in entry.rationale)
        rows.update(match.row for matches in entry.matches.values() for match in matches)
    return {
        row: {
            "image": jpeg_uri(_picture(training, row, _THUMBNAIL_PIXELS)),
            "path": training.names[row],
            "label": classes[training.labels[row]],
        }
        for row in sorted(rows)
    }
