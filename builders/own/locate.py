"""Finding the files that a table's paths, bare file names or ids mean."""

import os
import posixpath
from collections.abc import Collection
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.core.progress import progress
from dgcli.dataset.image_names import ImageNames
from dgcli.dataset.labels import composed, domain_and_split, normalized
from dgcli.dataset.walk import entries, is_image, walk


class Locator:
    """Gives absolute paths with forward slashes. A file that is not there is reported later, with all the others."""

    def __init__(self, folder: Path | None = None, leave_out: Collection[Path] = ()) -> None:
        self._folder, self._leave_out = folder and folder.resolve(), leave_out
        self._listings: dict[str, tuple[set[str], dict[str, str]]] = {}
        self._folders: dict[str, str] = {}
        self._searched: dict[str, ImageNames] = {}
        self._base, self._searching = "", False

    def start(self, table: Path, examples: list[str]) -> None:
        """Learn from a table's first paths where they start, or else below which folder their files lie."""
        beside = table.parent.resolve()
        top = self._folder or beside
        apart = not beside.is_relative_to(top)
        places = [(top, False), (top, True)] if apart else []
        places += [(beside, False), (Path.cwd(), False), (top, True)]
        # Tables often lie in a folder of their own, beside the images. Far from here, a bare name is too weak a clue.
        near = top.parent.is_relative_to(Path.cwd()) or all("/" in name or "\\" in name for name in examples)
        if near and not entries(top)[0]:
            places.append((top.parent, True))
        for base, self._searching in places:
            self._base = base.as_posix().rstrip("/")
            if self._searching and any(map(self._images_below(base).find, examples)):
                return say(f"Finding the images of {table} by name, below {base}")
            if not self._searching and any(os.path.isfile(self._exact(example)) for example in examples):  # noqa: PTH113
                return say(f"The paths in {table} start from {base}") if base not in (beside, top) else None
        self._base, self._searching = beside.as_posix().rstrip("/"), False
        warn(f"Found none of the first images of {table}. If they lie elsewhere, use --from FOLDER --table {table}.")

    def find(self, typed: str, split: str, folders: tuple[str, ...]) -> str:
        """Among files of one name, the row's split and then `folders`, its domain and class, decide."""
        if not self._searching:
            return self._exact(typed)
        images = self._searched[self._base]
        found = [images.paths[index] for index in images.find(typed)]
        if split == "train":
            found = [path for path in found if _split_of(path) != "test"]
        if len(found) > 1:
            found = [path for path in found if _split_of(path) == split] or found
        for folder in map(normalized, folders if len(found) > 1 else ()):
            found = [path for path in found if folder in map(normalized, path.split("/"))] or found
        if len(found) > 1:
            raise UserError(
                f"{typed!r} could be any of {first_few(found, 3)}. Give --from the folder that holds the "
                "right ones and --table the table, or put the folders in the paths."
            )
        return f"{self._base}/{found[0]}" if found else self._exact(typed)

    def report_unlisted(self, listed: Collection[str]) -> None:
        base = self._base
        paths = self._searched[base].paths if self._searching else ()
        if others := [path for path in paths if f"{base}/{path}" not in listed]:
            warn(f"Left out {counted(len(others), 'unlabelled image')} in {base}: {first_few(others, 3)}")

    def _images_below(self, folder: Path) -> ImageNames:
        if self._base not in self._searched:
            paths = []
            with progress("Listing images", None) as meter:
                try:
                    for parts, files in walk(folder, self._leave_out):
                        paths += ["/".join((*parts, name)) for name in files if is_image(name)]
                        meter.advance(len(files))
                except UserError as error:
                    warn(str(error))
                    paths = []
            self._searched[self._base] = ImageNames(paths)
        return self._searched[self._base]

    def _exact(self, typed: str) -> str:
        """The path may have been typed on a system that ignores case or stores accents apart."""
        plain = typed.replace("\\", "/")
        absolute = plain if os.path.isabs(plain) else f"{self._base}/{plain}"  # noqa: PTH117
        folder, _, name = posixpath.normpath(absolute).rpartition("/")
        if folder not in self._folders:
            real, *parts = folder.split("/")
            for part in parts:
                real = self._child(real, part)
            self._folders[folder] = real
        return self._child(self._folders[folder], name)

    def _child(self, folder: str, name: str) -> str:
        if folder not in self._listings:
            try:
                names = set(os.listdir(f"{folder}/"))  # noqa: PTH208
            except (OSError, ValueError):
                names = set()
            self._listings[folder] = names, {}
        names, alike = self._listings[folder]
        if name not in names and names and not alike:
            for other in names:  # of two that differ only in case, neither is a safe guess
                alike[_caseless(other)] = "" if _caseless(other) in alike else other
        return f"{folder}/{name if name in names else alike.get(_caseless(name)) or name}"


def _caseless(name: str) -> str:
    return composed(name).casefold()


def _split_of(path: str) -> str:
    return next(filter(None, (domain_and_split(folder)[1] for folder in path.split("/")[:-1])), "")
