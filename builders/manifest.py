"""A prepared dataset, and the manifest that stores it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from builders.base.errors import UserError
from builders.base.files import Format
from builders.base.names import choose
from builders.base.places import data_dir

MANIFEST = "manifest.json"

Protocol = Literal["random", "given", "cub-dg", "wilds"]
"""How samples are split.

random  DomainBed's seeded 80/20 split of each domain; a `group` stays on one side.
given   `split` holds train, validation or test.
cub-dg  `split` holds train0..2, valid0..2 or test.
wilds   `split` holds train, val, test, id_val or id_test, and a domain is a training group.
"""

Decoding = Literal["domainbed", "faithful"]
"""`domainbed` is Pillow's plain conversion to RGB; `faithful` is the image as a person sees it."""


@dataclass(frozen=True)
class Samples:
    """One entry per image in each column. The order is the one that splits and prediction files use."""

    path: list[str]
    """Relative to the dataset's root, with forward slashes."""
    label: list[int]
    domain: list[int]
    split: list[str] | None = None
    group: list[int] | None = None
    """Images with one number (a patient, a camera) never span two splits."""
    captions: list[int] | None = None
    """A position in `Dataset.captions`, or -1."""
    extra: dict[str, list[str]] = field(default_factory=dict)
    """Columns that scores are broken down by, such as FMoW's `region`."""

    def __len__(self) -> int:
        return len(self.path)


@dataclass(frozen=True)
class Dataset:
    name: str
    kind: str
    """The builder that made it: `pacs`, `cub-dg`, `camelyon17`, `folder`, `demo`, ..."""
    folder: Path
    """Holds the manifest."""
    root: Path
    """Holds the images: `folder` or a place inside it, or the user's own folder."""
    classes: list[str]
    domains: list[str]
    samples: Samples
    protocol: Protocol = "random"
    decoding: Decoding = "faithful"
    captions: list[list[str]] = field(default_factory=list)
    class_texts: list[str] | None = None
    """One sentence for each class."""
    variant: str = ""
    """How this copy differs from the published dataset; empty if it does not."""
    image_size: tuple[int, int] | None = None
    """Width and height, when every image is known to have the same."""
    provenance: dict[str, Any] = field(default_factory=dict)
    fingerprint: str = ""

    def image_path(self, index: int) -> Path:
        return self.root / self.samples.path[index]

    def captions_of(self, index: int) -> list[str]:
        position = self.samples.captions[index] if self.samples.captions else -1
        return self.captions[position] if position >= 0 else []


FORMAT = Format("dgcli-dataset", 1, "Prepare the dataset again with `dgcli prepare`.")


def save(dataset: Dataset) -> None:
    """Write the manifest. It is one file, written last, so a dataset is either whole or not there."""
    root, folder = dataset.root.absolute(), dataset.folder.absolute()
    content = {key: value for key, value in vars(dataset).items() if key not in ("folder", "samples", "captions")}
    content["root"] = root.relative_to(folder).as_posix() if root.is_relative_to(folder) else str(root)
    FORMAT.write(folder / MANIFEST, {**content, "samples": vars(dataset.samples), "captions": dataset.captions})


def load(folder: Path) -> Dataset:
    content = FORMAT.read(folder / MANIFEST)
    try:
        content["root"] = folder / content["root"]
        content["samples"] = Samples(**content["samples"])
        content["image_size"] = content["image_size"] and tuple(content["image_size"])
        return Dataset(folder=folder, **content)
    except (KeyError, TypeError) as error:
        raise FORMAT.damaged(folder / MANIFEST, f"unexpected contents: {error}") from None


def prepared() -> list[Path]:
    """The folders of the prepared datasets, the one prepared last at the end."""
    manifests = sorted(data_dir().glob(f"*/{MANIFEST}"), key=lambda path: (path.stat().st_mtime_ns, path))
    return [path.parent for path in manifests]


def locate(name: str | None) -> Path:
    """The folder of a prepared dataset, given by name or by path. By default, the one prepared last."""
    if name and (Path(name) / MANIFEST).is_file():
        return Path(name)
    folders = {folder.name: folder for folder in prepared()}
    if not folders:
        raise UserError(
            f"No dataset has been prepared in {data_dir().absolute()}. Run `dgcli prepare {name or 'cub-dg'}`, or "
            "`dgcli prepare folder --from PATH --name NAME` for your own images, or point DGCLI_DATA at your datasets."
        )
    if name is None:
        return list(folders.values())[-1]
    try:
        return folders[choose(name, folders, "prepared dataset")]
    except UserError as error:
        raise UserError(f"{error} To add one, run `dgcli prepare`.") from None
