"""The summary of each method over all datasets, as in the RIDG paper's Table 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dgcli.report.analysis.rows import Row, label_of
from dgcli.report.load.domainbed import IMPORTED_PRESET
from dgcli.report.statistics import Cell, mean_if_complete, score_against
from dgcli.report.values import canonical, grouped, unique

_SET_BY_DATASET = ("steps", "checkpoint_freq")


class Summary(NamedTuple):
    """One method over all datasets."""

    algorithm: str
    label: str
    preset: str
    cells: dict[str, Cell]
    """By dataset."""
    average: float | None
    top5: int
    """On how many datasets it is among the five best of its preset."""
    score: int | None
    """The sum over datasets of `score_against` ERM."""
    warnings: list[str]


def summarise(rows: Sequence[Row], baselines: dict[Row, Row]) -> list[Summary]:
    """Summarises the rows that have a complete trial of holding out each domain in turn."""
    complete = [row for row in rows if row.by_trial.n and not row.setup.sources and not row.setup.data.by_metric]
    datasets = unique(row.setup.data.name for row in complete)
    variations = _variations(complete)
    summaries = []
    for group in grouped(complete, lambda row: (row.setup.algorithm, row.setup.preset, canonical(variations[row]))):
        setup = group[0].setup
        cells = dict.fromkeys(datasets, Cell(None)) | {row.setup.data.name: row.by_trial for row in group}
        scores = [score_against(row.by_trial, baselines[row].by_trial) for row in group if row in baselines]
        known_scores = [score for score in scores if score is not None]
        summary = Summary(
            algorithm=setup.algorithm,
            label=label_of(setup, variations[group[0]], group[0].name),
            preset=setup.preset,
            cells=cells,
            average=mean_if_complete(cell.mean for cell in cells.values()),
            top5=sum(_count_better(row, complete) < 5 for row in group),
            score=sum(known_scores) if known_scores else None,
            warnings=unique(warning for row in group for warning in row.warnings),
        )
        summaries.append(summary)
    return summaries


def _variations(rows: Sequence[Row]) -> dict[Row, dict[str, Any]]:
    """Returns the settings that set each row apart from other rows of its method, on any dataset.

    Datasets have settings of their own, such as how often they evaluate, which must not split a method's line.
    """
    variations = {row: row.setup.overrides | row.differs for row in rows}
    # No preset vouches for another program's settings, so they are compared.
    imported = [row for row in rows if row.setup.preset == IMPORTED_PRESET]
    for same_method in grouped(imported, lambda row: row.setup.algorithm):
        for row in same_method:
            for name, value in row.setup.settings.items():
                varies = any(other.setup.settings.get(name) != value for other in same_method)
                if varies and name not in _SET_BY_DATASET:
                    variations[row][name] = value
    return {row: dict(sorted(values.items())) for row, values in variations.items()}


def _count_better(row: Row, rows: Sequence[Row]) -> int:
    """Counts the rows of the same dataset and preset that have a higher average."""
    peers = [other for other in rows if other.setup.data == row.setup.data and other.setup.preset == row.setup.preset]
    return sum((other.by_trial.mean or 0) > (row.by_trial.mean or 0) for other in peers)
