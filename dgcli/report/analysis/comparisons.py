"""Rows set against each other: a summary over datasets, and grids of two settings."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from dgcli.report.analysis.rows import Row, label_of
from dgcli.report.load.domainbed import PRESET as IMPORTED
from dgcli.report.load.entries import canonical, grouped
from dgcli.report.statistics import Cell, mean, mean_if_whole, score_against

_TOP = 5
_SET_BY_DATASET = ("steps", "checkpoint_freq")


class Summary(NamedTuple):
    """One method over all datasets, as in the RIDG paper's Table 1."""

    algorithm: str
    label: str
    preset: str
    cells: dict[str, Cell]
    average: float | None
    top5: int
    score: int | None
    warnings: list[str]


def summarise(rows: Sequence[Row], baselines: dict[Row, Row]) -> list[Summary]:
    whole = [row for row in rows if row.by_trial.n and not row.setup.sources and not row.setup.data.by_metric]
    datasets = list(dict.fromkeys(row.setup.data.name for row in whole))
    leading = {row for row in whole if _rank(row, whole) < _TOP}
    summaries = []
    described = _described(whole)
    for group in grouped(whole, lambda row: (row.setup.algorithm, row.setup.preset, canonical(described[row]))):
        setup = group[0].setup
        cells = dict.fromkeys(datasets, Cell(None)) | {row.setup.data.name: row.by_trial for row in group}
        marks = [score_against(row.by_trial, baselines[row].by_trial) for row in group if row in baselines]
        judged = [mark for mark in marks if mark is not None]
        label, average = label_of(setup, described[group[0]]), mean_if_whole(cell.mean for cell in cells.values())
        top5, score = len(leading.intersection(group)), sum(judged) if judged else None
        warnings = list(dict.fromkeys(warning for row in group for warning in row.warnings))
        summaries.append(Summary(setup.algorithm, label, setup.preset, cells, average, top5, score, warnings))
    return summaries


def _described(rows: Sequence[Row]) -> dict[Row, dict[str, Any]]:
    """Datasets have settings of their own, such as how often they evaluate, which must not split a method's line."""
    described = {row: row.setup.overrides | row.differs for row in rows}
    # No preset vouches for another program's settings.
    for same in grouped((row for row in rows if row.setup.preset == IMPORTED), lambda row: row.setup.algorithm):
        for row in same:
            for name, value in row.setup.settings.items():
                if name not in _SET_BY_DATASET and any(other.setup.settings.get(name) != value for other in same):
                    described[row][name] = value
    return {row: dict(sorted(values.items())) for row, values in described.items()}


def _rank(row: Row, rows: Sequence[Row]) -> int:
    rivals = (other for other in rows if (other.setup.data, other.setup.preset) == (row.setup.data, row.setup.preset))
    return sum((other.by_trial.mean or 0) > (row.by_trial.mean or 0) for other in rivals)


class Grid(NamedTuple):
    """Rows that differ in just two values, such as GVRT's two weights."""

    rows: list[Row]
    names: tuple[str, str]
    axes: tuple[list[Any], list[Any]]
    targets: list[str]
    means: list[list[float | None]]


def grids_of(rows: Sequence[Row]) -> Iterator[Grid]:
    scored = (row for row in rows if any(row.scores.values()))
    for family in grouped(scored, lambda row: (*row.setup.key[:3], row.setup.sources)):
        varied = sorted({name for row in family for name in row.differs if name in row.setup.overrides})
        for names in combinations(varied, 2):
            for group in _alike_but_for(names, family):
                if grid := _grid(group, names):
                    yield grid


def _alike_but_for(names: tuple[str, str], rows: list[Row]) -> list[list[Row]]:
    return grouped(rows, lambda row: canonical({k: v for k, v in row.differs.items() if k not in names}))


def _value(row: Row, name: str) -> Any:
    """A grid point at the preset's own value has no override, so its runs tell the value."""
    if name in (fixed := row.setup.settings | row.setup.overrides):
        return fixed[name]
    first, *others = (entry.hparams.get(name) for entry in row.entries)
    return first if all(value == first for value in others) else "searched"


def _ordered(values: list[Any]) -> list[Any]:
    distinct = {canonical(value): value for value in values}.values()
    return sorted(distinct, key=lambda value: (0, value) if isinstance(value, int | float) else (1, canonical(value)))


def _grid(rows: list[Row], names: tuple[str, str]) -> Grid | None:
    points = [(_value(row, names[0]), _value(row, names[1])) for row in rows]
    down, across = _ordered([point[0] for point in points]), _ordered([point[1] for point in points])
    targets = [target for target in rows[0].targets if all(row.scores[target] for row in rows)]
    # Varying one value at a time gives a cross, which is no grid.
    if len(rows) < len(down) + len(across) or not targets:
        return None
    means = {
        canonical(point): mean(mean(row.scores[target].values()) for target in targets)
        for point, row in zip(points, rows, strict=True)
    }
    return Grid(rows, names, (down, across), targets, [[means.get(canonical((a, b))) for b in across] for a in down])
