"""Reading the authors' own CUB-DG, with their splits."""

from collections import defaultdict
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from builders.cub.birds import SPLITS, Bird, BirdList, checked_name
from builders.fetch.download import Source
from dgcli.core.errors import UserError
from dgcli.core.messages import first_few
from dgcli.core.text import read_text
from dgcli.dataset.captions import clean_caption

ARCHIVE = Source("CUB-DG.tar.gz", ("drive:1BU8Jy0a1mdNCbIpUUBrQPqQfNXGXfm1f",))
INDEX = "descriptions.json"

_REMEDY = f"Give --from an unchanged copy of {ARCHIVE.name}, or use --release to download it."

T = TypeVar("T")


class _Image(BaseModel):
    id: int | str
    file_name: str
    label: int


class _Annotation(BaseModel):
    image_id: int | str
    caption: str


class _Descriptions(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]


def _read(path: Path, shape: TypeAdapter[T]) -> T:
    if not path.is_file():
        raise UserError(f"{path} is missing. {_REMEDY}")
    try:
        return shape.validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = f" at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise UserError(f"Cannot read {path}{where}: {first['msg']}. {_REMEDY}") from None


def _read_splits(path: Path, images: set[str]) -> dict[str, str]:
    listed = _read(path, TypeAdapter(dict[str, list[int | str]]))
    splits: dict[str, str] = {}
    for split in SPLITS:
        if split not in listed:
            raise UserError(f"{path} has no list called {split}. {_REMEDY}")
        for image in map(str, listed[split]):
            if splits.setdefault(image, split) != split:
                raise UserError(f"{path} puts image {image} in both {splits[image]} and {split}. {_REMEDY}")
    if unmatched := sorted(images ^ set(splits)):
        raise UserError(f"{path} and {INDEX} do not both list image {first_few(unmatched)}. {_REMEDY}")
    return splits


def read_birds(root: Path) -> BirdList:
    index = root / INDEX
    described = _read(index, TypeAdapter(_Descriptions))
    names = {str(image.id): checked_name(image.file_name, index) for image in described.images}
    if len(set(names.values())) < len(described.images):
        raise UserError(f"{index} lists an image twice. {_REMEDY}")
    splits = _read_splits(root / "split.json", set(names))
    captions = defaultdict(list)
    for annotation in described.annotations:
        if caption := clean_caption(annotation.caption, f"A caption in {index}"):
            captions[str(annotation.image_id)].append(caption)
    if silent := [name for image, name in names.items() if image not in captions]:
        raise UserError(f"{index} has no captions for {first_few(silent)}. {_REMEDY}")
    folders = {image: name.partition("/")[0] for image, name in names.items()}
    pairs = sorted({(image.label, folders[str(image.id)]) for image in described.images})
    labels = {folder: label for label, (_, folder) in enumerate(pairs)}
    if not len(pairs) == len(labels) == len(dict(pairs)):
        raise UserError(f"The labels in {index} do not match its class folders one to one. {_REMEDY}")
    birds = [Bird(name, labels[folders[image]], splits[image], tuple(captions[image])) for image, name in names.items()]
    return BirdList(list(labels), birds)
