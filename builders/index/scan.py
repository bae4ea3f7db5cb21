"""Reading classes, domains and splits from a folder's layout, in DomainBed's file order."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from builders.index.layout import Folder, without_splits_and_wrappers
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.core.progress import progress
from dgcli.dataset.labels import ONLY_DOMAIN, check_class_limit, composed, domains_and_splits, normalized, unify
from dgcli.dataset.manifest import Samples
from dgcli.dataset.walk import (
    EXTENSIONS,
    IMAGE_LIKE,
    TORCHVISION_EXTENSIONS,
    Parts,
    entries,
    images_left_out,
    walk,
    warn_of_left_out,
)

_LAYOUTS = "Arrange the images as domain/class/image or class/image, or give --from a table of path, label and domain."


@dataclass(frozen=True)
class Listing:
    classes: list[str]
    domains: list[str]
    samples: Samples
    unwrapped: bool = False
    """Whether it took leaving out folders inside the domains or classes."""


def find_root(path: Path, leave_out: Collection[Path] = ()) -> Path:
    """See through folders that only wrap the dataset, as those of an archive do."""
    skipped = {folder.resolve() for folder in leave_out}
    while True:
        skipped.add(path.resolve())
        folders = [path / name for name in entries(path)[0] if (path / name).resolve() not in skipped]
        if len(folders) > 1:
            folders = [folder for folder in folders if not _holds_only_documents(folder)]
        if len(folders) != 1 or not entries(folders[0])[0]:
            return path
        path = folders[0]


def _holds_only_documents(folder: Path) -> bool:
    """True of `docs` or `annotations`. An empty folder is more likely a domain whose images are missing."""
    found = False
    for _, files in walk(folder):
        if any(name.lower().endswith(IMAGE_LIKE) for name in files):
            return False
        found = found or bool(files)
    return found


def scan(root: Path, *, exact: bool, leave_out: Collection[Path] = ()) -> Listing:
    """List `root/domain/class/.../image`. Labels come from the class names of all domains together.

    Unless `exact`, this also reads `class/image` and train/val/test folders, and merges the spellings of a class.
    """
    folders, imageless = _survey(root, leave_out, TORCHVISION_EXTENSIONS if exact else EXTENSIONS)
    unwrapped = False
    if not exact:
        folders, unwrapped = without_splits_and_wrappers(folders)
    one_domain = not exact and _is_one_domain(root, folders)
    if one_domain:
        say(f"{root} is laid out as class/image, so it is one domain, called {ONLY_DOMAIN!r}")
        folders = [folder._replace(levels=(ONLY_DOMAIN, *folder.levels)) for folder in folders]
    listing = _number(root, _drop_unlabelled(root, folders), exact)
    splits = [name for name, (domain, split) in domains_and_splits(listing.classes).items() if split and not domain]
    if not (exact or listing.samples.split) and len(splits) > 1 and 2 * len(splits) >= len(listing.classes):
        raise UserError(f"The folders {first_few(splits)} in {root} are splits with no class folders. {_LAYOUTS}")
    _check_imageless(root, imageless, listing, one_domain)
    return replace(listing, unwrapped=unwrapped)


def _survey(
    root: Path, leave_out: Collection[Path], extensions: tuple[str, ...]
) -> tuple[list[Folder], dict[str, list[tuple[Parts, bool]]]]:
    """The folders with images; and for each top folder without any, its sub-folders and whether they hold files."""
    folders, unsupported = [], []
    others: dict[str, list[tuple[Parts, bool]]] = defaultdict(list)
    with progress("Listing images", None) as meter:
        for parts, files in walk(root, leave_out):
            unsupported += images_left_out(root.joinpath(*parts), files, extensions)
            if images := [name for name in files if name.lower().endswith(extensions)]:
                folders.append(Folder("/".join(parts), parts, images))
                meter.advance(len(images))
            elif parts:
                others[parts[0]].append((parts, bool(files)))
    warn_of_left_out(unsupported, extensions)
    if not folders:
        raise UserError(f"{root} holds no images ({', '.join(extensions)}). Check the path given to --from.")
    used = {folder.levels[0] for folder in folders if folder.levels}
    return folders, {name: found for name, found in others.items() if name not in used}


def _is_one_domain(root: Path, folders: list[Folder]) -> bool:
    direct: Counter[str] = Counter()
    nested: Counter[str] = Counter()
    for folder in folders:
        if folder.levels:
            (direct if len(folder.levels) == 1 else nested)[folder.levels[0]] += len(folder.images)
    if direct.keys() <= nested.keys() and nested.total() >= direct.total():
        return False
    if nested.keys() <= direct.keys() and (direct.total() > nested.total() or len(direct) > 2 * len(nested)):
        return True
    raise UserError(
        f"Cannot tell classes from domains in {root}: "
        f"{first_few([name for name in direct if name not in nested] or direct)} "
        f"hold images directly, as a class does, while {first_few(nested)} hold folders, as a domain does. {_LAYOUTS}"
    )


def _drop_unlabelled(root: Path, folders: list[Folder]) -> list[Folder]:
    labelled = [folder for folder in folders if len(folder.levels) > 1]
    if not labelled:
        raise UserError(f"The images in {root} are not in class folders. {_LAYOUTS}")
    if stray := [f"{f.path}/{name}".lstrip("/") for f in folders if len(f.levels) < 2 for name in f.images]:
        warn(f"Left out {counted(len(stray), 'unlabelled image')}, outside any class folder: {first_few(stray, 3)}")
    return labelled


def _number(root: Path, folders: list[Folder], exact: bool) -> Listing:
    domain_of = {folder.levels[0]: folder.levels[0] for folder in folders}
    class_of = {folder.levels[1]: folder.levels[1] for folder in folders}
    if not exact:
        domain_of = unify(((f.split, f.levels[0]) for f in folders), "domain")
        class_of = unify(((f"{f.split}/{f.levels[0]}", f.levels[1]) for f in folders), "class")
    domains, classes = sorted(set(domain_of.values())), sorted(set(class_of.values()))
    check_class_limit(len(classes), root)
    domain_index, class_index = ({name: i for i, name in enumerate(names)} for names in (domains, classes))
    keys = [(domain_index[domain_of[f.levels[0]]], class_index[class_of[f.levels[1]]]) for f in folders]
    if not exact and len(domains) > 1 and len(set(keys)) == len(classes):
        raise UserError(
            f"No two of the folders {first_few(domains)} in {root} have a class folder in common, so they cannot be "
            f"domains. Give each class the same name in every domain. {_LAYOUTS}"
        )
    spelt = str if exact else composed
    paths, labels, domain_numbers, splits = [], [], [], []
    ordered = sorted(zip(keys, folders, strict=True), key=lambda pair: (pair[0], pair[1].split, spelt(pair[1].path)))
    for (domain, label), folder in ordered:
        paths += [f"{folder.path}/{name}" for name in sorted(folder.images, key=spelt)]
        labels += [label] * len(folder.images)
        domain_numbers += [domain] * len(folder.images)
        splits += [folder.split] * len(folder.images)
    return Listing(classes, domains, Samples(paths, labels, domain_numbers, split=splits if splits[0] else None))


def _check_imageless(
    root: Path, imageless: dict[str, list[tuple[Parts, bool]]], listing: Listing, one_domain: bool
) -> None:
    classes = set(map(normalized, listing.classes))
    for name, found in imageless.items():
        has_files = any(files for _, files in found)
        has_classes = any(len(parts) == 2 and normalized(parts[1]) in classes for parts, _ in found)
        if not one_domain and (has_classes or not has_files):
            raise UserError(f"The domain folder {root / name} holds no images. Add its images, or move it away.")
    if imageless:
        warn(f"Left out {counted(len(imageless), 'folder')} without images: {first_few(imageless)}")
