"""A plot on disk: a PNG to look at, a PDF for a paper, and its numbers as CSV."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from dgcli.core.csv_text import csv_text
from dgcli.core.files import replacing, write_text
from dgcli.core.log import warn

_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}


def file_names(*plots: str) -> tuple[str, ...]:
    return tuple(f"{plot}.{suffix}" for plot in plots for suffix in ("png", "pdf", "csv"))


@contextmanager
def plotting(stem: Path, inches: tuple[float, float], numbers: Iterable[Iterable[object]]) -> Iterator[Figure]:
    """A figure that is saved beside `numbers`, a header and rows, when the block ends."""
    png, pdf, table = (stem.with_name(name) for name in file_names(stem.name))
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure = Figure(figsize=inches, layout="constrained")
        yield figure
        figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
        figure.set_layout_engine(None)  # or each file would be laid out, and drawn, once more
        with replacing(png) as scratch:
            figure.savefig(scratch, format="png", dpi=100)
        with replacing(pdf) as scratch:
            figure.savefig(scratch, format="pdf", dpi=200, metadata={"CreationDate": None})
    write_text(table, csv_text(numbers))
    if any(str(warning.message).startswith("Glyph") for warning in caught):
        warn(
            f"The font lacks some letters of the names in {png}. Set font.family in your matplotlibrc to one with them."
        )
