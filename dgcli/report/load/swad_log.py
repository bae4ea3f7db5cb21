"""Reading the `log.txt` of the SWAD and MIRO code base, which alone has the averaged weights' figures."""

import json
import re
from pathlib import Path
from typing import NamedTuple

_START = re.compile(r"Test envs = (\[[\d, ]+\]), name")
_END = re.compile(r"\| (iid|training-domain validation) = ")
# The first columns are test_in, test_out, train_in and train_out.
_AVERAGE = re.compile(r"Evaluate SWAD \.\.\.\s+.*?\| ([\d.]+) +([\d.]+) +[\d.]+ +([\d.]+) ")


class Average(NamedTuple):
    test: float
    holdout: float
    validation: float


class Ending(NamedTuple):
    finished: bool
    average: Average | None


def read_endings(folder: Path) -> dict[tuple[int, ...], Ending]:
    """How each job of the folder ended, by its test environments."""
    file = folder / "log.txt"
    _, *parts = _START.split(file.read_text(encoding="utf-8", errors="replace") if file.is_file() else "")
    endings = {}
    for held_out, text in zip(parts[::2], parts[1::2], strict=True):
        found = _AVERAGE.search(text)
        average = Average(*map(float, found.groups())) if found else None
        endings[tuple(json.loads(held_out))] = Ending(bool(average or _END.search(text)), average)
    return endings
