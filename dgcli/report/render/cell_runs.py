"""What a cell of the page leads to: the runs behind it, with their curves and settings."""

from collections.abc import Sequence
from typing import NamedTuple

from dgcli.core.tables import printable
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.selection import Candidate
from dgcli.report.load.entries import Step
from dgcli.report.render.cells import format_number, metric_in_words, rounded
from dgcli.report.render.pictures import steps_of
from dgcli.report.values import format_settings

_MAX_RUNS = 600
_MAX_POINTS = 60
_CURVE_WIDTH = 240
_CURVE_HEIGHT = 70


class Curve(NamedTuple):
    """Source validation over training, as an SVG polyline in a box of 240 x 70."""

    points: str
    selected: tuple[float, float] | None
    caption: str


class ShownRun(NamedTuple):
    """One run of a cell, as text."""

    summary: str
    facts: dict[str, str]
    curve: Curve | None


class CellRuns(NamedTuple):
    """The runs that one cell is the mean of."""

    title: str
    runs: list[ShownRun]


def runs_by_cell(rows: Sequence[Row]) -> dict[str, CellRuns]:
    """Returns the runs of each cell under its `Row.anchor`, until the page would grow too large."""
    cells: dict[str, CellRuns] = {}
    count = 0
    for row in rows:
        for target in row.scored_targets:
            picks = [pick for (domain, _), pick in row.picks.items() if domain == target]
            count += len(picks)
            if count > _MAX_RUNS:
                return cells
            title = printable(f"{row.label} on {target}")
            cells[row.anchor(target)] = CellRuns(title, [_shown(row, pick) for pick in picks])
    return cells


def _shown(row: Row, pick: Candidate) -> ShownRun:
    entry = pick.entry
    summary = (
        f"Trial {entry.trial}: {format_number(100 * pick.test[row.metric_name])}% {metric_in_words(row.metric_name)}"
    )
    step = "" if pick.step is None else f"step {pick.step:,} of "
    facts = {
        "Selected": f"{step}draw {entry.draw}, on a score of {format_number(100 * pick.score)}",
        "Folder": str(entry.path),
        "Hyper-parameters": format_settings({name: rounded(value) for name, value in entry.hparams.items()}),
        "Model search": entry.searched_backbone,
        "Warnings": " ".join(entry.warnings),
        "Command": entry.command,
    }
    facts = {name: printable(text) for name, text in facts.items() if text}
    return ShownRun(summary, facts, _curve(steps_of(entry), pick.step))


def _curve(steps: list[Step], selected_step: int | None) -> Curve | None:
    if len(steps) < 2:
        return None
    low = min(step.validation for step in steps)
    high = max(step.validation for step in steps)

    def position(step: Step) -> tuple[float, float]:
        x = _CURVE_WIDTH * step.step / (steps[-1].step or 1)
        y = _CURVE_HEIGHT * (high - step.validation) / ((high - low) or 1)
        return round(x, 1), round(y, 1)

    drawn = [*steps[: -1 : 1 + len(steps) // _MAX_POINTS], steps[-1]]
    return Curve(
        points=" ".join(f"{x},{y}" for x, y in map(position, drawn)),
        selected=next((position(step) for step in steps if step.step == selected_step), None),
        caption=f"Source validation, {100 * low:.1f} to {100 * high:.1f}%, up to step {steps[-1].step:,}",
    )
