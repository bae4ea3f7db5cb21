"""METEOR 1.5, from its own Java program."""

import gzip
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dgcli.core.progress import progress
from dgcli.scoring.java import Java, JavaFailed, jar

_LETTERS = re.compile(rb"[a-z]+")
_CHUNK_BYTES = 1 << 22


@contextmanager
def meteor_running(
    candidate_sets: Sequence[Sequence[str]], references: Sequence[Sequence[str]]
) -> Iterator[Callable[[], list[float]]]:
    """Start on tokenised sentences, and yield the function that waits for each set's score."""
    questions = [
        [" ||| ".join(["SCORE", *expected, candidate]) for candidate, expected in zip(found, references, strict=True)]
        for found in candidate_sets
    ]
    distinct = list(dict.fromkeys(itertools.chain(*questions)))
    with tempfile.TemporaryDirectory(prefix="dgcli-meteor-") as scratch:
        table = Path(scratch) / "paraphrases.gz"
        _write_usable_paraphrases(table, _letter_runs(itertools.chain(*candidate_sets, *references)))
        options = ["-", "-", "-stdio", "-l", "en", "-norm", "-a", str(table)]
        with Java(["-jar", str(jar("meteor/meteor-1.5.jar")), *options]) as java:
            java.send(distinct, last=False)
            yield lambda: _collect(java, distinct, questions)


def _collect(java: Java, distinct: list[str], questions: list[list[str]]) -> list[float]:
    statistics = {}
    with progress("METEOR", len(distinct)) as meter:
        for question, answer in zip(distinct, java.receive(len(distinct)), strict=True):
            statistics[question] = answer
            meter.advance()
    java.send([" ||| ".join(["EVAL", *map(statistics.__getitem__, asked)]) for asked in questions], last=True)
    # Each sentence's score comes first, then that of the whole set.
    totals = [list(java.receive(len(asked) + 1))[-1] for asked in questions]
    try:
        return [float(total) for total in totals]
    except ValueError:
        raise JavaFailed(f"METEOR answered {totals[0][:80]!r} in place of a score") from None


def _letter_runs(sentences: Iterable[str]) -> set[bytes]:
    """Every run of letters that can remain once METEOR has split words at punctuation and joined `u.s.` into `us`."""
    words = " ".join(set(" ".join(sentences).split())).encode(errors="replace")
    return set(_LETTERS.findall(words + b" " + words.replace(b"..", b" ").replace(b".", b"")))


def _write_usable_paraphrases(path: Path, known: set[bytes]) -> None:
    """Leave out the pairs with a word that no sentence has. They cannot match, and take most of METEOR's time."""

    def usable(phrase: bytes) -> bool:
        return known.issuperset(_LETTERS.findall(phrase))

    with gzip.open(jar("meteor/data/paraphrase-en.gz")) as source, gzip.open(path, "wb", compresslevel=1) as kept:
        rest = b""
        while chunk := source.read(_CHUNK_BYTES):
            lines = (rest + chunk).split(b"\n")
            whole = (len(lines) - 1) // 3 * 3  # an entry is three lines: probability, phrase, paraphrase
            rest = b"\n".join(lines[whole:])
            phrases = lines[1:whole:3]
            wanted = set(filter(usable, set(phrases)))
            starts = itertools.compress(range(0, whole, 3), map(wanted.__contains__, phrases))
            kept.write(b"".join(b"\n".join(lines[at : at + 3]) + b"\n" for at in starts if usable(lines[at + 2])))
