"""Telling the folders that name a split, or that only wrap others, from those of domains and classes."""

from collections import Counter, defaultdict
from typing import NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import first_few
from dgcli.core.names import fold
from dgcli.dataset.labels import domain_and_split, domains_and_splits, is_filler, normalized, split_named
from dgcli.dataset.walk import Parts

_UNLABELLED = ("unlabeled", "unlabelled", "nolabel", "nolabels")
_PLACEHOLDERS = ("unknown", "unk", "all", "dummy", "test")


class Folder(NamedTuple):
    path: str
    levels: Parts
    """The folder names that are still to be interpreted."""
    images: list[str]
    split: str = ""

    def without(self, level: int) -> "Folder":
        return self._replace(levels=self.levels[:level] + self.levels[level + 1 :])


def without_splits_and_wrappers(folders: list[Folder]) -> tuple[list[Folder], bool]:
    """Leave the levels that name domains and classes, and tell whether there were wrappers among them."""
    names = _inside(folders)
    # An archive that is unpacked into a folder of its own name gives seg_train/seg_train.
    doubled = {top for top, inner in names.items() if list(map(normalized, inner)) == [normalized(top)]}
    folders = _take_splits([f.without(1) if f.levels and f.levels[0] in doubled else f for f in folders])
    unwrapped = bool(doubled)
    while wrapped := _wrapped(folders):
        say(f"Seeing through the one folder inside {first_few(sorted(wrapped))}")
        folders, unwrapped = [f.without(1) if f.levels and f.levels[0] in wrapped else f for f in folders], True
        folders = folders if any(folder.split for folder in folders) else _take_splits(folders)
    folders = _without_placeholders(folders)
    # Only some splits have a wrapper, as in train/images/cat beside test/cat.
    nested = [f for f in folders if len(f.levels) > 1]
    if all(f.split and is_filler(f.levels[0]) for f in nested) and any(len(f.levels) == 1 for f in folders):
        folders = [f.without(0) if len(f.levels) > 1 else f for f in folders]
    return folders, unwrapped


def _inside(folders: list[Folder]) -> dict[str, dict[str, set[str]]]:
    """The next two levels of names inside each top folder. An empty name stands for images."""
    inside: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for top, child, grandchild, *_ in ((*folder.levels, "", "") for folder in folders if folder.levels):
        inside[top][child].add(grandchild and normalized(grandchild))
    return inside


def _wrapped(folders: list[Folder]) -> set[str]:
    """The top folders whose only folder is no class: its name says nothing, or it holds the others' classes."""
    inside = _inside(folders)
    lone = {top: next(iter(inner.items())) for top, inner in inside.items() if len(inner) == 1 and "" not in inner}
    classes = {normalized(name) for top, inner in inside.items() if top not in lone for name in inner if name}
    counts = Counter(name for _, below in lone.values() for name in below)
    shared = classes | {name for name, count in counts.items() if count > 1 and not classes}
    return {
        top
        for top, (name, below) in lone.items()
        if normalized(name) not in classes and (is_filler(name) or ("" not in below and len(below & shared) > 1))
    }


def _take_splits(folders: list[Folder]) -> list[Folder]:
    """Read train, validation and test folders, above or below the domains, as splits."""
    for level in (0, 1):
        deep = {folder.levels[level] for folder in folders if len(folder.levels) > level + 1}
        named = _split_names(deep, {folder.levels[level] for folder in folders if len(folder.levels) > level})
        if not named:
            continue
        say(f"Taking the folders {first_few(named)} as fixed splits, not as {'classes' if level else 'domains'}")
        taken = []
        for folder in folders:
            domain, split = named[folder.levels[level]] if len(folder.levels) > level + 1 else ("", "")
            levels = (*folder.levels[:level], *filter(None, [domain]), *folder.levels[level + 1 :])
            taken.append(folder._replace(levels=levels if split else (), split=split))
        return taken
    return folders


def _split_names(deep: set[str], beside: set[str]) -> dict[str, tuple[str, str]]:
    """The domain and split of each folder that holds folders, if they are splits. Those beside may hold only images."""
    found = domains_and_splits([name for name in beside if domain_and_split(name)[1]])
    found |= {name: ("", split) for name in beside if (split := split_named(name))}
    plain = {name: found[name] for name in sorted(deep) if name in found and not found[name][0]}
    splits = {split for _, split in found.values()}
    if len(splits) < 2:  # `train_station` is a domain
        plain = {name: pair for name, pair in plain.items() if not domain_and_split(name)[0]}
    if "train" in {split for _, split in plain.values()}:
        if plain.keys() == deep:
            return plain
        if len({split for _, split in plain.values()}) > 1:
            raise UserError(
                f"The folders {first_few(plain)} look like splits, but {first_few(sorted(deep - plain.keys()))} "
                "beside them do not. Move those out, or rename the first if they are domains or classes."
            )
    if {"train"} < {found[name][1] for name in deep & found.keys()}:
        # A domain with splits has several. `train_station` beside `test_tube` has none.
        if not plain and deep <= found.keys() and len({found[name][0] for name in deep}) < len(deep):
            return {name: found[name] for name in sorted(deep)}
        warn(
            f"Taking {first_few(sorted(deep))} as domains or classes. For fixed splits, name them train, val and test."
        )
    return {}


def _without_placeholders(folders: list[Folder]) -> list[Folder]:
    """Data loaders need a class folder, so unlabelled test images are published in one called `unknown` or such."""
    trained = {normalized(name) for folder in folders if folder.split == "train" for name in folder.levels[:2]}
    siblings: dict[tuple[str, Parts], set[Parts]] = defaultdict(set)
    for folder in folders:
        siblings[folder.split, folder.levels[:-1]].add(folder.levels)

    def is_placeholder(folder: Folder) -> bool:
        if not (folder.split and 0 < len(folder.levels) < 3) or normalized(name := folder.levels[-1]) in trained:
            return False
        alone = len(siblings[folder.split, folder.levels[:-1]]) == 1
        return fold(name) in _UNLABELLED or (alone and (fold(name) in _PLACEHOLDERS or is_filler(name)))

    return [folder._replace(levels=()) if is_placeholder(folder) else folder for folder in folders]
