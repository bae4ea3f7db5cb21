"""Choosing what the page draws. Every kind of picture has a cap, so that a page's size does not follow a sweep's."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
from dgcli.report.analysis.explanations import Sample, stored_explanation, winning_entries
from dgcli.report.analysis.rows import Row, matrices_of
from dgcli.report.load.entries import Entry, Step
from dgcli.report.load.own_runs import read_steps
from dgcli.report.render import figures
from dgcli.report.render.sheet import plain
from dgcli.report.statistics import mean
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import Result

_TARGETS = 8
_SEARCHES = 2
_SEARCH_RUNS = 240
_HPARAMS = 8
_CONFUSIONS = 4
_CLASSES = 30
_EXPLAINED = 2
_SAMPLES = 6
_TSNE_PIXELS = 1100


class Plot(NamedTuple):
    name: str
    caption: str
    draw: Callable[[], Figure]
    numbers: list[Sequence[object]]
    """What is drawn, as a table under its header."""

    def uri(self) -> str:
        return figures.as_svg_uri(self.draw)


class Embedding(NamedTuple):
    """A t-SNE that `explain` drew."""

    name: str
    caption: str
    file: Path
    webp: bytes

    def uri(self) -> str:
        return data_uri(self.webp, "image/webp")


@dataclass
class Pictures:
    bars: Plot | None = None
    curves: Plot | None = None
    searches: list[Plot] = field(default_factory=list)
    confusions: list[Plot] = field(default_factory=list)
    embeddings: list[Embedding] = field(default_factory=list)
    samples: dict[str, list[Sample]] = field(default_factory=dict)


def pictures_of(rows: Sequence[Row]) -> Pictures:
    """The pictures of one dataset."""
    scored = [row for row in rows if row.picks]
    if not scored:
        return Pictures()
    several_presets = len({row.setup.preset for row in scored}) > 1

    def name(row: Row) -> str:
        return plain(f"{row.label}, {row.setup.preset}" if several_presets else row.label)

    usual = [row for row in scored if not row.single_source]
    ranked, pictures = _ranked(scored), Pictures()
    targets = list(dict.fromkeys(target for row in scored for target in row.cells))
    targets = [target for target in targets if any(row.cell(target).n for row in scored)][:_TARGETS]
    pictures.bars = _bars(usual or matrices_of(scored), targets, name)
    pictures.curves = _curves({name(row): row for row in _leading(usual or scored)}, targets)
    pictures.searches = list(islice(_searches(ranked, name), _SEARCHES))
    pictures.confusions = list(islice(_confusions(ranked, targets, name), _CONFUSIONS))
    _add_explanations(pictures, ranked, name)
    return pictures


def _ranked(rows: Sequence[Row]) -> list[Row]:
    scores = {row: [score for by in row.scores.values() for score in by.values()] for row in rows}
    return sorted(rows, key=lambda row: -mean(scores[row] or [0]))


def _leading(rows: Sequence[Row]) -> list[Row]:
    """The first row, which is ERM where there is one, and the best of the rest, in their order."""
    best = _ranked(rows[1:])[: len(figures.COLOURS) - 1]
    return [rows[0], *(row for row in rows if row in best)]


def _bars(rows: Sequence[Row], targets: Sequence[str], name: Callable[[Row], str]) -> Plot:
    kept = _leading(rows)
    caption = "By target domain, with standard errors where there are several trials."
    if kept[0].parts:
        caption += " Averaged over single sources."
    if len(kept) < len(rows):
        caption += f" The first row and the best others are drawn, {len(kept)} of {len(rows)}."
    named = {name(row): row for row in kept}
    numbers = [[label, target, *row.cell(target)] for label, row in named.items() for target in targets]
    header = ["label", "target", "mean", "se", "n"]
    return Plot("accuracy", caption, partial(figures.domain_bars, named, targets), [header, *numbers])


@contextmanager
def _named_if_damaged() -> Iterator[None]:
    """The tables do not rest on these files, so the page continues without the one picture."""
    try:
        yield
    except (UserError, OSError) as error:
        warn(f"A picture was left out: {error}")


def _winners(row: Row, target: str) -> list[Entry]:
    return [pick.entry for (domain, _), pick in row.picks.items() if domain == target]


def _curves(rows: dict[str, Row], targets: Sequence[str]) -> Plot | None:
    curves: dict[str, dict[str, list[Step]]] = {}
    for target in targets:
        for name, row in rows.items():
            for entry in _winners(row, target)[:1]:
                with _named_if_damaged():
                    if steps := entry.steps or (read_steps(entry.run) if entry.run else []):
                        curves.setdefault(target, {})[name] = steps
    if not curves:
        return None
    tracked = any(steps[0].test for by_name in curves.values() for steps in by_name.values())
    caption = "Source validation of the first trial's winner, by target." + " Dashed: the target's accuracy." * tracked
    if averaged := [name for name, row in rows.items() if any(pick.entry.averaged for pick in row.picks.values())]:
        caption += f" Before the weights are averaged: {'; '.join(averaged)}."
    numbers = [
        [name, target, step.step, 100 * step.validation, 100 * step.test[target] if target in step.test else None]
        for target, by_name in curves.items()
        for name, steps in by_name.items()
        for step in steps
    ]
    header = ["label", "target", "step", "validation", "test"]
    return Plot("curves", caption, partial(figures.training_curves, curves, list(rows)), [header, *numbers])


def _searches(rows: Sequence[Row], name: Callable[[Row], str]) -> Iterator[Plot]:
    for row in rows:
        entries = [entry for entry in row.entries if entry.status == "done" and not entry.pair][:_SEARCH_RUNS]
        values = {key: [entry.hparams.get(key) for entry in entries] for key in entries[0].hparams}
        numeric = {key: seen for key, seen in values.items() if all(type(value) in (int, float) for value in seen)}
        if varied := [key for key, seen in numeric.items() if len(set(seen)) > 1][:_HPARAMS]:
            caption = f"{name(row)}: source validation against each drawn hyper-parameter, {len(entries)} runs."
            numbers = [
                [", ".join(run.targets), run.trial, run.draw, 100 * run.validation, *map(run.hparams.get, varied)]
                for run in entries
            ]
            header = ["target", "trial", "draw", "validation", *varied]
            draw = partial(figures.hparam_scatter, entries, varied)
            yield Plot(f"search {name(row)}", caption, draw, [header, *numbers])


def _confusions(rows: Sequence[Row], targets: Sequence[str], name: Callable[[Row], str]) -> Iterator[Plot]:
    for row in rows:
        for target in targets:
            if runs := [entry.run for entry in _winners(row, target) if entry.run]:
                with _named_if_damaged():
                    picture = _confusion(runs, target, name(row))
                    if any(pick.step != pick.entry.selected_step for pick in row.picks.values()):
                        remark = "These are the models that training-domain validation kept, not the table's."
                        picture = picture._replace(caption=f"{picture.caption} {remark}")
                    yield picture


def _confusion(runs: list[RunFolder], target: str, name: str) -> Plot:
    counts: Counter[tuple[int, int]] = Counter()
    mistakes: Counter[int] = Counter()
    totals: Counter[int] = Counter()
    for result in (result for run in runs if isinstance(result := run.result(), Result)):
        for true, predicted, count in result.test[target]["confusion"]:
            counts[true, predicted] += count
            totals[true] += count
            mistakes[true] += count * (true != predicted)
    classes = runs[0].record.dataset["classes"]
    worst = sorted(sorted(range(len(classes)), key=lambda index: -mistakes[index])[:_CLASSES])
    caption = f"{name} on {plain(target)}, % of each true class, over {counted(len(runs), 'run')}."
    if len(worst) < len(classes):
        caption += f" The {len(worst)} most mistaken of {len(classes):,} classes."
    shares = [[100 * counts[true, said] / (totals[true] or 1) for said in worst] for true in worst]
    numbers = [
        [classes[true], classes[said], counts[true, said], share]
        for true, line in zip(worst, shares, strict=True)
        for said, share in zip(worst, line, strict=True)
    ]
    draw = partial(figures.confusion_matrix, shares, {index: classes[index] for index in worst})
    return Plot(f"confusion {name} {target}", caption, draw, [["true", "predicted", "count", "percent"], *numbers])


def _add_explanations(pictures: Pictures, rows: Sequence[Row], name: Callable[[Row], str]) -> None:
    firsts = (
        next((entry for entry in winning_entries(row) if entry.run and entry.run.explanation_file.exists()), None)
        for row in rows
    )
    explained = ((row, entry, entry.run) for row, entry in zip(rows, firsts, strict=True) if entry and entry.run)
    for row, entry, run in islice(explained, _EXPLAINED):
        title = f"{name(row)} on {plain(', '.join(entry.targets))}"
        with _named_if_damaged():
            samples = stored.get("samples", []) if (stored := stored_explanation(entry)) else []
            if embedded := [sample for sample in samples if sample["image"].startswith("data:image/")]:
                pictures.samples[title] = embedded[:_SAMPLES]
        if (file := run.explanation_file.with_name("tsne.png")).exists():
            with _named_if_damaged(), Image.open(file) as image:
                image.thumbnail((_TSNE_PIXELS, _TSNE_PIXELS))
                image.save(content := io.BytesIO(), "WEBP", quality=88)
                pictures.embeddings.append(Embedding(f"tsne {title}", f"{title}.", file, content.getvalue()))
