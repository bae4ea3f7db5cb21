"""`dgcli explain`: sentences, scores, a gallery and the papers' figures, for a run's test split or for any images."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar, cast, get_args

import numpy as np

from dgcli.core.devices import explaining_memory_errors, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.files import digest_of, remove_partials, write_text
from dgcli.core.log import say, warn
from dgcli.core.names import choose, fold, readable
from dgcli.core.ownership import check_outputs, writing_outputs
from dgcli.core.paths import StrPath, as_paths
from dgcli.core.plots import file_names
from dgcli.data.texts import Corpus
from dgcli.dataset.division import without
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits, joined
from dgcli.explain import figures, gallery, generator, quality
from dgcli.explain.because import OcclusionTest
from dgcli.explain.descriptions import describe, examine
from dgcli.explain.narrator import Narration, Narrator, Writer
from dgcli.explain.results import UNSCORED, Description, Explanation, OutputPaths, Quality, Summary
from dgcli.explain.shortcuts import measure_reliance
from dgcli.explain.subjects import Subjects, evenly, from_dataset, from_files
from dgcli.inference.held_out import site_images
from dgcli.inference.images import image_files
from dgcli.inference.loading import load_model
from dgcli.models.model import Model
from dgcli.runs import migrate
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder, find_run
from dgcli.runs.records import EXPLANATION_FORMAT

T = TypeVar("T")

_MAX_TRAINING_IMAGES = 8000
_TSNE_TRAINING_POINTS = 600
_TSNE_EXPLAINED_POINTS = 300
_TSNE_INCHES = 4
_EXAMPLES = 6
_PAGES = ("gallery.html", "captions.json")
_ALL_FILES = (*_PAGES, *file_names("tsne", "centres"), "summary.json")


@restoring_torch_state()
def explain_run(
    run: StrPath | None = None,
    paths: StrPath | Iterable[StrPath] = (),
    *,
    limit: int | None = None,
    cards: int = 60,
    against: str | None = None,
    sentences: str | None = None,
    beam: int | None = None,
    block_repeats: bool | None = None,
    rerank: float | None = None,
    guidance: float | None = None,
    out: StrPath | None = None,
    device: str = "auto",
) -> Explanation:
    """Explains a run's test split, or the images in `paths`, and writes a gallery of `cards` entries.

    The arguments are the flags of `dgcli explain`, and the result is what `--json` prints.
    """
    run = find_run(run)
    out = Path(out) if out else None
    for flag, count in (("--limit", limit), ("--cards", cards), ("--beam", beam)):
        if count is not None and count < 1:
            raise UserError(f"{flag} must be at least 1, not {count}.")
    for flag, weight in (("--rerank", rerank), ("--guidance", guidance)):
        if weight is not None and not 0 <= weight < np.inf:
            raise UserError(f"{flag} must be 0 or more, not {weight}.")
    options = {"beam": beam, "block_repeats": block_repeats, "rerank": rerank, "guidance": guidance}
    decoding = {name: value for name, value in options.items() if value is not None}
    writer = _choose_writer(sentences, decoding)
    files = image_files(as_paths(paths))

    files = _spread(files, limit) if files else []
    folder = out or run.explanation_file.parent
    if files and not out:
        folder /= f"files-{digest_of([str(file.absolute()) for file in files])[:8]}"
    if run.is_writable:
        migrate.explanation_folders(run.explanation_file.parent)
    guarded = [folder / name for name in (_PAGES if files else _ALL_FILES)]
    check_outputs(guarded)
    model = load_model(run, device)
    against_class = None if against is None else _class_index(against, model.classes)

    with _lock_if_writable(run, out) as writable, writing_outputs(guarded), explaining_memory_errors():
        data = _open_data(run, required=not files)
        training, corpus = _read_training_data(model, *data) if data else (None, Corpus({}))
        narrator = Narrator(run, model, training, corpus, writer=writer, decoding=decoding, writable=writable)
        job = _ExplainJob(narrator, gallery_size=cards, against=against_class)
        if data and not files:
            return job.explain_test_split(*data, limit, folder)
        return job.explain_files(files, folder)


def _choose_writer(sentences: str | None, decoding: dict[str, float]) -> Writer | None:
    if not sentences:
        return None
    writer = cast(Writer, choose(sentences, get_args(Writer), "value for --sentences"))
    if writer == "claims" and decoding:
        flag = next(iter(decoding)).replace("_", "-")
        raise UserError(f"--{flag} steers the generator, which --sentences claims does not use. Leave one of them out.")
    return writer


def _class_index(name: str, classes: list[str]) -> int:
    """Finds a class by its name in the dataset, or by the readable name that explanations show."""
    readable_names = [fold(readable(class_name)) for class_name in classes]
    if name not in classes and readable_names.count(fold(name)) == 1:
        return readable_names.index(fold(name))
    return classes.index(choose(name, classes, "class for --against"))


@contextmanager
def _lock_if_writable(run: RunFolder, out: Path | None) -> Iterator[bool]:
    """Locks the run, unless this user cannot change it. Yields whether it is writable."""
    if run.is_writable:
        with run.claimed():
            remove_partials(run.path)
            yield True
    elif out is None:
        raise UserError(f"{run.path} is read-only. Give --out FOLDER for the pages.")
    else:
        yield False


def _open_data(run: RunFolder, *, required: bool) -> tuple[Dataset, Splits] | None:
    try:
        dataset = dataset_of(run)
        splits = splits_of(run, dataset)
        return dataset, replace(splits, test=without(splits.test, site_images(dataset, run, labelled=True)))
    except UserError as error:
        if required:
            raise
        warn(f"{error} Without it there are no nearest images, and sentences only if they were learnt before.")
        return None


def _read_training_data(model: Model, dataset: Dataset, splits: Splits) -> tuple[Subjects, Corpus]:
    indices = np.sort(joined(splits.train))
    indices = indices[evenly(len(indices), _MAX_TRAINING_IMAGES)]
    training = from_dataset(model, dataset, indices, "Reading training images")
    return training, generator.training_corpus(dataset, indices)


def _spread(items: Sequence[T], limit: int | None) -> list[T]:
    return [items[index] for index in evenly(len(items), limit)]


class _ExplainJob:
    """Explains one set of images, and writes the results into a folder."""

    def __init__(self, narrator: Narrator, *, gallery_size: int, against: int | None) -> None:
        self.narrator = narrator
        self.run = narrator.run
        self.model = narrator.model
        self.training = narrator.training
        self.gallery_size = gallery_size
        self.against = against
        self.occlusion_test = None if self.model.architecture.support else OcclusionTest(self.model)
        self.reliance = None
        if self.occlusion_test is None:
            say("Reasons are not tested, since this model's answer for one image depends on the others.")
        elif self.training:
            self.reliance = measure_reliance(self.occlusion_test, self.training)
            if self.reliance is None:
                say("Shortcuts are not looked for, since the model hardly tells the classes apart in any source.")
        if self.reliance and self.reliance["shortcuts"]:
            warn(self.reliance["summary"])

    def explain_files(self, files: list[Path], folder: Path) -> Explanation:
        """Explains the files that can be read, and lists the others."""
        subjects = from_files(self.model, files)
        narration, descriptions, entries = self._explain(subjects)
        summary: Summary = {
            "images": len(descriptions),
            "domains": [],
            "sentences": narration.writer,
            "reliance": self.reliance,
            **UNSCORED,
        }
        paths = self._write_pages(folder, subjects, descriptions, entries, summary, plots={})
        readable_files = set(subjects.paths)
        unreadable = [str(file) for file in files if file not in readable_files]
        return {**paths, **summary, "explanations": descriptions, "unreadable": unreadable}

    def explain_test_split(self, dataset: Dataset, splits: Splits, limit: int | None, folder: Path) -> Explanation:
        """Explains and scores the test images, or the validation images of a run that has no target."""
        split = "test" if splits.test else "validation"
        by_domain = splits.test or splits.validation
        all_indices = np.sort(joined(by_domain))
        indices = all_indices[evenly(len(all_indices), limit)]
        say(f"Explaining {len(indices):,} {split} images of {', '.join(by_domain)}")
        subjects = from_dataset(self.model, dataset, indices, "Reading images")
        narration, descriptions, entries = self._explain(subjects)
        decoding = asdict(self.narrator.decoding)
        summary: Summary = {
            "images": len(indices),
            "domains": list(by_domain),
            "split": split,
            "limit": limit if len(indices) < len(all_indices) else None,
            "accuracy": float(np.mean(subjects.predicted.numpy() == subjects.labels)),
            "sentences": narration.writer,
            "reliance": self.reliance,
            "decoding": dict.fromkeys(decoding) if narration.writer == "claims" else decoding,
            **self._score(dataset, indices, subjects.predicted.tolist(), narration.sentences),
        }

        summary_file = folder / self.run.explanation_file.name
        summary_file.unlink(missing_ok=True)  # it is written last, to show that the files beside it are complete
        plots = self._draw_plots(folder, subjects)
        paths = self._write_pages(folder, subjects, descriptions, entries, summary, plots)
        samples = [_report_sample(entry) for entry in _spread(entries, _EXAMPLES)]
        EXPLANATION_FORMAT.write(summary_file, {**summary, "samples": samples})
        # The gallery's images make better examples, since only their reasons were tested.
        examples = [entry.description for entry in entries] if len(entries) >= _EXAMPLES else descriptions
        return {**paths, **summary, "explanations": _spread(examples, _EXAMPLES)}

    def _explain(self, subjects: Subjects) -> tuple[Narration, list[Description], list[gallery.Entry]]:
        narration = self.narrator.narrate(subjects)
        rows = gallery.rows_to_show(subjects, self.gallery_size)
        examinations = examine(
            self.model, self.occlusion_test, subjects, narration, rows, against=self.against, reliance=self.reliance
        )
        descriptions = describe(self.model, subjects, narration, examinations, as_in_gvrt=self.narrator.as_in_gvrt)
        entries = gallery.make_entries(self.narrator.patches, subjects, descriptions, examinations, self.training)
        return narration, descriptions, entries

    def _score(
        self, dataset: Dataset, indices: np.ndarray, predicted: list[int], sentences: list[str] | None
    ) -> Quality:
        corpus = self.narrator.corpus
        # A class's text is no reference, because the generator was trained to recite it.
        references = [dataset.captions_of(index) for index in indices]
        if not sentences or not any(references) or not corpus.sentences:
            return UNSCORED
        say("Scoring the sentences")
        labels = np.asarray(dataset.samples.label)
        measured = quality.measure(sentences, references, labels[indices].tolist(), predicted, corpus, labels)
        if self.narrator.as_in_gvrt and not quality.beats_constant(measured):
            warn(
                "GVRT's generator does no better than one constant sentence. It learns to write much later than the "
                "classifier learns its classes. Train for more steps, or use --sentences claims."
            )
        return measured

    def _draw_plots(self, folder: Path, subjects: Subjects) -> dict[str, Path]:
        """Draws the plots that there is data for, and returns each one's PNG file by its caption."""
        assert self.training is not None
        plots = {}
        points = [(self.training, row) for row in evenly(len(self.training.paths), _TSNE_TRAINING_POINTS)]
        points += [(subjects, row) for row in evenly(len(subjects.paths), _TSNE_EXPLAINED_POINTS)]
        if len(points) >= figures.FEWEST_POINTS:
            features = np.stack([group.features[row].numpy() for group, row in points])
            weights = self.model.network.weights_at(self.training.features.mean(0)).numpy()
            shown = figures.Shown(
                paths=[group.names[row] for group, row in points],
                classes=[self.model.classes[group.labels[row]] for group, row in points if group.labels is not None],
                domains=[group.domains[row] for group, row in points if group.domains],
            )
            panels = {"Features": features, "Rationales": figures.rationale_coordinates(features, weights)}
            figures.draw_tsne(folder / "tsne", panels, shown, _TSNE_INCHES)
            plots["t-SNE of training images and of those explained above."] = folder / "tsne.png"
        log = self.run.log()
        if log:
            figures.draw_centres(folder / "centres", {self.run.record.label: log})
            caption = "Mean squared distance to the class's centre, on validation images, over training."
            plots[caption] = folder / "centres.png"
        return plots

    def _write_pages(
        self,
        folder: Path,
        subjects: Subjects,
        descriptions: list[Description],
        entries: list[gallery.Entry],
        summary: Summary,
        plots: dict[str, Path],
    ) -> OutputPaths:
        for name in _ALL_FILES:
            remove_partials(folder, name)
        gallery_file, results_file = (folder / name for name in _PAGES)
        tallies = gallery.tally(subjects, descriptions)
        page = gallery.render(self.run, self.model.classes, entries, self.training, summary, plots, tallies)
        write_text(gallery_file, page)
        write_text(results_file, json.dumps([_coco_result(description) for description in descriptions], indent=1))
        return {"run": str(self.run.path), "gallery": str(gallery_file), "results": str(results_file)}


def _coco_result(description: Description) -> dict[str, object]:
    return {
        "image_id": description["path"],
        "caption": description["sentence"],
        "prediction": description["prediction"],
        "label": description["label"],
        "claims": description["claims"],
        "because": description["because"],
    }


def _report_sample(entry: gallery.Entry) -> dict[str, object]:
    """Returns what `dgcli report` shows of a gallery entry."""
    description = entry.description
    return {
        "image": entry.image,
        "label": description["label"],
        "prediction": description["prediction"],
        "sentence": description["sentence"],
    }
