"""The many spellings of a class, a domain or a split."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from dgcli.core.errors import UserError
from dgcli.core.limits import CLASSES
from dgcli.core.log import say, warn
from dgcli.core.messages import first_few
from dgcli.core.names import fold
from dgcli.dataset.walk import from_file_system

ONLY_DOMAIN = "all"
"""The domain of a dataset that names none."""

CONTROL_CODES = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f]")

_SPLITS = {
    "train": ("train", "training", "trn", "tr"),
    "validation": ("validation", "val", "valid", "validate", "dev", "development", "crossval"),
    "test": ("test", "testing", "tst", "te"),
}
_SPLIT_OF = {word + end: split for split, words in _SPLITS.items() for word in words for end in ("", "set")}


def split_named(name: str) -> str | None:
    return _SPLIT_OF.get(fold(name))


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and in an ASCII locale a file name arrives as escaped bytes."""
    return name if name.isascii() else unicodedata.normalize("NFC", from_file_system(name))


def tidy(name: str) -> str:
    return " ".join(CONTROL_CODES.sub(" ", composed(name)).split()) or name


def normalized(name: str) -> str:
    """Equal for `Sea lion` and `sea_lion`, but not for `1.5` and `15`."""
    return re.sub(r"[-_ ]", " ", unicodedata.normalize("NFKC", tidy(name)).casefold().removesuffix("."))


def unify(pairs: Iterable[tuple[str, str]], what: str) -> dict[str, str]:
    """Map each spelling in the (place, spelling) pairs to one name.

    Two spellings that share a place, such as the classes `a` and `A` of one domain, are different things.
    """
    distinct = sorted(set(pairs))
    alike: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for place, spelling in distinct:
        alike[normalized(spelling)].add((place, tidy(spelling)))
    names: dict[str, str] = {}
    merged: list[str] = []
    apart: list[str] = []
    for uses in alike.values():
        counts = Counter(spelling for _, spelling in uses)
        shared = len({place for place, _ in uses}) < len(uses)
        commonest = max(counts, key=lambda spelling: (counts[spelling], -len(spelling), spelling.isascii(), spelling))
        names.update({spelling: spelling if shared else commonest for spelling in counts})
        if len(counts) > 1:
            (apart if shared else merged).append(" / ".join(sorted(counts)))
    if merged:
        say(f"Taking these spellings as one {what} each: {first_few(merged)}")
    if apart:
        warn(
            f"One domain has both spellings, so each is its own {what}: {first_few(apart)}. "
            "If that is wrong, rename them."
        )
    return {spelling: names[tidy(spelling)] for _, spelling in distinct}


def check_class_limit(count: int, origin: object) -> None:
    if count > CLASSES:
        raise UserError(f"{origin} has {count:,} classes, over the limit of {CLASSES:,}. Merge or leave out some.")
