"""Reads classes, domains and splits from a folder's layout, in DomainBed's file order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from builders.index.layout import Folder, simplify_layout
from builders.index.masks import find_masks
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.core.progress import progress
from dgcli.core.shell import quote
from dgcli.dataset.labels import (
    ONLY_DOMAIN,
    check_class_limit,
    composed,
    domains_and_splits,
    is_filler,
    normalized,
    placeholder_classes,
    split_of_path,
    unify,
)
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

_LAYOUT_ADVICE = (
    "Arrange the images as domain/class/image or class/image, or give --from a table of path, label and domain."
)

# For each top folder that has no images: the folders from it down, and whether each holds any file.
_Imageless = dict[str, list[tuple[Parts, bool]]]

FindLabels = Callable[[list[str], set[str], Collection[str]], dict[str, str]]
"""Given all the images' paths, those outside any class folder, and the classes, returns a class for some of those."""


@dataclass(frozen=True)
class Listing:
    """The classes, domains and images that a folder or a table gives."""

    classes: list[str]
    domains: list[str]
    samples: Samples
    had_wrappers: bool = False
    """Whether wrapper folders inside the domains or classes had to be skipped."""


def find_root(path: Path, leave_out: Collection[Path] = ()) -> Path:
    """Descends through folders that only wrap the dataset, as an archive's top folder does, and returns the last."""
    skipped = {folder.resolve() for folder in leave_out}
    while True:
        skipped.add(path.resolve())  # so that a link back up is not followed
        names, _ = entries(path)
        folders = [path / name for name in names if (path / name).resolve() not in skipped]
        if len(folders) > 1:
            folders = [folder for folder in folders if not _holds_only_documents(folder)]
        if len(folders) != 1:
            return path
        subfolders, _ = entries(folders[0])
        if not subfolders:
            return path
        path = folders[0]


def _holds_only_documents(folder: Path) -> bool:
    """Detects folders like `docs` or `annotations`. An empty one is more likely a domain whose images are missing."""
    has_files = False
    for _, files in walk(folder):
        if any(name.lower().endswith(IMAGE_LIKE) for name in files):
            return False
        if files:
            has_files = True
    return has_files


def scan(
    root: Path,
    *,
    exact: bool,
    leave_out: Collection[Path] = (),
    literal: Collection[str] = (),
    find_labels: FindLabels | None = None,
) -> Listing:
    """Lists the images in `root/domain/class/.../image`. Labels come from the class names of all domains together.

    Args:
        root: The folder above the domains.
        exact: Reads only that layout, and only the file types that DomainBed reads. Otherwise `class/image` and
            train/val/test folders are read too, and the spellings of a class are merged.
        leave_out: Folders to skip.
        literal: Names like `no_label` that are real classes.
        find_labels: Labels the images of a split that has no class folders.
    """
    folders, imageless = _list_folders(root, leave_out, TORCHVISION_EXTENSIONS if exact else EXTENSIONS)
    had_wrappers = False
    one_domain = False
    if not exact:
        folders, had_wrappers = simplify_layout(_drop_masks(folders))
        one_domain = _is_one_domain(root, folders)
    if one_domain:
        say(f"Reading {root} as class/image, with no folders for domains")
        folders = [folder._replace(levels=(ONLY_DOMAIN, *folder.levels)) for folder in folders]
    if not exact:
        folders = _unlabel_placeholder_classes(folders, literal)
    if find_labels:
        folders = _label_flat_splits(folders, find_labels)
    listing = _build_listing(root, _drop_unlabelled(root, folders), exact)
    if not exact and not listing.samples.split:
        _check_classes_are_not_splits(root, listing.classes)
    if not one_domain:
        _check_no_empty_domain(root, imageless, listing.classes)
    if imageless:
        warn(f"Left out {counted(len(imageless), 'folder')} without images: {first_few(imageless)}")
    return replace(listing, had_wrappers=had_wrappers)


def _list_folders(
    root: Path, leave_out: Collection[Path], extensions: tuple[str, ...]
) -> tuple[list[Folder], _Imageless]:
    """Returns the folders that hold images, and the top folders that have none anywhere below."""
    folders = []
    unsupported = []
    imageless: _Imageless = defaultdict(list)
    with progress("Listing images", None) as meter:
        for parts, files in walk(root, leave_out):
            unsupported += images_left_out(root.joinpath(*parts), files, extensions)
            images = [name for name in files if name.lower().endswith(extensions)]
            if images:
                folders.append(Folder(path="/".join(parts), levels=parts, images=images))
                meter.advance(len(images))
            elif parts:
                imageless[parts[0]].append((parts, bool(files)))
    warn_of_left_out(unsupported, extensions)
    if not folders:
        raise UserError(f"{root} holds no images ({', '.join(extensions)}). Check the path given to --from.")
    for folder in folders:
        if folder.levels:
            imageless.pop(folder.levels[0], None)
    return folders, imageless


def _paths(folder: Folder) -> list[str]:
    return [f"{folder.path}/{name}".lstrip("/") for name in folder.images]


def _drop_masks(folders: list[Folder]) -> list[Folder]:
    masks = find_masks(path for folder in folders for path in _paths(folder))
    if not masks:
        return folders
    warn(f"Left out {counted(len(masks), 'segmentation mask')}: {first_few(sorted(masks), 3)}")
    kept = []
    for folder in folders:
        images = [name for name, path in zip(folder.images, _paths(folder), strict=True) if path not in masks]
        if images:
            kept.append(folder._replace(images=images))
    # Once `masks` is gone, `images` beside it only wraps the dataset.
    tops = {folder.path.partition("/")[0] for folder in kept}
    if len(tops) == 1 and is_filler(tops.pop()):
        return [folder.without_level(0) for folder in kept]
    return kept


def _unlabel_placeholder_classes(folders: list[Folder], literal: Collection[str]) -> list[Folder]:
    classes = {folder.levels[1] for folder in folders if len(folder.levels) > 1}
    placeholders = placeholder_classes(classes).difference(literal)
    if placeholders:
        name = min(placeholders)
        say(f"Taking the images in {name} as unlabelled. If that is a real class, add --literal {quote(name)}.")
    return [
        folder._replace(levels=()) if placeholders.intersection(folder.levels[1:2]) else folder for folder in folders
    ]


def _label_flat_splits(folders: list[Folder], find_labels: FindLabels) -> list[Folder]:
    """Sorts the images of a split without class folders into the other splits' classes."""
    labelled = [folder for folder in folders if len(folder.levels) > 1]
    domains = {folder.levels[0] for folder in labelled}
    flat = {}  # the domain of each folder that can be labelled
    for folder in folders:
        candidates = domains if len(domains) == 1 else domains.intersection(folder.path.split("/"))
        if len(folder.levels) < 2 and len(candidates) == 1 and split_of_path(f"{folder.path}/"):
            flat[folder.path] = min(candidates)
    classes = {folder.levels[1] for folder in labelled}
    if not flat or len(classes) < 2 or not labelled[0].split:
        return folders

    paths = [path for folder in folders for path in _paths(folder)]
    labels = find_labels(paths, {path for path in paths if path.rpartition("/")[0] in flat}, classes)
    result = [folder for folder in folders if folder.path not in flat]
    for folder in folders:
        if folder.path in flat:
            images_by_levels = defaultdict(list)
            for name, path in zip(folder.images, _paths(folder), strict=True):
                images_by_levels[(flat[folder.path], labels[path]) if path in labels else ()].append(name)
            split = split_of_path(f"{folder.path}/")
            result += [Folder(folder.path, levels, images, split) for levels, images in images_by_levels.items()]
    return result


def _is_one_domain(root: Path, folders: list[Folder]) -> bool:
    """Returns whether the top folders are classes rather than domains, and refuses a mixture."""
    direct: Counter[str] = Counter()  # the images directly in each top folder
    nested: Counter[str] = Counter()  # the images further down
    for folder in folders:
        if len(folder.levels) == 1:
            direct[folder.levels[0]] += len(folder.images)
        elif folder.levels:
            nested[folder.levels[0]] += len(folder.images)
    if direct.keys() <= nested.keys() and nested.total() >= direct.total():
        return False
    if nested.keys() <= direct.keys() and (direct.total() > nested.total() or len(direct) > 2 * len(nested)):
        return True
    only_direct = [name for name in direct if name not in nested]
    raise UserError(
        f"Cannot tell classes from domains in {root}: {first_few(only_direct or direct)} hold images directly, as a "
        f"class does, while {first_few(nested)} hold folders, as a domain does. {_LAYOUT_ADVICE}"
    )


def _drop_unlabelled(root: Path, folders: list[Folder]) -> list[Folder]:
    labelled = []
    unlabelled: list[str] = []
    for folder in folders:
        if len(folder.levels) > 1:
            labelled.append(folder)
        else:
            unlabelled += _paths(folder)
    if not labelled:
        raise UserError(f"The images in {root} are not in class folders. {_LAYOUT_ADVICE}")
    if unlabelled:
        count = counted(len(unlabelled), "unlabelled image")
        warn(f"Left out {count}, outside any class folder: {first_few(unlabelled, 3)}")
    return labelled


def _build_listing(root: Path, folders: list[Folder], exact: bool) -> Listing:
    """Numbers the domains and classes, and sorts the images by domain, class, split and path."""
    if exact:
        domain_of = {folder.levels[0]: folder.levels[0] for folder in folders}
        class_of = {folder.levels[1]: folder.levels[1] for folder in folders}
    else:
        domain_of = unify(((folder.split, folder.levels[0]) for folder in folders), "domain")
        class_of = unify(((f"{folder.split}/{folder.levels[0]}", folder.levels[1]) for folder in folders), "class")
    domains, domain_index = number_names(domain_of)
    classes, class_index = number_names(class_of)
    check_class_limit(len(classes), root)

    def domain_and_label(folder: Folder) -> tuple[int, int]:
        return domain_index[folder.levels[0]], class_index[folder.levels[1]]

    each_class_in_one_domain = len(set(map(domain_and_label, folders))) == len(classes)
    if not exact and len(domains) > 1 and each_class_in_one_domain:
        raise UserError(
            f"No two of the folders {first_few(domains)} in {root} have a class folder in common, so they cannot be "
            f"domains. Give each class the same name in every domain. {_LAYOUT_ADVICE}"
        )

    name_key = str if exact else composed  # so that the order does not depend on how a system stores accents
    samples = Samples(path=[], label=[], domain=[])
    splits: list[str] = []
    for folder in sorted(folders, key=lambda folder: (domain_and_label(folder), folder.split, name_key(folder.path))):
        domain, label = domain_and_label(folder)
        count = len(folder.images)
        samples.path.extend([f"{folder.path}/{name}" for name in sorted(folder.images, key=name_key)])
        samples.label.extend([label] * count)
        samples.domain.extend([domain] * count)
        splits.extend([folder.split] * count)
    return Listing(classes, domains, replace(samples, split=splits if splits[0] else None))


def number_names(name_of: dict[str, str]) -> tuple[list[str], dict[str, int]]:
    """Given the name for each spelling, returns the sorted names, and each spelling's index among them."""
    names = sorted(set(name_of.values()))
    index_of = {name: index for index, name in enumerate(names)}
    return names, {spelling: index_of[name] for spelling, name in name_of.items()}


def _check_classes_are_not_splits(root: Path, classes: list[str]) -> None:
    splits = [name for name, (domain, split) in domains_and_splits(classes).items() if split and not domain]
    if len(splits) > 1 and 2 * len(splits) >= len(classes):
        raise UserError(f"The folders {first_few(splits)} in {root} are splits with no class folders. {_LAYOUT_ADVICE}")


def _check_no_empty_domain(root: Path, imageless: _Imageless, classes: list[str]) -> None:
    """Refuses a top folder without images if it looks like a domain: it has class folders, or no files at all."""
    class_names = set(map(normalized, classes))
    for name, subfolders in imageless.items():
        has_files = any(holds_files for _, holds_files in subfolders)
        has_classes = any(len(parts) == 2 and normalized(parts[1]) in class_names for parts, _ in subfolders)
        if has_classes or not has_files:
            raise UserError(f"The domain folder {root / name} holds no images. Add its images, or move it away.")
