"""Scoring sentences that are kept in files: COCO-style JSON, `{id: [sentences]}` JSON, or lines of text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.names import fold
from dgcli.core.text import read_text
from dgcli.dataset.captions import clean_caption
from dgcli.dataset.tables import is_json, json_values
from dgcli.scoring.metrics import score_sentences

_ID_KEYS = ("imageid", "id")
_SENTENCE_KEYS = ("caption", "captions", "sentence", "sentences", "text")
_OPENS_LIKE_A_LIST = re.compile(r'\s*\[\s*[\["]')
_FORMS = 'Give [{"image_id": ..., "caption": ...}], COCO annotations, {id: [sentences]}, or one sentence per line.'


@dataclass(frozen=True)
class Sentences:
    path: Path
    by_image: dict[str, list[str]]
    by_position: bool
    """Whether images are known only by their place in the file, counted from 1."""


def score_files(candidates: Path, references: Sequence[Path], *, meteor: bool = True) -> dict[str, float | None]:
    found, expected = read_pair(candidates, references)
    say(f"Scoring {len(found):,} sentences against {sum(len(expected[image]) for image in found):,} references")
    if unused := len(expected) - len(found):
        warn(f"{unused:,} images have references but no candidate. They take no part in the scores.")
    return score_sentences([found], expected, meteor=meteor)[0]


def read_pair(candidates: Path, references: Sequence[Path]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each image's one candidate, and its references from all the files."""
    found, *files = (read_sentences(path) for path in (candidates, *references))
    expected: dict[str, list[str]] = {}
    for file in files:
        _check_alignment(found, file)
        for image, sentences in file.by_image.items():
            if any(sentences):
                expected.setdefault(image, []).extend(filter(None, sentences))
    chosen = {image: _only(sentences, found, image) for image, sentences in found.by_image.items()}
    if found.by_position:  # a line that is blank in every file is no image
        chosen = {image: sentence for image, sentence in chosen.items() if sentence or image in expected}
    if lacking := [image for image in chosen if image not in expected]:
        raise UserError(
            f"{len(lacking):,} of the {len(chosen):,} candidates in {candidates} have no sentence in "
            f"{', '.join(map(str, references))}, such as {_name(found, lacking[0])}. Add references or remove them."
        )
    if not chosen:
        raise UserError(f"{candidates} holds no sentences. {_FORMS}")
    return chosen, expected


def read_sentences(path: Path) -> Sentences:
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} holds no sentences. {_FORMS}")
    content: Any
    if is_json(text, path) or _OPENS_LIKE_A_LIST.match(text):
        content = json_values(text, path)
        content = content[0] if len(content) == 1 and isinstance(content[0], dict) else content
    else:
        content = [line.split("\t") for line in _lines(text)]
    by_position = isinstance(content, list) and not any(isinstance(entry, dict) for entry in content)
    by_image: dict[str, list[str]] = {}
    for image, value in enumerate(content, 1) if by_position else _named(content, path):
        sentences = value if isinstance(value, list) else [value]
        by_image.setdefault(_id(image, path), []).extend(_sentence(entry, path, image) for entry in sentences)
    return Sentences(path, by_image, by_position)


def _lines(text: str) -> list[str]:
    """Only the file's own line ending ends a line; any other break stays inside its sentence."""
    ending = "\r" if "\r" in text.rstrip() and "\n" not in text.rstrip() else "\n"
    return text.removesuffix(ending).split(ending)


def _named(content: dict[str, Any] | list[Any], path: Path) -> Iterator[tuple[Any, Any]]:
    if isinstance(content, dict):
        if _field(content, _SENTENCE_KEYS) is not None:
            content = [content]
        elif (annotations := _field(content, ("annotations",))) is not None:
            content = annotations if isinstance(annotations, list) else [annotations]
        else:
            yield from content.items()
            return
    for number, record in enumerate(content, 1):
        image, value = _field(record, _ID_KEYS), _field(record, _SENTENCE_KEYS)
        if image is None or value is None:
            raise UserError(f"Entry {number} of {path} has no {'image_id' if image is None else 'caption'}. {_FORMS}")
        yield image, value


def _field(record: Any, keys: Sequence[str]) -> Any:
    folded = {fold(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    return next((folded[key] for key in keys if key in folded), None)


def _id(image: Any, path: Path) -> str:
    if isinstance(image, dict | list):
        raise UserError(f"{path} has an image id that is neither text nor a number. {_FORMS}")
    return re.sub(r"^(\d+)\.0$", r"\1", str(image).strip())  # as a data frame writes whole numbers


def _sentence(entry: Any, path: Path, image: Any) -> str:
    text = _field(entry, _SENTENCE_KEYS) if isinstance(entry, dict) else entry
    if not isinstance(text, str):
        raise UserError(f"{path} has {str(entry)[:60]} where the sentence of {image!r} should be. {_FORMS}")
    return clean_caption(text, f"The sentence of {image!r} in {path}")


def _only(sentences: list[str], file: Sentences, image: str) -> str:
    written = list(filter(None, sentences))
    if len(written) > 1:
        raise UserError(
            f"{file.path} has {len(written)} candidates for {_name(file, image)}"
            f"{' (a tab separates sentences)' if file.by_position else ''}. "
            "Keep one for each image. The candidates' file comes first, then the references'."
        )
    return written[0] if written else ""


def _name(file: Sentences, image: str) -> str:
    return f"line {image}" if file.by_position else f"image {image!r}"


def _check_alignment(found: Sentences, expected: Sentences) -> None:
    if found.by_position != expected.by_position:
        plain, named = (found, expected) if found.by_position else (expected, found)
        raise UserError(f"{named.path} names its images and {plain.path} does not. Give ids in both, or in neither.")
    if not found.by_position:
        return
    shorter, longer = sorted((found, expected), key=lambda file: len(file.by_image))
    if any(map(any, list(longer.by_image.values())[len(shorter.by_image) :])):
        raise UserError(
            f"{found.path} has {len(found.by_image):,} lines and {expected.path} has {len(expected.by_image):,}. "
            "Each line is one image; put its several references in several files, or on its line with tabs between."
        )
