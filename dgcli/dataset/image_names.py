"""Finding the image that a name in a table or a caption file means."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from dgcli.dataset.labels import composed, whole_number
from dgcli.dataset.walk import is_image


def bare_name(name: str) -> str:
    """Without the `#0` with which Flickr's token files number an image's captions."""
    return re.sub(r"#\d+$", "", name) if is_image(name.rpartition("#")[0]) else name


def names_image(name: str) -> bool:
    return is_image(bare_name(name))


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _parts(name: str) -> list[str]:
    plain = composed(name).casefold().replace("\\", "/")
    return [part for part in plain.split("/") if part not in ("", ".")]


class ImageNames:
    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._exact = {path: index for index, path in enumerate(paths)}
        self._deepest = 1 + max((len(re.findall(r"[/\\]", path)) for path in paths), default=0)
        self._endings: dict[tuple[int, bool], dict[str, list[int]]] = {}

    def find(self, name: str) -> list[int]:
        """The paths that end with `name`, or with which `name` ends. Extension and leading zeros may be left out."""
        if name in self._exact:
            return [self._exact[name]]
        parts = _parts(bare_name(name))
        for depth in range(min(len(parts), self._deepest), 0, -1):
            endings = self._ending(depth, whole=depth < len(parts))
            found = endings.get(without_extension("/".join(parts[-depth:])), [])
            if len(found) > 1:
                found = [index for index in found if _parts(self.paths[index])[-1] == parts[-1]] or found
            if found:
                return found
        return self._numbered.get(whole_number(name), [])

    def _ending(self, depth: int, *, whole: bool) -> dict[str, list[int]]:
        """Images by the last `depth` parts of their paths; if `whole`, only those with no more parts than that."""
        if (depth, whole) not in self._endings:
            endings = self._endings[depth, whole] = defaultdict(list)
            for index, parts in enumerate(map(_parts, self.paths)):
                if not whole or len(parts) == depth:
                    endings[without_extension("/".join(parts[-depth:]))].append(index)
        return self._endings[depth, whole]

    @cached_property
    def _numbered(self) -> dict[str, list[int]]:
        numbered: dict[str, list[int]] = defaultdict(list)
        for stem, indices in self._ending(1, whole=False).items():
            numbered[whole_number(stem)] += indices
        return numbered
