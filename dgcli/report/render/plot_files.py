"""The page's plots as files for a paper: a PDF of each, and its numbers as CSV."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dgcli.core.csv_text import csv_text
from dgcli.core.errors import UserError
from dgcli.core.files import replacing
from dgcli.core.log import warn
from dgcli.core.names import slug
from dgcli.core.ownership import writing_outputs
from dgcli.core.progress import progress
from dgcli.report.analysis.tables import Report
from dgcli.report.load.entries import grouped
from dgcli.report.render import figures
from dgcli.report.render.layout import sheets_of
from dgcli.report.render.pictures import Embedding, Plot, pictures_of

_SUFFIXES = (".pdf", ".csv")


def write_plots(report: Report, folder: Path) -> int:
    """Nothing is written if a file of the user's is in the way. Gives the number of plots."""
    plots: dict[str, Plot | Embedding] = {}
    taken: Counter[str] = Counter()
    for dataset, plot in _plots(report):
        stem = f"{slug(dataset)}-{slug(plot.name)}"
        taken[stem] += 1
        plots[stem if taken[stem] == 1 else f"{stem}.{taken[stem]}"] = plot
    if not plots:
        raise UserError("There is nothing to plot: no finished run has a test score. Leave out --plots.")
    paths = [folder / f"{stem}{suffix}" for stem in plots for suffix in _SUFFIXES]
    with writing_outputs(paths), progress("Drawing", len(plots)) as meter:
        for stem, plot in plots.items():
            for suffix, content in zip(_SUFFIXES, _contents(plot, f"{stem}.pdf"), strict=True):
                with replacing(folder / f"{stem}{suffix}") as scratch:
                    scratch.write_bytes(content)
            meter.advance()
    return len(plots)


def _contents(plot: Plot | Embedding, name: str) -> list[bytes]:
    if isinstance(plot, Embedding):
        return [plot.file.with_suffix(suffix).read_bytes() for suffix in _SUFFIXES]
    return [figures.as_pdf(plot.draw, name), csv_text(plot.numbers).encode("utf-8", "backslashreplace")]


def _plots(report: Report) -> Iterator[tuple[str, Plot | Embedding]]:
    for rows in grouped(report.rows, lambda row: row.setup.data.name):
        dataset, drawn = rows[0].setup.data.name, pictures_of(rows)
        yield from ((dataset, plot) for plot in (drawn.bars, drawn.curves, *drawn.searches, *drawn.confusions) if plot)
        for embedding in drawn.embeddings:
            if all(embedding.file.with_suffix(suffix).is_file() for suffix in _SUFFIXES):
                yield dataset, embedding
            else:
                warn(f"{embedding.file} has no PDF and CSV beside it, so it is left out. Run `dgcli explain` again.")
    for sheet in sheets_of(report, winners=False):
        if sheet.values and sheet.dataset:
            header = sheet.header[: 1 + len(sheet.values[0])]
            numbers = [[line[0], *values] for line, values in zip(sheet.lines, sheet.values, strict=False)]
            name = "map " + sheet.title.removeprefix(f"{sheet.dataset}: ")
            yield sheet.dataset, Plot(name, sheet.title, partial(figures.heat_map, sheet), [header, *numbers])
