"""An explanation in words. Only what was tested follows "because", except in GVRT's published form."""

from collections.abc import Sequence
from itertools import takewhile

from dgcli.core.names import readable

_PLACES = (("top left", "top", "top right"), ("left", "centre", "right"), ("bottom left", "bottom", "bottom right"))


def place_in_words(x: float, y: float) -> str:
    return _PLACES[min(2, int(3 * y))][min(2, int(3 * x))]


def untested(class_name: str, sentence: str | None) -> str:
    return f"This is {_with_article(class_name)}.{_described(sentence)}"


def tested(class_name: str, rival: str, reasons: Sequence[str], sentence: str | None) -> str:
    cause = " and ".join(f"the {reason}" for reason in reasons) or "evidence that no one tested region holds"
    return f"This is {_with_article(class_name)}, not {_with_article(rival)}, because of {cause}.{_described(sentence)}"


def as_in_gvrt(class_name: str, sentence: str) -> str:
    return f"This is {_with_article(class_name)} because {'it is ' if _is_noun_phrase(sentence) else ''}{sentence}."


def _with_article(class_name: str) -> str:
    name = readable(class_name)
    return f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"


def _described(sentence: str | None) -> str:
    return f" Description: {sentence}." if sentence else ""


def _is_noun_phrase(sentence: str) -> bool:
    """Many English captions are, such as "a small bird with wings that are red"."""
    words = sentence.split()
    main_clause = takewhile(lambda word: word not in ("with", "that", "which"), words)
    return words[0] in ("a", "an") and "with" in words and not {"is", "are", "has", "have"} & set(main_clause)
