"""Choosing the pictures of a dataset. Every kind has a cap, so that a page does not grow with a sweep."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from PIL import Image

from dgcli.core.errors import UserError
from dgcli.core.files import data_uri
from dgcli.core.log import warn
from dgcli.core.messages import counted
from dgcli.core.plots import svg_uri
from dgcli.core.tables import printable
from dgcli.report.analysis.baselines import Comparison
from dgcli.report.analysis.explanations import Sample, read_explanation
from dgcli.report.analysis.rows import Row, single_source_matrices
from dgcli.report.load.entries import Entry, Step
from dgcli.report.load.own_runs import read_steps
from dgcli.report.render import figures
from dgcli.report.render.cells import mark_warnings, metric_in_words, row_warning_notes
from dgcli.report.statistics import Cell, mean, mean_and_error, trial_means
from dgcli.report.values import unique
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import Result

_MAX_TARGETS = 8
_MAX_SEARCHES = 2
_MAX_SEARCH_RUNS = 240
_MAX_HPARAMS = 8
_MAX_CONFUSIONS = 4
_MAX_CLASSES = 30
_MAX_EXPLAINED_RUNS = 2
_MAX_SAMPLES = 6
_TSNE_PIXELS = 1100

_NameOf = Callable[[Row], str]


class Plot(NamedTuple):
    """A plot that has not been drawn yet."""

    name: str
    caption: str
    draw: Callable[[], Figure]
    numbers: list[Sequence[object]]
    """What it shows, as a header and rows."""
    warnings: list[str]
    """Notes on the warnings of the rows that it shows."""

    def uri(self) -> str:
        return svg_uri(self.draw, figures.PAGE_STYLE)


class StoredTsne(NamedTuple):
    """A t-SNE that `explain` drew."""

    name: str
    caption: str
    file: Path
    webp: bytes

    def uri(self) -> str:
        return data_uri(self.webp, "image/webp")


@dataclass
class Pictures:
    """The pictures of one dataset."""

    bars: Plot | None = None
    gains: Plot | None = None
    curves: Plot | None = None
    searches: list[Plot] = field(default_factory=list)
    confusions: list[Plot] = field(default_factory=list)
    tsnes: list[StoredTsne] = field(default_factory=list)
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    """Explained images, by a title that names their run."""


def choose_pictures(rows: Sequence[Row], versus: Comparison | None = None) -> Pictures:
    """Returns the pictures for the rows of one dataset. Where not all rows fit, the best are shown."""
    scored = [row for row in rows if row.picks]
    if not scored:
        return Pictures()
    several_presets = len({row.setup.preset for row in scored}) > 1

    def name_of(row: Row) -> str:
        name = f"{row.label}, {row.setup.preset}" if several_presets else row.label
        return mark_warnings(printable(name), row.warnings)

    multi_source = [row for row in scored if not row.single_source]
    ranked = _best_first(scored)
    domains = unique(domain for row in scored for domain in row.cells)
    targets = [domain for domain in domains if any(row.cell(domain).n for row in scored)][:_MAX_TARGETS]
    pictures = Pictures(
        bars=_bar_plot(multi_source or single_source_matrices(scored), targets, name_of),
        gains=_gains_plot(multi_source, versus, targets, name_of) if versus else None,
        curves=_curves_plot(multi_source or scored, targets, name_of),
        searches=list(islice(_search_plots(ranked, name_of), _MAX_SEARCHES)),
        confusions=list(islice(_confusion_plots(ranked, targets, name_of), _MAX_CONFUSIONS)),
    )
    for row, entry, run in islice(_explained_winners(ranked), _MAX_EXPLAINED_RUNS):
        title = f"{name_of(row)} on {printable(', '.join(entry.targets))}"
        _add_samples(pictures, entry, title)
        _add_tsne(pictures, run, title)
    return pictures


def _best_first(rows: Sequence[Row]) -> list[Row]:
    def mean_score(row: Row) -> float:
        scores = [score for by_replicate in row.scores.values() for score in by_replicate.values()]
        return mean(scores) if scores else 0

    return sorted(rows, key=mean_score, reverse=True)


def _rows_to_draw(rows: Sequence[Row]) -> list[Row]:
    """Returns a row for each colour: the first, which is ERM where there is one, and the best others in their order."""
    best_others = _best_first(rows[1:])[: len(figures.COLOURS) - 1]
    return [rows[0], *(row for row in rows if row in best_others)]


def _warning_notes(rows: Iterable[Row]) -> list[str]:
    return [printable(note) for note in row_warning_notes(rows)]


def _winners_for(row: Row, target: str) -> list[Entry]:
    return [pick.entry for (domain, _), pick in row.picks.items() if domain == target]


@contextmanager
def _skipping_damaged_files() -> Iterator[None]:
    """Turns an unreadable file into a warning. The tables do not rest on it, so the page only loses one picture."""
    try:
        yield
    except (UserError, OSError) as error:
        warn(f"A picture was left out: {error}")


def _bar_plot(rows: Sequence[Row], targets: Sequence[str], name_of: _NameOf) -> Plot:
    drawn = _rows_to_draw(rows)
    caption = "By target domain, with standard errors where there are several trials."
    if drawn[0].parts:
        caption += " Averaged over single sources."
    if len(drawn) < len(rows):
        caption += f" The first row and the best others are drawn, {len(drawn)} of {len(rows)}."
    by_name = {name_of(row): {target: row.cell(target) for target in targets} for row in drawn}
    header = ["label", "target", "mean", "se", "n"]
    numbers = [[name, target, *cell] for name, cells in by_name.items() for target, cell in cells.items()]
    draw = partial(figures.domain_bars, by_name, targets, f"Test {metric_in_words(rows[0].metric_name)}, %")
    return Plot("accuracy", caption, draw, [header, *numbers], _warning_notes(drawn))


def _gains_plot(rows: Sequence[Row], versus: Comparison, targets: Sequence[str], name_of: _NameOf) -> Plot | None:
    """Returns the RIDG paper's Figure 2: each row's gain over its baseline, by target and on average."""
    drawn = [row for row in _rows_to_draw(rows) if row in versus.baselines] if rows else []
    gains = {name_of(row): _gains(row, versus.baselines[row], targets) for row in drawn[: len(figures.COLOURS) - 1]}
    if not any(cell.n for cells in gains.values() for cell in cells.values()):
        return None
    columns = list(next(iter(gains.values())))
    numbers = [[name, column, *cell] for name, cells in gains.items() for column, cell in cells.items()]
    caption = f"Gain over {versus.name}, paired by trial, with standard errors where there are several trials."
    draw = partial(figures.domain_bars, gains, columns, f"Gain over {printable(versus.name)}, points", first_colour=1)
    warnings = _warning_notes([*drawn, *(versus.baselines[row] for row in drawn)])
    return Plot("gains", caption, draw, [["label", "target", "mean", "se", "n"], *numbers], warnings)


def _gains(row: Row, baseline: Row, targets: Sequence[str]) -> dict[str, Cell]:
    gaps = {}
    for target in targets:
        ours = row.scores.get(target, {})
        theirs = baseline.scores.get(target, {})
        gaps[target] = {trial: ours[trial] - theirs[trial] for trial in ours if trial in theirs}
    if len(targets) > 1:
        gaps["(average)"] = trial_means(gaps, targets)
    return {column: mean_and_error(by_trial.values()) for column, by_trial in gaps.items()}


def _curves_plot(rows: Sequence[Row], targets: Sequence[str], name_of: _NameOf) -> Plot | None:
    by_name = {name_of(row): row for row in _rows_to_draw(rows)}
    curves: dict[str, dict[str, list[Step]]] = {}
    numbers: list[Sequence[object]] = [["label", "target", "step", "validation", "test"]]
    tracks_target = False
    for target in targets:
        for name, row in by_name.items():
            steps = _first_winners_steps(row, target)
            if not steps:
                continue
            curves.setdefault(target, {})[name] = steps
            tracks_target |= bool(steps[0].test)
            for step in steps:
                test = 100 * step.test[target] if target in step.test else None
                numbers.append([name, target, step.step, 100 * step.validation, test])
    if not curves:
        return None
    caption = "Source validation of the first trial's winner, by target."
    if tracks_target:
        caption += " Dashed: the target's accuracy."
    averaged = [name for name, row in by_name.items() if any(entry.averaged for entry in row.winners)]
    if averaged:
        caption += f" Before the weights are averaged: {'; '.join(averaged)}."
    draw = partial(figures.training_curves, curves, list(by_name))
    return Plot("curves", caption, draw, numbers, _warning_notes(by_name.values()))


def _first_winners_steps(row: Row, target: str) -> list[Step]:
    winners = _winners_for(row, target)
    return steps_of(winners[0]) if winners else []


def steps_of(entry: Entry) -> list[Step]:
    """Returns a run's evaluations, from its log if nothing has read that yet."""
    if entry.run and not entry.steps:
        with _skipping_damaged_files():
            return read_steps(entry.run)
    return entry.steps


def _search_plots(rows: Sequence[Row], name_of: _NameOf) -> Iterator[Plot]:
    """Yields a plot of validation against hyper-parameters for each row that searched any."""
    for row in rows:
        entries = [entry for entry in row.entries if entry.status == "done" and not entry.pair][:_MAX_SEARCH_RUNS]
        hparams = _searched_numbers(entries)[:_MAX_HPARAMS]
        if not hparams:
            continue
        numbers: list[Sequence[object]] = [["target", "trial", "draw", "validation", *hparams]]
        for entry in entries:
            values = [entry.hparams[name] for name in hparams]
            numbers.append([", ".join(entry.targets), entry.trial, entry.draw, 100 * entry.validation, *values])
        caption = f"{name_of(row)}: source validation against each drawn hyper-parameter, {len(entries)} runs."
        draw = partial(figures.hparam_scatter, entries, hparams)
        yield Plot(f"search {name_of(row)}", caption, draw, numbers, _warning_notes([row]))


def _searched_numbers(entries: Sequence[Entry]) -> list[str]:
    """Returns the hyper-parameters that are a number in every run, and not always the same."""
    names = []
    for name in entries[0].hparams:
        values = [entry.hparams.get(name) for entry in entries]
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
            names.append(name)
    return names


def _confusion_plots(rows: Sequence[Row], targets: Sequence[str], name_of: _NameOf) -> Iterator[Plot]:
    for row in rows:
        for target in targets:
            runs = [entry.run for entry in _winners_for(row, target) if entry.run]
            if runs:
                with _skipping_damaged_files():
                    yield _confusion_plot(row, name_of(row), target, runs)


def _confusion_plot(row: Row, name: str, target: str, runs: list[RunFolder]) -> Plot:
    counts = _count_confusions(runs, target)
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    classes = runs[0].record.dataset["classes"]
    most_mistaken = sorted(range(len(classes)), key=lambda index: totals[index] - counts[index, index], reverse=True)
    drawn = sorted(most_mistaken[:_MAX_CLASSES])

    percentages = []
    numbers: list[Sequence[object]] = [["true", "predicted", "count", "percent"]]
    for true in drawn:
        line = [100 * counts[true, predicted] / (totals[true] or 1) for predicted in drawn]
        percentages.append(line)
        for predicted, percentage in zip(drawn, line, strict=True):
            numbers.append([classes[true], classes[predicted], counts[true, predicted], percentage])

    caption = f"{name} on {printable(target)}, % of each true class, over {counted(len(runs), 'run')}."
    if len(drawn) < len(classes):
        caption += f" The {len(drawn)} most mistaken of {len(classes):,} classes."
    if any(pick.step != pick.entry.selected_step for pick in row.picks.values()):
        caption += " These are the models that training-domain validation kept, not the table's."
    draw = partial(figures.confusion_matrix, percentages, [classes[index] for index in drawn])
    return Plot(f"confusion {name} {target}", caption, draw, numbers, _warning_notes([row]))


def _count_confusions(runs: list[RunFolder], target: str) -> Counter[tuple[int, int]]:
    """Counts the target's images by true and predicted class, over all the runs."""
    counts: Counter[tuple[int, int]] = Counter()
    for run in runs:
        result = run.result()
        if isinstance(result, Result):
            for true, predicted, count in result.test[target]["confusion"]:
                counts[true, predicted] += count
    return counts


def _explained_winners(rows: Sequence[Row]) -> Iterator[tuple[Row, Entry, RunFolder]]:
    """Yields each row's first winner that has been explained."""
    for row in rows:
        for entry in row.winners:
            if entry.run and entry.run.explanation_file.exists():
                yield row, entry, entry.run
                break


def _add_samples(pictures: Pictures, entry: Entry, title: str) -> None:
    with _skipping_damaged_files():
        explanation = read_explanation(entry)
        samples = explanation.get("samples", []) if explanation else []
        embedded = [sample for sample in samples if sample["image"].startswith("data:image/")]
        if embedded:
            pictures.samples[title] = embedded[:_MAX_SAMPLES]


def _add_tsne(pictures: Pictures, run: RunFolder, title: str) -> None:
    file = run.explanation_file.with_name("tsne.png")
    if not file.exists():
        return
    with _skipping_damaged_files(), Image.open(file) as image:
        image.thumbnail((_TSNE_PIXELS, _TSNE_PIXELS))
        webp = io.BytesIO()
        image.save(webp, "WEBP", quality=88)
        pictures.tsnes.append(StoredTsne(f"tsne {title}", f"{title}.", file, webp.getvalue()))
