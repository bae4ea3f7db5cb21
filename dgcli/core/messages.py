"""Lists and counts inside messages."""

from collections.abc import Collection
from itertools import islice


def first_few(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"
