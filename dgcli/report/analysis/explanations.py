"""The sentence scores that `dgcli explain` left with the winning runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dgcli.core.errors import UserError
from dgcli.report.analysis.rows import Row
from dgcli.report.load.entries import Entry, Problem
from dgcli.report.statistics import mean_if_whole

SCORES = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr-D")
SHARES = ("distinct", "sentence_accuracy", "human_accuracy")


class Explained(NamedTuple):
    """Means over a row's explained winners. A score that one of them lacks is None."""

    row: Row
    targets: list[str]
    runs: int
    limit: int | None
    scores: dict[str, float | None]
    constant_baseline: dict[str, float | None]
    shares: dict[str, float | None]


def winning_entries(row: Row) -> list[Entry]:
    return list(dict.fromkeys(pick.entry for pick in row.picks.values()))


def explanations_of(rows: Sequence[Row], problems: list[Problem]) -> list[Explained]:
    explained = []
    for row in rows:
        # Scores on part of the test split are not mixed with those on all of it: CIDEr-D depends on the corpus.
        by_limit: dict[int | None, list[dict[str, Any]]] = {}
        for entry in winning_entries(row):
            if (summary := _summary(entry, problems)) and summary["scores"]:
                by_limit.setdefault(summary.get("limit"), []).append(summary)
        explained += [_averaged(row, limit, summaries) for limit, summaries in by_limit.items()]
    return explained


def _summary(entry: Entry, problems: list[Problem]) -> dict[str, Any] | None:
    try:
        return entry.run.explanation() if entry.run else None
    except UserError as error:
        problems.append(Problem("damaged", str(entry.path), str(error)))
        return None


def _means(documents: list[dict[str, Any]], names: Sequence[str]) -> dict[str, float | None]:
    return {name: mean_if_whole(document.get(name) for document in documents) for name in names}


def _averaged(row: Row, limit: int | None, summaries: list[dict[str, Any]]) -> Explained:
    return Explained(
        row,
        list(dict.fromkeys(domain for summary in summaries for domain in summary["domains"])),
        len(summaries),
        limit,
        _means([summary["scores"] for summary in summaries], SCORES),
        _means([summary["constant_baseline"] or {} for summary in summaries], SCORES),
        _means(summaries, SHARES),
    )
