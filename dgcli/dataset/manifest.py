"""A prepared dataset, and the manifest that stores it."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from dgcli.core.documents import Format
from dgcli.core.errors import UserError
from dgcli.core.files import write_text
from dgcli.core.names import choose
from dgcli.core.paths import data_dir
from dgcli.dataset.walk import from_file_system, to_file_system

MANIFEST = "manifest.json"

ProtocolName = Literal["random", "given", "cub-dg", "wilds"]
"""See `protocols`. docs/formats.md gives the values of `split` under each."""

Decoding = Literal["domainbed", "faithful"]
"""`domainbed` is Pillow's plain conversion to RGB; `faithful` is the image as a person sees it."""


Range = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    """The values that become black and white in images of more than 8 bits, by their pixel type."""

    integer: Range | None = None
    floating: Range | None = None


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
    protocol: ProtocolName = "random"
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
    scale: Scale | None = None

    def image_path(self, index: int) -> Path:
        return self.root / self.samples.path[index]

    def captions_of(self, index: int) -> list[str]:
        position = self.samples.captions[index] if self.samples.captions else -1
        return self.captions[position] if position >= 0 else []


FORMAT = Format("dgcli-dataset", 1, "Prepare the dataset again with `dgcli prepare`.")


def save(dataset: Dataset) -> None:
    """Write the manifest. It is one file, written last, so a dataset is either whole or not there."""
    root, folder = dataset.root.resolve(), dataset.folder.resolve()
    if dataset.root.absolute().is_relative_to(dataset.folder.absolute()) and ".." not in dataset.root.parts:
        root, folder = dataset.root.absolute(), dataset.folder.absolute()  # a link inside the folder moves with it
    content = {key: value for key, value in vars(dataset).items() if key not in ("folder", "samples", "captions")}
    content["root"] = root.relative_to(folder).as_posix() if root.is_relative_to(folder) else str(root)
    content["root"] = from_file_system(content["root"])
    if scale := content.pop("scale"):
        content["scale"] = vars(scale)
    paths = [path if path.isascii() else from_file_system(path) for path in dataset.samples.path]
    content |= {"samples": {**vars(dataset.samples), "path": paths}, "captions": dataset.captions}
    write_text(folder / MANIFEST, FORMAT.dumps(content, indent=None) + "\n")


def load(folder: Path) -> Dataset:
    content = FORMAT.read(folder / MANIFEST)
    try:
        content["root"] = _find_root(
            folder, to_file_system(content["root"]), content["provenance"].get("relative_root")
        )
        content["samples"] = Samples(**content["samples"])
        content["image_size"] = content["image_size"] and tuple(content["image_size"])
        if scale := content.get("scale"):
            content["scale"] = Scale(**{key: value and tuple(value) for key, value in scale.items()})
        dataset = Dataset(folder=folder, **content)
        _check(dataset)
        dataset.samples.path[:] = (path if path.isascii() else to_file_system(path) for path in dataset.samples.path)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FORMAT.damaged(folder / MANIFEST, f"unexpected contents: {error}") from None
    for column in (dataset.samples.split or [], *dataset.samples.extra.values()):
        column[:] = map(sys.intern, column)  # one string for each value, not one for each image
    return dataset


def _find_root(folder: Path, stored: str, relative: str | None) -> Path:
    """Images outside the dataset's folder may have been moved together with it."""
    if relative and not os.path.isdir(folder / stored) and os.path.isdir(folder / relative):  # noqa: PTH112
        return (folder / relative).resolve()
    return folder / stored


def _check(dataset: Dataset) -> None:
    """The checksum catches edits; this catches a manifest that another program wrote wrongly."""

    def expect(name: str, values: Any, kind: type, count: int | None = None, below: int | None = None) -> None:
        if not isinstance(values, list) or set(map(type, values)) - {kind} or count not in (None, len(values)):
            raise ValueError(f"{name} has the wrong type or length")
        if below is not None and values and not -1 <= min(values) <= max(values) < below:
            raise ValueError(f"{name} is out of range")

    samples = dataset.samples
    expect("a name", [dataset.name, dataset.kind, dataset.variant, dataset.fingerprint], str)
    expect("classes", dataset.classes, str)
    expect("domains", dataset.domains, str)
    expect("captions", dataset.captions, list)
    expect("a caption", [text for texts in dataset.captions for text in texts], str)
    expect("path", samples.path, str)
    expect("label", samples.label, int, len(samples), len(dataset.classes))
    expect("domain", samples.domain, int, len(samples), len(dataset.domains))
    optional: list[tuple[str, Any, type, int, int | None]] = [
        ("split", samples.split, str, len(samples), None),
        ("group", samples.group, int, len(samples), None),
        ("samples.captions", samples.captions, int, len(samples), len(dataset.captions)),
        ("class_texts", dataset.class_texts, str, len(dataset.classes), None),
        ("image_size", dataset.image_size and list(dataset.image_size), int, 2, None),
    ]
    for name, values, kind, count, below in optional:
        if values is not None:
            expect(name, values, kind, count, below)
    for name, values in samples.extra.items():
        expect(name, values, str, len(samples))
    if dataset.protocol not in get_args(ProtocolName) or dataset.decoding not in get_args(Decoding):
        raise ValueError("an unknown protocol or decoding")
    if dataset.protocol != "random" and samples.split is None:
        raise ValueError(f"the protocol {dataset.protocol} needs splits")


def is_manifest(path: Path) -> bool:
    """Whether dgcli wrote this file, without loading it. Other tools use the same file name."""
    try:
        with path.open("rb") as file:
            return FORMAT.name.encode() in file.read(100)
    except OSError:
        return False


def prepared() -> list[Path]:
    """The folders of the prepared datasets, the one prepared last at the end."""
    manifests = sorted(data_dir().glob(f"*/{MANIFEST}"), key=lambda path: (path.stat().st_mtime_ns, path))
    return [path.parent for path in manifests if is_manifest(path) or any(path.parent.glob(".dgcli*"))]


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
