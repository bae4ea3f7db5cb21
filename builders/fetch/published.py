"""What the builders of published datasets share: finding a copy, giving it a folder, and comparing its counts."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from builders.fetch.archives import identity_of, remove_copy
from builders.fetch.download import Source
from builders.options import Options
from dgcli.core.errors import UserError
from dgcli.core.files import digest_of
from dgcli.core.log import say, warn
from dgcli.core.messages import first_few
from dgcli.core.paths import data_dir
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.walk import entries

_DEEPEST = 3
_IMAGES = "images-" + "[0-9a-f]" * 12


def source_from(table: Mapping[str, Any]) -> Source:
    return Source(**{**table, "urls": tuple(table["urls"])})


def local_copy(options: Options, usual_folder: str, accept: Callable[[Path], bool]) -> Path | None:
    """--from, or else the folder that DomainBed or WILDS left in the data folder. None means: download."""
    if options.source and options.urls:
        raise UserError("--from and --url both say where the dataset is. Give only one of them.")
    if options.source or options.urls:
        return options.source
    if (usual := data_dir() / usual_folder).is_dir() and accept(usual):
        say(f"Using {usual} where it is, so nothing is downloaded")
        return usual
    return None


def find_folder(top: Path, accept: Callable[[Path], bool], usual_name: str = "") -> Path | None:
    """The shallowest folder from `top` down that `accept` takes."""
    if usual_name and (top / usual_name).is_dir() and accept(top / usual_name):
        return top / usual_name  # spares a search through the other datasets of a shared data folder
    level = [top]
    for depth in range(_DEEPEST + 1):
        found = [folder for folder in level if accept(folder)]
        if len(found) > 1:
            raise UserError(
                f"{top} holds several copies ({first_few([str(f) for f in found])}). Give --from one of them."
            )
        if found:
            return found[0]
        if depth < _DEEPEST:
            level = [folder / name for folder in level for name in _wrappers(folder)]
    return None


def _wrappers(folder: Path) -> list[str]:
    names = entries(folder)[0]
    return names if len(names) <= 50 else []  # more are classes or patients, with a great many files below


def images_folder(folder: Path, files: Iterable[Path]) -> Path:
    """Each copy has a folder of its own, so the images of an earlier one stay until this one has passed."""
    return folder / f"images-{digest_of([identity_of(file) for file in files])[:12]}"


def remove_other_copies(dataset: Dataset) -> None:
    for old in (*dataset.folder.glob(_IMAGES), *dataset.folder.glob(f".{_IMAGES}.*.unpacking")):
        if not dataset.root.resolve().is_relative_to(old.resolve()):
            remove_copy(old)
    for lock in dataset.folder.glob(f".{_IMAGES}.lock"):
        lock.unlink()  # nobody waits on it: `prepare` holds the whole folder's lock


def compare_counts(label: str, found: Mapping[str, int], published: Mapping[str, int], advice: str = "") -> str:
    """The variant that these image counts make, with a warning. Empty if they are the published ones."""
    differences = [
        f"{name} has {found.get(name, 0):,}, not {count:,}"
        for name, count in published.items()
        if found.get(name, 0) != count
    ]
    if not differences:
        return ""
    warn(
        f"This copy of {label} has other image counts than the published one: {'; '.join(differences)}. "
        f"It is recorded as a variant, and its results are not comparable with published ones. {advice}".rstrip()
    )
    total, expected = sum(found.values()), sum(published.values())
    return f"{total:,} images, not {expected:,}" if total != expected else f"{total:,} images, divided differently"
