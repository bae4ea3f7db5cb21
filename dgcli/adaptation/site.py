"""The images of the site that a model is adapted to."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.core.names import find
from dgcli.core.shell import quote
from dgcli.dataset.fingerprint import content_digests
from dgcli.dataset.inspection import inspect
from dgcli.dataset.labels import normalized
from dgcli.dataset.manifest import Dataset, Samples
from dgcli.inference.images import image_files
from dgcli.preparing import import_builders
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import SiteFiles
from dgcli.runs.seen import read_seen

UNLABELLED = -1

_FEWEST_IMAGES = 10


@dataclass(frozen=True)
class Site:
    """Some images of a dataset. The dataset's own labels are never read.

    Attributes:
        rows: The images' positions in the dataset.
        labels: For each, one of the model's classes, or `UNLABELLED`.
        digests: For each, the digests of its bytes and of its pixels.
    """

    dataset: Dataset
    rows: np.ndarray
    labels: np.ndarray
    digests: np.ndarray

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels != UNLABELLED

    def subset(self, positions: np.ndarray) -> "Site":
        return replace(self, rows=self.rows[positions], labels=self.labels[positions], digests=self.digests[positions])


def target_site(run: RunFolder) -> Site:
    """Returns the test images of the run's own target, without their labels."""
    if len(run.record.targets) != 1:
        raise UserError(
            f"{run.path} has {counted(len(run.record.targets), 'target')}, so say which images to adapt it to: "
            f"dgcli adapt {quote(run.path)} FOLDER"
        )
    dataset = dataset_of(run)
    (rows,) = splits_of(run, dataset).test.values()
    return Site(dataset, rows, np.full(len(rows), UNLABELLED), content_digests(dataset, rows)[rows])


def read_site(run: RunFolder, files: SiteFiles, most_unlabelled: int) -> Site:
    """Reads and checks the user's images. Each counts once, and neither their names nor their order matter."""
    classes = run.record.dataset["classes"]
    labelled = _read_labels(files, classes) if files.labelled else {}
    unlabelled = dict.fromkeys((path.resolve() for path in image_files([*map(Path, files.paths)])), UNLABELLED)
    label_of = unlabelled | labelled
    dataset = dataset_of_files(list(label_of), classes)
    findings = inspect(dataset, verify=True)
    _check_readable(dataset, findings.unreadable, files.skip_bad)

    digests = np.stack([findings.files["digest"], findings.contents], 1)
    site = Site(dataset, np.arange(len(label_of)), np.array([*label_of.values()]), digests)
    site = site.subset(np.setdiff1d(site.rows, list(findings.unreadable)))
    site = _without_source_images(_without_copies(site), run)
    if len(site.rows) < _FEWEST_IMAGES:
        raise UserError(
            f"{counted(len(site.rows), 'different image')} of the site cannot show how it differs. Give at least "
            f"{_FEWEST_IMAGES}, and a hundred or more if you can."
        )
    surplus = np.flatnonzero(~site.is_labelled)[most_unlabelled:]
    if len(surplus):
        say(f"Using {most_unlabelled:,} of the {most_unlabelled + len(surplus):,} unlabelled images")
    return site.subset(np.delete(np.arange(len(site.rows)), surplus))


def dataset_of_files(files: Sequence[Path], classes: list[str]) -> Dataset:
    """Returns a dataset of these absolute paths that lives only in memory. Its labels mean nothing."""
    if len({file.anchor for file in files}) > 1:
        raise UserError(f"The images lie on several drives: {first_few({file.anchor for file in files})}. Use one.")
    root = Path(os.path.commonpath([file.parent for file in files]))
    paths = [file.relative_to(root).as_posix() for file in files]
    samples = Samples(path=paths, label=[0] * len(paths), domain=[0] * len(paths))
    return Dataset("site", "folder", folder=root, root=root, classes=classes, domains=["site"], samples=samples)


def _read_labels(files: SiteFiles, classes: list[str]) -> dict[Path, int]:
    """Returns each labelled image's class, from any folder or table that `prepare` reads."""
    source = Path(files.labelled or "")
    if not source.exists():
        raise UserError(f"--labelled {source} does not exist. Check the path.")
    options = import_builders("options").Options(
        source=source, columns=files.columns, encoding=files.encoding, skip_bad=files.skip_bad
    )
    with tempfile.TemporaryDirectory() as scratch:
        dataset: Dataset = import_builders("own.build").build("folder", options, Path(scratch))
        if dataset.root.resolve().is_relative_to(Path(scratch).resolve()):
            raise UserError(f"--labelled takes a folder or a table of files, and {source} holds images. Unpack it.")
    by_spelling = {normalized(name): name for name in classes}
    matches = {name: find(name, classes) or by_spelling.get(normalized(name)) for name in dataset.classes}
    unknown = [name for name, match in matches.items() if match is None]
    if unknown:
        raise UserError(
            f"{source} has classes that the model lacks: {first_few(unknown)}. It knows {first_few(classes, 20)}. "
            "Rename or remove those, or train again with them."
        )
    numbers = [classes.index(match) for match in matches.values() if match is not None]
    return {dataset.image_path(row).resolve(): numbers[label] for row, label in enumerate(dataset.samples.label)}


def _check_readable(dataset: Dataset, unreadable: dict[int, str], skip_bad: bool) -> None:
    if not unreadable:
        return
    examples = first_few([f"{dataset.image_path(row)} ({reason})" for row, reason in sorted(unreadable.items())], 3)
    problem = f"{counted(len(unreadable), 'image')} cannot be read: {examples}."
    if not skip_bad:
        raise UserError(f"{problem} Remove them, or add --skip-bad.")
    warn(f"{problem} They are left out.")


def _without_copies(site: Site) -> Site:
    """Keeps one image of each content, a labelled one if there is any, in the order of their digests."""
    site = site.subset(np.lexsort((-site.labels, site.digests[:, 1])))
    _, first, content = np.unique(site.digests[:, 1], return_index=True, return_inverse=True)
    conflicts = np.flatnonzero(site.is_labelled & (site.labels != site.labels[first][content]))
    if len(conflicts):
        one, other = (site.dataset.image_path(site.rows[at]) for at in (first[content[conflicts[0]]], conflicts[0]))
        raise UserError(f"{one} and {other} are the same image with different labels. Keep one.")
    return site.subset(first)


def _without_source_images(site: Site, run: RunFolder) -> Site:
    seen = read_seen(run)
    is_seen = np.zeros(len(site.rows), bool) if seen is None else np.isin(site.digests, seen).any(1)
    if is_seen.any():
        examples = first_few([str(site.dataset.image_path(row)) for row in site.rows[is_seen]], 3)
        warn(f"Left out {counted(is_seen.sum(), 'image')} that the model was trained or selected on: {examples}")
    return site.subset(np.flatnonzero(~is_seen))
