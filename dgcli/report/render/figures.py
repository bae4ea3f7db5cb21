"""Drawing the plots, for the page and for a paper. matplotlib is imported only when one is drawn."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from dgcli.core.files import data_uri
from dgcli.core.log import warn
from dgcli.report.analysis.rows import Row
from dgcli.report.load.entries import Entry, Step
from dgcli.report.render.sheet import Sheet, plain

COLOURS = ("#8a94a6", "#2563eb", "#ea7a1a", "#0f9d76", "#a24bd8", "#d9385e", "#0aa5c9", "#b79b00")
_LONGEST_NAME = 44
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser sets the text, in whatever script it is
    "svg.hashsalt": "dgcli",
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "text.color": "#1c2433",
    "axes.labelcolor": "#5b6678",
    "axes.edgecolor": "#c9d0db",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 9.5,
    "grid.color": "#e9ecf2",
    "xtick.color": "#5b6678",
    "ytick.color": "#5b6678",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_PAGE: dict[Any, Any] = {"figure.figsize": (11, 3)}
# As wide as two columns, so that the text keeps its size. Publishers refuse the Type 3 fonts that are the default.
_PAPER: dict[Any, Any] = {"figure.figsize": (6.9, 2.4), "font.size": 8, "axes.titlesize": 8.5, "pdf.fonttype": 42}
_MISSING_GLYPH = "Glyph .* missing"


def as_svg_uri(draw: Callable[[], Figure]) -> str:
    with mpl.rc_context(_STYLE | _PAGE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MISSING_GLYPH)
        content = io.BytesIO()
        draw().savefig(content, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_uri(content.getvalue(), "image/svg+xml")


def as_pdf(draw: Callable[[], Figure], name: str) -> bytes:
    with mpl.rc_context(_STYLE | _PAPER), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _MISSING_GLYPH)
        content = io.BytesIO()
        draw().savefig(content, format="pdf", metadata={"CreationDate": None})
    if any(re.match(_MISSING_GLYPH, str(one.message)) for one in caught):
        warn(f"The font of {name} lacks some letters, which show as boxes. The CSV file beside it has the names.")
    return content.getvalue()


def _width() -> float:
    return mpl.rcParams["figure.figsize"][0]


def _short(name: str, longest: int = _LONGEST_NAME) -> str:
    name = plain(name)
    return name if len(name) <= longest else f"{name[: longest - 1]}…"


def _panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    across = min(len(titles), 3 if len(titles) in (5, 6) else 4)
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(_width(), 0.5 + (0.9 + 0.12 * _width()) * down))
    panels = [figure.add_subplot(down, across, place + 1) for place in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(_short(title, int(11 * _width() / across)))
        axes.grid(axis="y")
    return figure, panels


def _legend(figure: Figure, handles: dict[str, Any]) -> None:
    # The space keeps a name that starts with an underscore from being taken for a hidden one.
    names = [f" {_short(name)}" for name in handles]
    across = max(1, int(14 * _width()) // (max(map(len, names), default=0) + 6))  # about 14 letters to the inch
    figure.legend(list(handles.values()), names, loc="outside upper left", ncols=across, handletextpad=0.3)


def domain_bars(rows: dict[str, Row], targets: Sequence[str]) -> Figure:
    figure = Figure()
    axes, handles, width = figure.add_subplot(), {}, min(0.8 / len(rows), 0.07 * len(targets))
    for place, (name, row) in enumerate(rows.items()):
        shift = (place - (len(rows) - 1) / 2) * width
        known = [(x + shift, row.cell(target)) for x, target in enumerate(targets) if row.cell(target).n]
        heights = [cell.mean or 0 for _, cell in known]
        errors = [math.nan if cell.se is None else cell.se for _, cell in known]
        positions, bar_style = [x for x, _ in known], {"elinewidth": 1, "ecolor": "#1c2433"}
        handles[name] = axes.bar(positions, heights, 0.9 * width, yerr=errors, color=COLOURS[place], error_kw=bar_style)
        for (x, cell), height in zip(known, heights, strict=True) if len(rows) * len(targets) <= 3 * _width() else ():
            axes.text(x, height + (cell.se or 0) + 1, f"{height:.1f}", ha="center", va="bottom", fontsize=7.5)
    axes.set_xticks(range(len(targets)), [_short(target, 24) for target in targets])
    axes.set(xlim=(-0.5, len(targets) - 0.5), ylabel="Test, %")
    axes.margins(y=0.08)
    axes.grid(axis="y")
    _legend(figure, handles)
    return figure


def training_curves(curves: dict[str, dict[str, list[Step]]], names: Sequence[str]) -> Figure:
    """`curves` holds the evaluations by target and row."""
    figure, panels = _panels(list(curves))
    handles = {}
    for axes, (target, by_name) in zip(panels, curves.items(), strict=True):
        for name, steps in by_name.items():
            colour, at = COLOURS[names.index(name)], [step.step for step in steps]
            marker = "o" if len(steps) == 1 else ""
            (handles[name],) = axes.plot(at, [100 * step.validation for step in steps], color=colour, marker=marker)
            if all(target in step.test for step in steps):
                axes.plot(at, [100 * step.test[target] for step in steps], color=colour, linestyle="--", linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.set_xlabel("Step")
    panels[0].set_ylabel("%")
    _legend(figure, handles)
    return figure


def hparam_scatter(entries: Sequence[Entry], names: Sequence[str]) -> Figure:
    figure, panels = _panels(names)
    targets = sorted({entry.targets for entry in entries})
    handles = {}
    for axes, name in zip(panels, names, strict=True):
        for place, target in enumerate(targets):
            runs = [entry for entry in entries if entry.targets == target]
            points = [entry.hparams[name] for entry in runs], [100 * entry.validation for entry in runs]
            colour = COLOURS[(place + 1) % len(COLOURS)]
            handles[", ".join(target)] = axes.scatter(*points, s=14, color=colour, alpha=0.75, linewidths=0)
        _scale(axes, [entry.hparams[name] for entry in entries])
    panels[0].set_ylabel("Validation, %")
    _legend(figure, handles)
    return figure


def _scale(axes: Axes, values: list[float]) -> None:
    positive = [value for value in values if value > 0]
    if positive and min(values) >= 0 and max(positive) > 20 * min(positive):
        if len(positive) == len(values):
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=10 ** math.ceil(math.log10(min(positive))))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def confusion_matrix(shares: list[list[float]], classes: dict[int, str]) -> Figure:
    figure = Figure(figsize=(5.2, 4.8))
    axes, size = figure.add_subplot(), 9 if len(classes) <= 12 else 6.5
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    names = [_short(name, 24) for name in classes.values()]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", fontsize=size)
    axes.set_yticks(range(len(names)), names, fontsize=size)
    axes.set(xlabel="Predicted", ylabel="True")
    axes.spines[:].set_visible(False)
    for y, line in enumerate(shares if len(classes) <= 12 else []):
        for x, share in enumerate(line):
            if share >= 0.5:
                axes.text(x, y, f"{share:.0f}", ha="center", va="center", color="white" if share > 55 else "#1c2433")
    return figure


def heat_map(sheet: Sheet) -> Figure:
    """A shaded table, without its averages."""
    values = sheet.values or []
    down, across = len(values), len(values[0])
    shades = [[math.nan if shade is None else shade for shade in line] for line in (sheet.shades or [])[:down]]
    figure = Figure(figsize=(min(_width(), 1.2 + 0.55 * across), 1.1 + 0.35 * down))
    axes = figure.add_subplot()
    axes.imshow(shades, cmap="RdBu", vmin=-1.8, vmax=1.8, aspect="auto", interpolation="none")  # pale enough for text
    columns = [_short(name, 24) for name in sheet.header[1 : 1 + across]]
    axes.set_xticks(range(across), columns, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(down), [_short(line[0], 24) for line in sheet.lines[:down]])
    axes.set(ylabel=_short(sheet.header[0]), xlabel="Target" if sheet.header[0] == "Source" else "")
    axes.spines[:].set_visible(False)
    for y, line in enumerate(sheet.lines[:down] if across <= 12 else []):
        for x, text in enumerate(line[1 : 1 + across]):
            axes.text(x, y, text.split()[0], ha="center", va="center")
    return figure
