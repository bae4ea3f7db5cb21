"""One self-contained page that shows why each image got its class."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TypedDict

import jinja2
import numpy as np

from dgcli.core.files import write_text
from dgcli.core.log import warn
from dgcli.core.names import readable
from dgcli.core.progress import progress
from dgcli.data.cache import in_batches
from dgcli.explain import pictures
from dgcli.explain.evidence import Reason, nearest, rationale
from dgcli.explain.heatmaps import GradCam
from dgcli.explain.results import Description, Summary
from dgcli.explain.subjects import Subjects
from dgcli.inference.model import TrainedModel
from dgcli.inference.predict import top_guesses

_TOP, _REASONS, _NEIGHBOURS = 3, 4, 4
_LARGE, _SMALL = 224, 96


class Evidence(TypedDict):
    runner_up: str
    margin: float
    rationale: list[Reason]
    neighbours: list[tuple[int, float]]


class Card(Description, Evidence):
    """One image's part of the page. The pictures are data URIs."""

    image: str
    heat: str | None


def justification(class_name: str, sentence: str | None) -> str:
    name = readable(class_name)
    claim = f"This is {'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"
    if not sentence:
        return f"{claim}."
    return f"{claim} because {'it is ' if _is_noun_phrase(sentence) else ''}{sentence}."


def _is_noun_phrase(sentence: str) -> bool:
    """Many English captions are, such as "a small bird with wings that are red"."""
    words = sentence.split()
    main_clause = takewhile(lambda word: word not in ("with", "that", "which"), words)
    return words[0] in ("a", "an") and "with" in words and not {"is", "are", "has", "have"} & set(main_clause)


def describe(model: TrainedModel, subjects: Subjects, sentences: Sequence[str] | None) -> list[Description]:
    """Each image's top classes and sentence."""
    classes = model.spec.classes
    described: list[Description] = []
    for row, ranked in enumerate(top_guesses(model, subjects.logits, _TOP)):
        sentence = sentences[row] if sentences else None
        described.append(
            {
                "path": subjects.names[row],
                "label": None if subjects.labels is None else classes[subjects.labels[row]],
                "prediction": ranked[0]["label"],
                "top": ranked,
                "sentence": sentence,
                "explanation": justification(ranked[0]["label"], sentence),
            }
        )
    return described


def make_cards(
    model: TrainedModel,
    subjects: Subjects,
    described: list[Description],
    rows: np.ndarray,
    training: Subjects | None,
) -> list[Card]:
    """`described` for `rows`, with pictures and evidence."""
    images, heat_maps = model.file_pixels(subjects.paths), GradCam(model.predictor)
    cards: list[Card] = []
    with progress("Drawing heat maps", len(rows)) as meter:
        for batch in in_batches(rows, 8):
            heat = heat_maps(images.load(batch), subjects.predicted[batch].to(model.device))
            for position, row in enumerate(map(int, batch)):
                image = pictures.as_seen(subjects.paths[row], model.spec.preprocessing, _LARGE)
                heated = (
                    None if heat is None else pictures.jpeg_uri(pictures.overlay(image, heat[position].cpu().numpy()))
                )
                evidence = _evidence(model, subjects, row, training)
                cards.append({**described[row], **evidence, "image": pictures.jpeg_uri(image), "heat": heated})
            meter.advance(len(batch))
    if not cards[0]["heat"]:
        warn(f"{model.spec.backbone.name} has no layer that dgcli can draw a heat map from.")
    return cards


def _evidence(model: TrainedModel, subjects: Subjects, row: int, training: Subjects | None) -> Evidence:
    features, (chosen, runner_up) = subjects.features[row], subjects.logits[row].topk(2).indices.tolist()
    weights = model.network.class_weights.detach().cpu()
    reasons = rationale(
        features, weights, chosen, runner_up, training.features if training else features[None], _REASONS
    )
    return {
        "runner_up": model.spec.classes[runner_up],
        "margin": float(subjects.logits[row, chosen] - subjects.logits[row, runner_up]),
        "rationale": reasons,
        "neighbours": nearest(features[None], training.features, _NEIGHBOURS)[0] if training else [],
    }


def write_gallery(
    path: Path,
    model: TrainedModel,
    cards: list[Card],
    training: Subjects | None,
    summary: Summary,
    figures: dict[str, Path],
) -> None:
    rows = {row for card in cards for row, _ in card["neighbours"]}
    rows |= {reason.example for card in cards for reason in card["rationale"]}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["readable"] = readable
    page = environment.get_template("gallery.html").render(
        record=model.run.record,
        run=model.run.path.absolute().name,
        summary=summary,
        cards=cards,
        classes=sorted({card["label"] or card["prediction"] for card in cards}),
        examples={row: _example(model, training, row) for row in sorted(rows)} if training else {},
        figures={caption: pictures.png_uri(file) for caption, file in figures.items()},
    )
    write_text(path, page)


def _example(model: TrainedModel, training: Subjects, row: int) -> dict[str, str]:
    image = pictures.as_seen(training.paths[row], model.spec.preprocessing, _SMALL)
    label = "" if training.labels is None else model.spec.classes[training.labels[row]]
    return {"image": pictures.jpeg_uri(image), "path": training.names[row], "label": label}
