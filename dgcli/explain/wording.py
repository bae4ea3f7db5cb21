"""Puts an explanation into words. Only what was tested follows "because", except in GVRT's published form."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from dgcli.core.names import readable
from dgcli.explain.results import Region, Shortcut

_PLACES = (("top left", "top", "top right"), ("left", "centre", "right"), ("bottom left", "bottom", "bottom right"))


def place_in_words(x: float, y: float) -> str:
    """Names the ninth of the image that a point lies in."""
    return _PLACES[min(2, int(3 * y))][min(2, int(3 * x))]


def untested(class_name: str, sentence: str | None) -> str:
    """Words a prediction that had no occlusion test."""
    return f"This is {_with_article(class_name)}.{_description(sentence)}"


def region_name(region: Region) -> str:
    """Names a region by its part, or else by its place."""
    return region["phrase"] or f"region at the {place_in_words(region['x'], region['y'])}"


def tested(class_name: str, runner_up: str, reasons: Sequence[Region], sentence: str | None, *, together: bool) -> str:
    """Words a prediction with the reasons that the occlusion test found, each alone or only `together`."""
    verdict = f"This is {_with_article(class_name)}, not {_with_article(runner_up)}"
    if not reasons:
        return f"{verdict}. No single region decides: the evidence is spread out.{_description(sentence)}"
    counts = Counter(map(region_name, reasons))
    names = [f"the {name.replace('region', 'regions', count > 1)}" for name, count in counts.items()]
    return f"{verdict}, because of {_listed(names)}{' together' if together else ''}.{_description(sentence)}"


def reliance(shortcuts: Sequence[Shortcut], sources: int, *, centre: float, outer: float) -> str:
    """Words what a model relies on, from the shares of the best central zone and of the best other."""
    if not shortcuts:
        where = "mostly from the middle of the image" if centre > 1.5 * outer else "from many parts of the image"
        unused = "no corner, edge or background colour decides alone"
        return f"No shortcut was found. The model reads the class {where}, and {unused}."
    shortcut = shortcuts[0]
    what = {"border": "the image's border", "background": "the background's colour"}.get(shortcut["kind"], "")
    if shortcut["point"]:
        what = f"a small region at the {place_in_words(*shortcut['point'])}"
    only = f", in {_listed(shortcut['sources'])} only" if len(shortcut["sources"]) < sources else ""
    return (
        f"Likely shortcut: the model reads the class from {what}{only}. Copied from an image of another class, that "
        f"alone moves the answer {min(shortcut['share'], 1):.0%} of the way to that class. If it is no part of the "
        "object, remove it from the training images, or the model will fail at a site without it."
    )


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def as_in_gvrt(class_name: str, sentence: str) -> str:
    """Words a prediction as GVRT's paper does, with the generated sentence as its reason."""
    clause = f"it is {sentence}" if _is_noun_phrase(sentence) else sentence
    return f"This is {_with_article(class_name)} because {clause}."


def _with_article(class_name: str) -> str:
    name = readable(class_name)
    return f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"


def _description(sentence: str | None) -> str:
    return f" Description: {sentence}." if sentence else ""


def _is_noun_phrase(sentence: str) -> bool:
    """Recognises English captions without a main verb, such as "a small bird with wings that are red"."""
    words = sentence.split()
    main_clause = takewhile(lambda word: word not in ("with", "that", "which"), words)
    return words[0] in ("a", "an") and "with" in words and {"is", "are", "has", "have"}.isdisjoint(main_clause)
