"""The sentence scores that `dgcli explain` left with the winning runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NotRequired, TypedDict, cast

from dgcli.core.errors import UserError
from dgcli.report.analysis.rows import Row, label_of
from dgcli.report.load.entries import Entry, Problem, canonical, grouped
from dgcli.report.statistics import mean_if_whole

SCORES = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr-D")
SHARES = ("distinct", "sentence_accuracy", "human_accuracy")
_GREEDY = {"sentences": "generator", "beam": 1}  # and every other option off


class Sample(TypedDict):
    image: str
    label: str
    prediction: str
    sentence: str | None


class Stored(TypedDict):
    """What a report reads of a run's `explain/summary.json`, beside the shares."""

    domains: list[str]
    limit: NotRequired[int | None]
    sentences: NotRequired[str | None]
    decoding: NotRequired[dict[str, float | None]]
    scores: dict[str, float | None] | None
    constant_baseline: dict[str, float | None] | None
    class_baseline: NotRequired[dict[str, float | None] | None]
    swapped: NotRequired[dict[str, float | None] | None]
    samples: NotRequired[list[Sample]]


def stored_explanation(entry: Entry) -> Stored | None:
    return cast(Stored | None, entry.run and entry.run.explanation())


class Explained(NamedTuple):
    """Means over a row's explained winners. A score that one of them lacks is None."""

    row: Row
    targets: list[str]
    runs: int
    limit: int | None
    decoding: dict[str, float | str]
    """Where the report has sentences that were written in several ways, what sets these apart."""
    scores: dict[str, float | None]
    class_baseline: dict[str, float | None]
    swapped: dict[str, float | None]
    constant_baseline: dict[str, float | None]
    shares: dict[str, float | None]
    greedy: bool
    """Whether a generator wrote the sentences by greedy decoding, as in the GVRT paper."""

    @property
    def label(self) -> str:
        return label_of(self.row.setup, self.row.differs | self.decoding)


def winning_entries(row: Row) -> list[Entry]:
    return list(dict.fromkeys(pick.entry for pick in row.picks.values()))


def explanations_of(rows: Sequence[Row], problems: list[Problem]) -> list[Explained]:
    scored = {row: [one for entry in winning_entries(row) if (one := _scored(entry, problems))] for row in rows}
    ways = [_way_written(one) for stored in scored.values() for one in stored]
    varied = {name for way in ways for name in way if any(other.get(name, way[name]) != way[name] for other in ways)}
    # Scores on part of the test split are not mixed with those on all of it: CIDEr-D depends on the corpus.
    return [
        _averaged(row, same, varied)
        for row, stored in scored.items()
        for same in grouped(stored, lambda one: canonical([one.get("limit"), _way_written(one)]))
    ]


def _way_written(one: Stored) -> dict[str, float | str]:
    decoding = {name: value for name, value in one.get("decoding", {}).items() if value is not None}
    return {"sentences": one.get("sentences") or "generator", **decoding}


def _scored(entry: Entry, problems: list[Problem]) -> Stored | None:
    try:
        return stored if (stored := stored_explanation(entry)) and stored["scores"] else None
    except UserError as error:
        problems.append(Problem("damaged", str(entry.path), str(error)))
        return None


def _means(documents: Sequence[Mapping], names: Sequence[str]) -> dict[str, float | None]:
    return {name: mean_if_whole(document.get(name) for document in documents) for name in names}


def _averaged(row: Row, stored: list[Stored], varied: set[str]) -> Explained:
    return Explained(
        row,
        list(dict.fromkeys(domain for one in stored for domain in one["domains"])),
        len(stored),
        stored[0].get("limit"),
        {name: value for name, value in _way_written(stored[0]).items() if name in varied},
        _means([one["scores"] or {} for one in stored], SCORES),
        _means([one.get("class_baseline") or {} for one in stored], SCORES),
        _means([one.get("swapped") or {} for one in stored], SCORES),
        _means([one["constant_baseline"] or {} for one in stored], SCORES),
        _means(stored, SHARES),
        all(_GREEDY.get(name, 0) == value for name, value in _way_written(stored[0]).items()),
    )
