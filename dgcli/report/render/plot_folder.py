"""`--plots`: a folder with the page's plots and heat maps, for a paper."""

import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.files import replacing
from dgcli.core.log import warn
from dgcli.core.names import slug
from dgcli.core.ownership import writing_outputs
from dgcli.core.plots import file_names, save_plot
from dgcli.core.progress import progress
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.tables import Report
from dgcli.report.render import figures
from dgcli.report.render.cells import warning_notes_of
from dgcli.report.render.layout import dataset_tables
from dgcli.report.render.pictures import Plot, StoredTsne, choose_pictures

_TSNE_SUFFIXES = (".pdf", ".csv")


def write_plots(report: Report, folder: Path) -> int:
    """Writes each plot as PDF with its numbers as CSV, and returns how many there are.

    Nothing is written if a file of the user's is in the way.
    """
    plots = _plots_by_stem(report)
    if not plots:
        raise UserError("There is nothing to plot: no finished run has a test score. Leave out --plots.")
    paths = [folder / name for name in file_names(*plots, png=False)]
    with writing_outputs(paths), progress("Drawing", len(plots)) as meter:
        for stem, plot in plots.items():
            if isinstance(plot, Plot):
                _save(plot, folder / stem)
            else:
                _copy_tsne(plot, folder / stem)
            meter.advance()
    return len(plots)


def _save(plot: Plot, stem: Path) -> None:
    """Writes a plot's files. They have no caption, so its warnings go under the figure and into a further column."""
    header, *lines = plot.numbers
    if plot.warnings:
        header = [*header, "warnings"]
        lines = [[*line, " ".join(plot.warnings)] for line in lines]
    draw = partial(figures.with_notes, plot.draw, plot.warnings)
    save_plot(stem, draw, [header, *lines], style=figures.PAPER_STYLE, png=False)


def _copy_tsne(tsne: StoredTsne, stem: Path) -> None:
    for suffix in _TSNE_SUFFIXES:
        with replacing(Path(f"{stem}{suffix}")) as scratch:
            shutil.copyfile(tsne.file.with_suffix(suffix), scratch)


def _plots_by_stem(report: Report) -> dict[str, Plot | StoredTsne]:
    """Returns every plot under the name of its files. A name that is taken gets a number."""
    plots = {}
    uses: Counter[str] = Counter()
    for dataset, rows in report.rows_by_dataset.items():
        for plot in (*_page_plots(report, rows), *_heat_maps(report, dataset, rows)):
            stem = f"{slug(dataset)}-{slug(plot.name)}"
            uses[stem] += 1
            if uses[stem] > 1:
                stem += f".{uses[stem]}"
            plots[stem] = plot
    return plots


def _page_plots(report: Report, rows: list[Row]) -> Iterator[Plot | StoredTsne]:
    pictures = choose_pictures(rows, report.versus)
    for plot in (pictures.bars, pictures.gains, pictures.curves, *pictures.searches, *pictures.confusions):
        if plot is not None:
            yield plot
    for tsne in pictures.tsnes:
        if all(tsne.file.with_suffix(suffix).is_file() for suffix in _TSNE_SUFFIXES):
            yield tsne
        else:
            warn(f"{tsne.file} has no PDF and CSV beside it, so it is left out. Run `dgcli explain` again.")


def _heat_maps(report: Report, dataset: str, rows: list[Row]) -> Iterator[Plot]:
    """Yields a plot of each table that the page shades."""
    for table in dataset_tables(report, rows):
        if table.values:
            header = table.header[: 1 + len(table.values[0])]
            numbers = [[row[0], *values] for row, values in zip(table.rows, table.values, strict=False)]
            name = "map " + table.title.removeprefix(f"{dataset}: ")
            yield Plot(name, table.title, partial(figures.heat_map, table), [header, *numbers], warning_notes_of(table))
