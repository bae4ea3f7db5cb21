"""Drawing a report's plots with matplotlib. Each takes its width from the style: the page's or the paper's."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from dgcli.core.plots import Style, set_step_ticks
from dgcli.core.tables import Table, printable
from dgcli.report.load.entries import Entry, Step
from dgcli.report.statistics import Cell

COLOURS = ("#8a94a6", "#2563eb", "#ea7a1a", "#0f9d76", "#a24bd8", "#d9385e", "#0aa5c9", "#b79b00")
_INK = "#1c2433"
_SOFT_INK = "#5b6678"

PAGE_STYLE: Style = {
    "figure.figsize": (11, 3),
    "figure.constrained_layout.use": True,
    "font.family": "sans-serif",
    "text.color": _INK,
    "axes.labelcolor": _SOFT_INK,
    "axes.edgecolor": "#c9d0db",
    "axes.axisbelow": True,
    "axes.titlesize": 9.5,
    "grid.color": "#e9ecf2",
    "xtick.color": _SOFT_INK,
    "ytick.color": _SOFT_INK,
}
# As wide as two columns, so that the text keeps its size in the paper.
PAPER_STYLE: Style = PAGE_STYLE | {"figure.figsize": (6.9, 2.4), "font.size": 8, "axes.titlesize": 8.5}

_TICK_CHARACTERS = 24
_MAX_ANNOTATED_COLUMNS = 12
"""A matrix with more columns has no room for numbers in its cells."""


def domain_bars(
    rows: dict[str, dict[str, Cell]], targets: Sequence[str], y_label: str, first_colour: int = 0
) -> Figure:
    """Draws a group of bars for each target, with a bar for each named row."""
    figure = Figure()
    axes = figure.add_subplot()
    spacing = min(0.8 / len(rows), 0.07 * len(targets))
    has_room_for_numbers = len(rows) * len(targets) <= 3 * _figure_width()
    handles = {}
    for index, (name, row) in enumerate(rows.items()):
        offset = (index - (len(rows) - 1) / 2) * spacing
        cells = {x + offset: row[target] for x, target in enumerate(targets) if row[target].n}
        handles[name] = axes.bar(
            x=list(cells),
            height=[cell.mean or 0 for cell in cells.values()],
            width=0.9 * spacing,
            yerr=[math.nan if cell.se is None else cell.se for cell in cells.values()],
            color=COLOURS[first_colour + index],
            error_kw={"elinewidth": 1, "ecolor": _INK},
        )
        if has_room_for_numbers:
            for x, cell in cells.items():
                height = cell.mean or 0
                top = (x, max(height + (cell.se or 0), 0))
                axes.annotate(f"{height:.1f}", top, (0, 2), textcoords="offset points", ha="center", fontsize=7.5)
    axes.set_xticks(range(len(targets)), _tick_labels(targets))
    axes.set(xlim=(-0.5, len(targets) - 0.5), ylabel=y_label)
    axes.margins(y=0.08)
    axes.grid(axis="y")
    _add_legend(figure, handles)
    return figure


def training_curves(curves: dict[str, dict[str, list[Step]]], names: Sequence[str]) -> Figure:
    """Draws validation accuracy, and dashed the target's where it was tracked, in a panel for each target.

    Args:
        curves: The evaluations by target and row name.
        names: All row names, in the order of their colours.
    """
    figure, panels = _make_panels(list(curves))
    handles = {}
    for axes, (target, steps_by_name) in zip(panels, curves.items(), strict=True):
        for name, steps in steps_by_name.items():
            colour = COLOURS[names.index(name)]
            x = [step.step for step in steps]
            marker = "o" if len(steps) == 1 else ""
            (handles[name],) = axes.plot(x, [100 * step.validation for step in steps], color=colour, marker=marker)
            if all(target in step.test for step in steps):
                axes.plot(x, [100 * step.test[target] for step in steps], color=colour, linestyle="--", linewidth=1)
        set_step_ticks(axes)
        axes.set_xlabel("Step")
    if any(line.get_linestyle() == "--" for axes in panels for line in axes.lines):
        handles["Target accuracy (dashed)"] = Line2D([], [], color=_SOFT_INK, linestyle="--", linewidth=1)
    _label_y_axes(panels, "Source validation, %")
    _add_legend(figure, handles)
    return figure


def hparam_scatter(entries: Sequence[Entry], hparams: Sequence[str]) -> Figure:
    """Draws validation accuracy against each hyper-parameter: a point for each run, coloured by target."""
    figure, panels = _make_panels(hparams)
    all_targets = sorted({entry.targets for entry in entries})
    handles = {}
    for axes, name in zip(panels, hparams, strict=True):
        for index, targets in enumerate(all_targets):
            runs = [entry for entry in entries if entry.targets == targets]
            x = [entry.hparams[name] for entry in runs]
            y = [100 * entry.validation for entry in runs]
            colour = COLOURS[(index + 1) % len(COLOURS)]
            handles[", ".join(targets)] = axes.scatter(x, y, s=14, color=colour, alpha=0.75, linewidths=0)
        _set_x_scale(axes, [entry.hparams[name] for entry in entries])
    _label_y_axes(panels, "Source validation, %")
    _add_legend(figure, handles)
    return figure


def _set_x_scale(axes: Axes, values: list[float]) -> None:
    """Sets few enough ticks for a narrow panel, on a logarithmic axis if the values span a wide range from 0 up."""
    positive = [value for value in values if 0 < value < math.inf]
    if positive and min(values) >= 0 and max(positive) > 20 * min(positive):
        lowest = math.floor(math.log10(min(positive)))
        highest = math.ceil(math.log10(max(positive)))
        has_zero = 0 in values
        stride = math.ceil((highest - lowest) / 2)
        ticks = [10.0**exponent for exponent in range(highest, lowest - 1, -stride)]
        if has_zero:  # it stands as far from the lowest power of ten as two ticks do from each other
            axes.set_xscale("symlog", linthresh=10.0**lowest, linscale=0.9 * stride)
            ticks.append(0)
        else:
            axes.set_xscale("log")
        axes.set_xticks(ticks)
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(2 if 0 < max(map(abs, values)) < 0.01 else 4))  # long labels need room
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def confusion_matrix(percentages: list[list[float]], classes: Sequence[str]) -> Figure:
    """Draws percentages by true class, downwards, and predicted class, across."""
    figure = Figure(figsize=(5.2, 4.8))
    axes = figure.add_subplot()
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    is_small = len(classes) <= _MAX_ANNOTATED_COLUMNS
    font_size = 9 if is_small else 6.5
    labels = _tick_labels(classes)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=font_size)
    axes.set_yticks(range(len(labels)), labels, fontsize=font_size)
    axes.set(xlabel="Predicted", ylabel="True")
    axes.spines[:].set_visible(False)
    if is_small:
        for y, line in enumerate(percentages):
            for x, value in enumerate(line):
                if value >= 0.5:
                    axes.text(x, y, f"{value:.0f}", ha="center", va="center", color="white" if value > 55 else _INK)
    return figure


def heat_map(table: Table) -> Figure:
    """Draws the shaded cells of a table, which leaves out its averages."""
    shades = [[math.nan if shade is None else shade for shade in line] for line in table.shades or []]
    height = len(shades)
    width = len(shades[0])
    rows = table.rows[:height]
    figure = Figure(figsize=(min(_figure_width(), 1.2 + 0.55 * width), 1.1 + 0.35 * height))
    axes = figure.add_subplot()
    axes.imshow(shades, cmap="RdBu", vmin=-1.8, vmax=1.8, aspect="auto", interpolation="none")  # pale enough for text
    column_labels = _tick_labels(table.header[1 : 1 + width])
    axes.set_xticks(range(width), column_labels, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(height), _tick_labels([row[0] for row in rows]))
    axes.set(ylabel=_shorten(table.header[0]), xlabel="Target" if table.header[0] == "Source" else "")
    axes.spines[:].set_visible(False)
    if width <= _MAX_ANNOTATED_COLUMNS:
        for y, row in enumerate(rows):
            for x, cell in enumerate(row[1 : 1 + width]):
                number = cell.partition(" ±")[0].partition(" (n=")[0]
                axes.text(x, y, number, ha="center", va="center")
    return figure


def with_notes(draw: Callable[[], Figure], notes: Sequence[str]) -> Figure:
    """Draws a figure, and makes it taller for some notes below it."""
    figure = draw()
    width, height = figure.get_size_inches()
    lines = [line for note in notes for line in textwrap.wrap(printable(note), int(16 * width))]
    if lines:
        figure.set_figheight(height + 0.12 * len(lines))
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", fontsize=7)
    return figure


def _figure_width() -> float:
    """Returns the current style's width in inches."""
    return matplotlib.rcParams["figure.figsize"][0]


def _shorten(name: str, max_length: int = 44) -> str:
    name = printable(name)
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def _tick_labels(names: Sequence[str]) -> list[str]:
    return [_shorten(name, _TICK_CHARACTERS) for name in names]


def _make_panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """Returns a figure with a panel for each title, up to four to a row."""
    columns = 3 if len(titles) in (5, 6) else min(len(titles), 4)
    rows = math.ceil(len(titles) / columns)
    width = _figure_width()
    figure = Figure(figsize=(width, 0.5 + (0.9 + 0.12 * width) * rows))
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(_shorten(title, int(11 * width / columns)))  # about 11 letters to the inch
        axes.grid(axis="y")
    return figure, panels


def _label_y_axes(panels: Sequence[Axes], label: str) -> None:
    """Labels the first panel of each row."""
    for axes in panels:
        place = axes.get_subplotspec()
        if place and place.is_first_col():
            axes.set_ylabel(label)


def _add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    # The space keeps a name that starts with an underscore from being taken for a hidden one.
    labels = [f" {_shorten(name)}" for name in handles]
    letters_per_line = int(14 * _figure_width())
    letters_per_entry = max(map(len, labels), default=0) + 6
    columns = max(1, letters_per_line // letters_per_entry)
    figure.legend(list(handles.values()), labels, loc="outside upper left", ncols=columns, handletextpad=0.3)
