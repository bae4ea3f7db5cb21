"""The gallery: one self-contained HTML page that shows why each image got its class."""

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
from dgcli.explain.results import Description, Summary
from dgcli.explain.subjects import Subjects, evenly
from dgcli.explain.wording import place_in_words
from dgcli.runs.folder import RunFolder

_RATIONALE_FEATURES = 4
_NEIGHBOURS = 4
_MATCHES_PER_CLASS = 2
_MIN_MISTAKE_FRACTION = 1 / 3
_IMAGE_PIXELS = 256
_THUMBNAIL_PIXELS = 96
_CLOSE_UP_PIXELS = 64


class Match(NamedTuple):
    """A training image, with a close-up of its patch that is most like the entry's main region."""

    row: int
    similarity: float
    close_up: str


@dataclass(frozen=True)
class Entry:
    """One image's part of the gallery. The pictures are data URIs."""

    description: Description
    domain: str
    window: Box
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
            window=subjects.window(row),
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
) -> str:
    """Returns the page's HTML. `plots` has PNG files by their captions."""
    return render_page(
        "dgcli.explain",
        "gallery.html",
        record=run.record,
        run=run.path.absolute().name,
        summary=summary,
        entries=entries,
        classes=sorted({entry.description["label"] or entry.description["prediction"] for entry in entries}),
        domains=sorted({entry.domain for entry in entries} - {""}),
        examples=_training_examples(entries, training, classes) if training else {},
        plots={caption: data_uri(file.read_bytes(), "image/png") for caption, file in plots.items()},
        radius=RADIUS,
        place_in_words=place_in_words,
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
