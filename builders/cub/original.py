"""Reading CUB-200-2011's lists, and the captions of Reed et al."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from builders.cub.birds import Bird, BirdList, checked_name, deal_into_groups
from builders.fetch.download import Source
from dgcli.core.errors import UserError
from dgcli.core.messages import first_few
from dgcli.core.text import read_text
from dgcli.dataset.captions import read_lines

PHOTOS = Source(
    "CUB_200_2011.tgz",
    (
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "https://s3.amazonaws.com/fast-ai-imageclas/CUB_200_2011.tgz",
    ),
    size=1_150_585_339,
    sha256="0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
)
_CAPTIONS_ON_DRIVE = "drive:0B0ywwgffWnLLZW9uVHNjb2JmNlE"
# Drive asks for a resource key with files that were shared before 2021.
CAPTIONS = Source(
    "cvpr2016_cub.tar.gz", (f"{_CAPTIONS_ON_DRIVE}?resourcekey=0-8y2UVmBHAlG26HafWYNoFQ", _CAPTIONS_ON_DRIVE)
)
INDEX = "images.txt"

_REMEDY = "Give --from an unchanged copy of CUB_200_2011.tgz."


def _numbered(path: Path) -> dict[int, str]:
    """One of CUB's lists, whose lines are a number and a value."""
    if not path.is_file():
        raise UserError(f"{path} is missing. {_REMEDY}")
    rows: dict[int, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        match line.strip().split(maxsplit=1):
            case []:
                pass
            case [key, value] if key.isdecimal() and len(key) < 10 and int(key) not in rows:
                rows[int(key)] = value
            case _:
                raise UserError(f"{path}, line {line_number}: {line[:80]!r} is not a new number and a value. {_REMEDY}")
    if not rows:
        raise UserError(f"{path} is empty. {_REMEDY}")
    return rows


def _column(path: Path, images: Iterable[int], allowed: Iterable[str]) -> dict[int, str]:
    rows, values = _numbered(path), set(allowed)
    if wrong := [str(image) for image in images if rows.get(image) not in values]:
        raise UserError(f"{path} has no valid entry for image {first_few(wrong)}. {_REMEDY}")
    return rows


def read_birds(root: Path) -> BirdList:
    """The official test photos, and the official training photos in three groups. No captions yet."""
    names = {image: checked_name(name, root / INDEX) for image, name in _numbered(root / INDEX).items()}
    if len(set(names.values())) < len(names):
        raise UserError(f"{root / INDEX} lists a photo twice. {_REMEDY}")
    classes = dict(sorted(_numbered(root / "classes.txt").items()))
    label_of = {str(number): label for label, number in enumerate(classes)}
    labels = _column(root / "image_class_labels.txt", names, label_of)
    trains = _column(root / "train_test_split.txt", names, "01")
    birds = {image: Bird(name, label_of[labels[image]], "test") for image, name in names.items()}
    class_names = list(classes.values())
    if strays := [bird.name for bird in birds.values() if bird.name.partition("/")[0] != class_names[bird.label]]:
        raise UserError(f"The lists in {root} disagree about the class of {first_few(strays)}. {_REMEDY}")
    training = deal_into_groups(bird for image, bird in birds.items() if trains[image] == "1")
    return BirdList(class_names, training + [bird for image, bird in birds.items() if trains[image] == "0"])


def with_captions(bird_list: BirdList, folder: Path, origin: Path, encoding: str | None = None) -> BirdList:
    """Give each bird the lines of its `class/stem.txt`, from wherever in `folder` those files lie."""
    files = {bird.name: PurePosixPath(bird.name).with_suffix(".txt") for bird in bird_list.birds}
    root = _caption_root(folder, bird_list.classes, list(files.values()))
    birds = [replace(bird, captions=_read_captions(root / files[bird.name], encoding)) for bird in bird_list.birds]
    if silent := [str(files[bird.name]) for bird in birds if not bird.captions]:
        raise UserError(
            f"{origin} has no captions for {len(silent):,} of {len(birds):,} photos: {first_few(silent)}. "
            f"Give --captions the whole of {CAPTIONS.name}, or its text_c10 folder."
        )
    return BirdList(bird_list.classes, birds)


def _caption_root(folder: Path, classes: list[str], files: list[PurePosixPath]) -> Path:
    """The folder of class folders that holds the most caption files; the archive has others for other formats."""
    roots = [folder]
    for parent, children, _ in os.walk(folder, followlinks=True):
        if not set(children).isdisjoint(classes):
            roots.append(Path(parent))
            children[:] = set(children).difference(classes)
    return max(
        sorted(roots), key=lambda root: (sum((root / file).is_file() for file in files), root.name == "text_c10")
    )


def _read_captions(path: Path, encoding: str | None) -> tuple[str, ...]:
    return tuple(read_lines(path, encoding)) if path.is_file() else ()
