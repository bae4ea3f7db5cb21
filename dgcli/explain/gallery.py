"""One self-contained page that shows why each image got its class."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dgcli.core.files import write_text
from dgcli.core.log import warn
from dgcli.core.names import readable
from dgcli.core.progress import progress
from dgcli.data.cache import in_batches
from dgcli.explain import pictures
from dgcli.explain.evidence import nearest, rationale
from dgcli.explain.heatmaps import heat_maps
from dgcli.explain.subjects import Subjects
from dgcli.inference.model import TrainedModel

_TOP, _REASONS, _NEIGHBOURS = 3, 4, 4
_LARGE, _SMALL = 224, 96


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


def describe(model: TrainedModel, subjects: Subjects, sentences: Sequence[str] | None) -> list[dict[str, Any]]:
    """Each image's top classes and sentence."""
    classes = model.spec.classes
    top = subjects.logits.softmax(1).topk(min(_TOP, len(classes)))
    described = []
    for row, (probabilities, ranked) in enumerate(zip(top.values.tolist(), top.indices.tolist(), strict=True)):
        sentence = sentences[row] if sentences else None
        described.append(
            {
                "path": subjects.names[row],
                "label": None if subjects.labels is None else classes[subjects.labels[row]],
                "prediction": classes[ranked[0]],
                "top": [{"label": classes[c], "probability": p} for c, p in zip(ranked, probabilities, strict=True)],
                "sentence": sentence,
                "explanation": justification(classes[ranked[0]], sentence),
            }
        )
    return described


def make_cards(
    model: TrainedModel,
    subjects: Subjects,
    described: list[dict[str, Any]],
    rows: np.ndarray,
    training: Subjects | None,
) -> list[dict[str, Any]]:
    """`described` for `rows`, with pictures and evidence."""
    images, cards = model.file_images(subjects.paths), []
    with progress("Drawing heat maps", len(rows)) as meter:
        for batch in in_batches(rows, 8):
            heat = heat_maps(model, images.load(batch), subjects.predicted[batch].to(model.device))
            for position, row in enumerate(batch):
                image = pictures.as_seen(subjects.paths[row], model.spec.preprocessing, _LARGE)
                heated = None if heat is None else pictures.overlay(image, heat[position].cpu().numpy())
                shown = {"image": pictures.jpeg_uri(image), "heat": heated and pictures.jpeg_uri(heated)}
                cards.append({**described[row], **shown, **_evidence(model, subjects, row, training)})
            meter.advance(len(batch))
    if not cards[0]["heat"]:
        warn(f"{model.spec.backbone.name} has no layer that dgcli can draw a heat map from.")
    return cards


def _evidence(model: TrainedModel, subjects: Subjects, row: int, training: Subjects | None) -> dict[str, Any]:
    features, (chosen, runner_up) = subjects.features[row], subjects.logits[row].topk(2).indices.tolist()
    weights = model.network.class_weights.detach().cpu()
    reasons = rationale(
        features, weights, chosen, runner_up, training.features if training else features[None], _REASONS
    )
    return {
        "runner_up": model.spec.classes[runner_up],
        "margin": float(subjects.logits[row, chosen] - subjects.logits[row, runner_up]),
        "rationale": [{**vars(reason), "example": reason.example if training else None} for reason in reasons],
        "neighbours": nearest(features[None], training.features, _NEIGHBOURS)[0] if training else [],
    }


def write_gallery(
    path: Path,
    model: TrainedModel,
    cards: list[dict[str, Any]],
    training: Subjects | None,
    summary: dict[str, Any],
    figures: dict[str, Path],
) -> None:
    rows = {row for card in cards for row, _ in card["neighbours"]}
    rows |= {reason["example"] for card in cards for reason in card["rationale"] if reason["example"] is not None}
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
