"""Getting the archives and style files, from the user's paths or by download."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from builders.cub import original, release
from builders.cub.birds import BirdList
from builders.cub.store import Store
from builders.fetch.archives import is_archive, unpack
from builders.fetch.download import Source, fetch, with_urls
from builders.options import Options
from builders.styles import weights
from builders.styles.models import Style
from builders.styles.weights import Published
from dgcli.core.errors import UserError

_DEEPEST_WRAPPING = 4


@dataclass(frozen=True)
class Images:
    archive: Path
    """Or the user's folder."""
    root: Path
    """Holds CUB's images.txt, or the release's descriptions.json."""
    is_release: bool


def _download(source: Source, options: Options, remedy: str) -> Path:
    # --url is the release's own address, or the folder that holds the several files of a rebuild.
    sources = [source] if options.release else [source, original.PHOTOS]
    return fetch(with_urls(sources, options.urls)[0], remedy)


def _open(path: Path, flag: str, destination: Path, keep: Callable[[str], bool] | None = None) -> Path:
    if not path.is_dir() and not is_archive(path):
        raise UserError(f"{flag} {path} is neither a folder nor an archive. Give the download as it came, or unpacked.")
    return unpack(path, destination, keep)


def find_images(options: Options, store: Store) -> Images:
    path = options.source or _download(release.ARCHIVE if options.release else original.PHOTOS, options, "--from")
    top = _open(path, "--from", store.scratch / "images")
    for depth in range(_DEEPEST_WRAPPING):
        for index in (release.INDEX,) if options.release else (release.INDEX, original.INDEX):
            found = sorted(top.glob("*/" * depth + index))
            if len(found) > 1:
                copies = ", ".join(os.path.relpath(copy.parent, top) for copy in found)
                raise UserError(f"{path} holds several copies ({copies}). Give --from one of them.")
            if found:
                store.refuse_overlap(found[0].parent if path.is_dir() else path)
                return Images(path, found[0].parent, index == release.INDEX)
    if options.release:
        raise UserError(f"{path} has no {release.INDEX}, so it is not the authors' release. Leave out --release.")
    raise UserError(
        f"{path} has neither CUB-200-2011's {original.INDEX} nor CUB-DG's {release.INDEX}. Give --from "
        f"{original.PHOTOS.name} or {release.ARCHIVE.name}, packed or not. The CUB-200 of 2010 has no captions."
    )


def caption_archive(options: Options) -> Path:
    remedy = "--captions. --release takes the authors' own CUB-DG instead, which includes the captions"
    return options.captions or _download(original.CAPTIONS, options, remedy)


def add_captions(bird_list: BirdList, archive: Path, scratch: Path, encoding: str | None) -> BirdList:
    folder = _open(archive, "--captions", scratch / "captions", lambda member: member.endswith(".txt"))
    return original.with_captions(bird_list, folder, archive, encoding)


def style_files(styles: dict[str, Style], options: Options, scratch: Path) -> dict[Published, Path]:
    wanted = list(dict.fromkeys(file for style in styles.values() for file in style.needs()))
    if options.weights is None:
        return {file: _download(file.source, options, "--weights") for file in wanted}
    found = weights.find_files(_open(options.weights, "--weights", scratch / "weights"), wanted)
    lines = [
        f"  {domain}: {file.short_name or file.source.name}, from {file.source.urls[0]}"
        for domain, style in styles.items()
        for file in style.needs()
        if file not in found
    ]
    if lines:
        raise UserError(
            "\n".join([f"--weights {options.weights} lacks these files:", *lines])
            + "\nAdd them, leave out --weights to download them, or choose another model, "
            "as in --art wct --art-style PAINTING."
        )
    return found
