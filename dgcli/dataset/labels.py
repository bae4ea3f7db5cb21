"""The many spellings of a class, a domain or a split."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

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
_ENDINGS = ("", "set", "images", "imgs", "data")
_SPLIT_OF = {word + end: split for split, words in _SPLITS.items() for word in words for end in _ENDINGS}

# Words in the name of a folder or a list that tell nothing about its images.
_FILLERS = {
    "image", "images", "img", "imgs", "jpeg", "jpg", "png", "pics", "pictures", "data", "dataset", "files", "set",
    "part", "split", "splits", "list", "lists", "kfold", "label", "labels", "classes", "annotations", "metadata",
}  # fmt: skip
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")

MISSING = {
    "NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NAN", "-nan", "NULL", "null", "\\N",
    "#N/A", "#NA", "#NV", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!",
}  # fmt: skip
"""How R, pandas, spreadsheets and databases write a missing value."""


def split_named(name: str) -> str | None:
    return _SPLIT_OF.get(fold(name))


def domain_and_split(name: str) -> tuple[str, str]:
    """`art_painting_train_kfold` gives `art_painting` and `train`; `val_images` has no domain, and `photo` no split."""
    splits = {split for word in _WORD.findall(name) if (split := split_named(word))}
    if len(splits) > 1:
        return name, ""
    rest = _WORD.sub(lambda word: "" if word[0].lower() in _FILLERS or split_named(word[0]) else word[0], name)
    return re.sub(r"([-_. /])[-_. /]+", r"\1", rest).strip("-_. /"), "".join(splits)


def is_filler(name: str) -> bool:
    """True of `images`, `JPEGImages` and `images_part_2`."""
    words = _WORD.findall(name)
    return bool(words) and all(word.lower() in _FILLERS for word in words)


def domains_and_splits(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Read the names of sibling folders or lists together. What all share, as `seg` in `seg_train`, is no domain."""
    found = {name: domain_and_split(name) for name in names}
    domains, splits = ({pair[side] for pair in found.values()} for side in (0, 1))
    numbered = len(splits) == len(found) and len({re.sub(r"[-_. \d]", "", domain) for domain in domains}) == 1
    return {name: ("" if len(domains) == 1 or numbered else domain, split) for name, (domain, split) in found.items()}


def whole_number(name: str) -> str:
    """`1` for `01`, `+1` and `1.0`, as spreadsheets and data frames rewrite it; any other name as it is."""
    found = re.fullmatch(r"(?:\+|(-))?0*([0-9]+)(?:[.,]0+)?(?:[eE]\+00)?", unicodedata.normalize("NFKC", name))
    return name if found is None else (found[1] or "") + found[2]


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and in an ASCII locale a file name arrives as escaped bytes."""
    return name if name.isascii() else unicodedata.normalize("NFC", from_file_system(name))


def tidy(name: str) -> str:
    return " ".join(CONTROL_CODES.sub(" ", composed(name)).split()) or name


def normalized(name: str) -> str:
    """Equal for `Sea lion` and `sea_lion`, and for `1` and `1.0`, but not for `1.5` and `15`."""
    plain = unicodedata.normalize("NFKC", tidy(name)).casefold().removesuffix(".")
    return re.sub(r"[-_ ]", " ", whole_number(plain))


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
