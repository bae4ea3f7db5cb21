"""TerraIncognita: four cameras and ten classes, picked from Caltech Camera Traps by its annotations."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from builders.domainbed.benchmark import Benchmark
from builders.fetch.archives import staged, unpack
from builders.fetch.published import find_folder
from dgcli.core.errors import UserError
from dgcli.core.files import digest_of
from dgcli.core.log import warn
from dgcli.core.messages import counted, first_few
from dgcli.core.progress import progress
from dgcli.core.space import require_space
from dgcli.core.text import read_text

UNPACKED = {
    "eccv_18_annotations.tar.gz": "eccv_18_annotation_files",
    "eccv_18_all_images_sm.tar.gz": "eccv_18_all_images_sm",
}
"""Each archive, and the folder in it."""

_ANNOTATIONS = [f"{part}_annotations.json" for part in ("train", "cis_val", "cis_test", "trans_val", "trans_test")]


def assemble(benchmark: Benchmark, annotations: Path, images: Path, destination: Path) -> Path:
    """Sort the images into location/class folders under `destination`. Both inputs may be packed or not."""
    described = _folder_with(
        unpack(annotations, destination / "annotations"), annotations, _ANNOTATIONS[0], _has_annotations
    )
    folders_of_image = _folders_of_images(benchmark, described)
    flat = unpack(images, destination / "camera-traps", lambda name: PurePosixPath(name).name in folders_of_image)
    flat = _folder_with(
        flat, images, "annotated images", lambda f: any((f / name).is_file() for name in folders_of_image)
    )
    present = {name: folders for name, folders in folders_of_image.items() if (flat / name).is_file()}
    if missing := [name for name in folders_of_image if name not in present]:
        warn(f"{images} lacks {counted(len(missing), 'annotated image')}: {first_few(missing, 3)}")
    # Our own unpacked files are linked, which takes no space. A user's are copied, so that they stay theirs alone.
    link = images.is_file()
    with (
        staged(destination / "sorted", digest_of(sorted(present))) as staging,
        progress("Sorting images", len(present)) as meter,
    ):
        if not link:
            require_space(staging, sum((flat / name).stat().st_size for name in present), benchmark.label)
        for domain in benchmark.domains:
            (staging / domain).mkdir(exist_ok=True)
        for name, folders in present.items():
            for folder in folders:
                _put(flat / name, staging / folder / name, link)
            meter.advance()
    return destination / "sorted"


def _has_annotations(folder: Path) -> bool:
    return (folder / _ANNOTATIONS[0]).is_file()


def _folder_with(top: Path, given: Path, what: str, accept: Callable[[Path], bool]) -> Path:
    if found := find_folder(top, accept):
        return found
    raise UserError(f"{given} holds no {what}. TerraIncognita is made from {' and '.join(UNPACKED)}.")


def _put(original: Path, target: Path, link: bool) -> None:
    if target.exists() and target.stat().st_size == original.stat().st_size:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with suppress(OSError):  # not every file system has hard links
            return os.link(original, target)
    shutil.copyfile(original, target)


def _folders_of_images(benchmark: Benchmark, folder: Path) -> dict[str, set[str]]:
    """For each file that is kept, its domain/class folders. An image that shows two kept species has two."""
    folders_of_image: dict[str, set[str]] = {}
    for path in (folder / name for name in _ANNOTATIONS):
        try:
            for name, domain, species in _sightings(json.loads(read_text(path))):
                if domain in benchmark.counts and species in benchmark.definitions:
                    folders_of_image.setdefault(name, set()).add(f"{domain}/{species}")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UserError(f"{path} is not a whole annotation file ({problem}). Get it again.") from None
    return folders_of_image


def _sightings(content: dict[str, Any]) -> list[tuple[str, str, str]]:
    species = {category["id"]: str(category["name"]).strip() for category in content["categories"]}
    images = {image["id"]: image for image in content["images"]}
    sightings = []
    for annotation in content["annotations"]:
        image = images[annotation["image_id"]]
        name = PurePosixPath(str(image["file_name"]).replace("\\", "/")).name
        location = str(image["location"]).strip().removesuffix(".0")
        sightings.append((name, f"location_{location}", species[annotation["category_id"]]))
    return sightings
