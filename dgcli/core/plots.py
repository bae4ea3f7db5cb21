"""Saving matplotlib plots: a PNG to look at, a PDF for a paper, the numbers as CSV, and SVG for a page.

A plot is given as a function that draws it, because a style applies only while a figure is drawn and saved.
"""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dgcli.core.csv_text import csv_text
from dgcli.core.files import data_uri, replacing, write_text
from dgcli.core.log import warn

Style = dict[Any, Any]
"""matplotlib's `rcParams`."""

_BASE_STYLE: Style = {
    "text.parse_math": False,  # users' names may contain `$`
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",  # the browser sets the text, in whatever script it is
    "svg.hashsalt": "dgcli",  # or the ids in the file would be random
}
_MISSING_GLYPH = "Glyph .* missing"


def file_names(*plots: str, png: bool = True) -> tuple[str, ...]:
    """Returns the names of the files that `save_plot` writes for these plots."""
    suffixes = ("png", "pdf", "csv") if png else ("pdf", "csv")
    return tuple(f"{plot}.{suffix}" for plot in plots for suffix in suffixes)


def set_step_ticks(axes: Axes) -> None:
    """Puts the ticks of an x axis of training steps on round numbers."""
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5]))


def save_plot(
    stem: Path,
    draw: Callable[[], Figure],
    numbers: Iterable[Iterable[object]],
    *,
    style: Style | None = None,
    png: bool = True,
) -> None:
    """Draws a plot and writes it as PDF and PNG, with its numbers as CSV. Warns if the font lacks a letter.

    Args:
        stem: The path of the files without their suffix.
        numbers: What the plot shows, as a header and rows.
        style: Additions to the style that all plots share.
    """
    pdf_file = Path(f"{stem}.pdf")
    with _styled(style) as caught:
        figure = draw()
        if png:
            _freeze_layout(figure)
            with replacing(Path(f"{stem}.png")) as scratch:
                figure.savefig(scratch, format="png", dpi=100)
        with replacing(pdf_file) as scratch:
            figure.savefig(scratch, format="pdf", dpi=200, metadata={"CreationDate": None})
    write_text(Path(f"{stem}.csv"), csv_text(numbers))
    if any(re.match(_MISSING_GLYPH, str(warning.message)) for warning in caught):
        warn(
            f"The font lacks some letters of the names in {pdf_file}, which show as boxes. The CSV file beside it has "
            "the names. Set font.sans-serif in your matplotlibrc to a font with those letters."
        )


def svg_uri(draw: Callable[[], Figure], style: Style | None = None) -> str:
    """Draws a plot and returns it as a `data:` URI, to embed in a page."""
    content = io.BytesIO()
    with _styled(style):
        draw().savefig(content, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_uri(content.getvalue(), "image/svg+xml")


@contextmanager
def _styled(style: Style | None) -> Iterator[list[warnings.WarningMessage]]:
    """Applies the style, and collects matplotlib's warnings in place of printing one for each missing letter."""
    with matplotlib.rc_context(_BASE_STYLE | (style or {})), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _MISSING_GLYPH)
        yield caught


def _freeze_layout(figure: Figure) -> None:
    """Lays the figure out once. Otherwise each file that is saved would lay it out, and draw it, once more."""
    engine = figure.get_layout_engine()
    if engine is not None:
        engine.execute(figure)
    figure.set_layout_engine(None)
