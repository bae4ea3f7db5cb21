"""What a reader asks first of a dataset's results: which method is best, and whether it clearly beats the baseline."""

from collections.abc import Sequence
from typing import NamedTuple

from dgcli.report.analysis.baselines import Comparison, compare
from dgcli.report.analysis.rows import Row
from dgcli.report.statistics import Cell, mean, mean_and_error, trial_means
from dgcli.report.values import grouped


class Answer(NamedTuple):
    """The rows of one dataset that have results on the same targets, ranked by their mean over those."""

    ranking: dict[Row, Cell]
    """The best first."""
    targets: tuple[str, ...]
    versus: Comparison
    unranked: list[Row]
    """Rows that saw the target, or have other targets."""


def find_answers(
    rows: Sequence[Row], all_rows: Sequence[Row], baseline: str | None, *, as_selected: bool
) -> list[Answer]:
    """Returns an answer for each dataset that has a result.

    Args:
        all_rows: The rows among which baselines are found.
        as_selected: Whether to rank by balanced accuracy where that selected every run.
    """
    answers = []
    for group in grouped((row for row in rows if row.has_scores), lambda row: row.setup.data.name):
        peers = [row for row in all_rows if row.setup.data.name == group[0].setup.data.name]
        if as_selected and all(row.is_balanced for row in peers if row.has_scores):
            balanced = {row: row.in_metric("balanced_accuracy") for row in peers}
            group = [balanced[row] for row in group]
            peers = list(balanced.values())
        answers.append(_rank(group, compare(baseline, peers, [], shown=group, required=False)))
    return answers


def _rank(rows: list[Row], versus: Comparison) -> Answer:
    fair = [row for row in rows if not row.setup.saw_target] or rows
    # Rows compete only on one task: the one with the most targets, and then the most rows.
    tasks = grouped(fair, lambda row: (row.setup.data, row.setup.sources, row.scored_targets))
    ranked = max(tasks, key=lambda task: (len(task[0].scored_targets), len(task)))
    targets = ranked[0].scored_targets
    cells = {row: _mean_over(row, targets) for row in ranked}
    ranking = dict(sorted(cells.items(), key=lambda pair: -(pair[1].mean or 0)))
    return Answer(ranking, targets, versus, unranked=[row for row in rows if row not in ranking])


def _mean_over(row: Row, targets: Sequence[str]) -> Cell:
    by_trial = mean_and_error(trial_means(row.scores, targets).values())
    return by_trial._replace(mean=mean(mean(row.scores[target].values()) for target in targets))
