"""Matching a user's captions to the images or classes of a dataset."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.core.progress import progress
from dgcli.dataset.captions import Entry, clean_caption, from_table, read_caption_file, read_lines
from dgcli.dataset.columns import Reading
from dgcli.dataset.image_names import ImageNames, without_extension
from dgcli.dataset.labels import normalized, tidy
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.sheets import read_sheets
from dgcli.dataset.tables import Sought, find_table


class _Names:
    """Finds the images or the class that a name in a caption file means."""

    def __init__(self, dataset: Dataset) -> None:
        self.images = ImageNames(dataset.samples.path).find
        self._classes = {normalized(name): label for label, name in enumerate(dataset.classes)}
        self._spelt = {name: label for label, name in enumerate(dataset.classes)}

    def label(self, name: str) -> int | None:
        return self._spelt.get(tidy(name), self._classes.get(normalized(name)))

    def knows(self, name: str) -> bool:
        return self.label(name) is not None or bool(self.images(name))


def with_captions(dataset: Dataset, captions: dict[int, list[str]]) -> Dataset:
    """Give the dataset these captions, by sample index, in place of any that it has."""
    lists: list[list[str]] = []
    positions = [-1] * len(dataset.samples)
    for index in sorted(index for index, texts in captions.items() if texts):
        positions[index] = len(lists)
        lists.append(captions[index])
    if not lists:
        return dataset
    if bare := [path for path, position in zip(dataset.samples.path, positions, strict=True) if position < 0]:
        warn(f"No caption for {counted(len(bare), 'image')} of {len(positions):,}: {first_few(bare, 3)}")
    return replace(dataset, captions=lists, samples=replace(dataset.samples, captions=positions))


def attach_texts(dataset: Dataset, captions: Path | None, class_texts: Path | None, reading: Reading) -> Dataset:
    """Apply --captions and --class-texts. Each is a file, or a folder of text files."""
    if not captions and not class_texts:
        return dataset
    names = _Names(dataset)
    if captions:
        entries, names_classes = read_caption_file(captions, names.knows, reading)
        if not names_classes and not _mostly_classes(entries, names):
            dataset = _per_image(dataset, entries, names, captions)
        elif class_texts:
            raise UserError(f"{captions} has a text per class, as --class-texts does. Give only one of them.")
        else:
            say(f"{captions} names classes, so it gives one text per class")
            dataset = _per_class(dataset, entries, names, captions)
    if class_texts:
        entries = read_caption_file(class_texts, names.knows, reading, prefer_classes=True).entries
        dataset = _per_class(dataset, entries, names, class_texts)
    return dataset


def attach_neighbours(dataset: Dataset, encoding: str | None) -> Dataset:
    """Take `photo.txt` or `photo.jpg.txt` beside `photo.jpg` as its captions, one on each line."""
    folders: dict[str, list[int]] = defaultdict(list)
    for index, path in enumerate(dataset.samples.path):
        folders[path.rpartition("/")[0]].append(index)
    captions = {}
    with progress("Looking for captions", len(dataset.samples)) as meter:
        for folder, indices in folders.items():
            texts = {file.name[:-4]: file for file in (dataset.root / folder).glob("*.[tT][xX][tT]")}
            for index in indices if texts else ():
                name = dataset.samples.path[index].rpartition("/")[2]
                if file := texts.get(name) or texts.get(without_extension(name)):
                    # Detection datasets keep rows of numbers in such files.
                    captions[index] = [line for line in read_lines(file, encoding) if re.search(r"[^\W\deE]", line)]
            meter.advance(len(indices))
    if found := sum(map(bool, captions.values())):
        say(f"Taking the text files beside {counted(found, 'image')} as captions")
    return with_captions(dataset, captions)


def attach_metadata(dataset: Dataset, files: list[Path], reading: Reading) -> Dataset:
    """Take the captions of Hugging Face's metadata files, whose paths start from their own folders."""
    names, entries = _Names(dataset), []
    for path in files:
        table = find_table(read_sheets(path, reading.encoding)[0], Sought("caption", reading))
        if table and not table.guessed:
            say(f"Taking captions from {path}")
            found = from_table(table, names.knows).entries
            entries += [entry._replace(name=f"{path.parent.resolve()}/{entry.name}") for entry in found]
        else:
            say(f"Taking no captions from {path}. If it has some, add --captions {path} --columns caption=COLUMN.")
    if not any(entry.texts and names.images(entry.name) for entry in entries):
        return dataset
    return _per_image(dataset, entries, names, files[0])


def _mostly_classes(entries: list[Entry], names: _Names) -> bool:
    classes = sum(names.label(entry.name) is not None for entry in entries)
    return classes > 0 and classes >= sum(bool(names.images(entry.name)) for entry in entries)


def _per_image(dataset: Dataset, entries: list[Entry], names: _Names, origin: Path) -> Dataset:
    samples = dataset.samples
    captions: dict[int, list[str]] = defaultdict(list)
    unknown: dict[str, bool] = {}
    shared: dict[str, bool] = {}
    for name, texts, _ in entries:
        found = names.images(name)
        if len({samples.label[i] for i in found}) > 1 or len({samples.domain[i] for i in found}) < len(found):
            raise UserError(
                f"{name!r} in {origin} could be any of {first_few([samples.path[index] for index in found], 3)}. "
                "Name each image by its path, with its folders."
            )
        if len(found) != 1:
            (shared if found else unknown)[name] = True
        for index in found:
            captions[index] += texts
    if not any(captions.values()):
        raise UserError(
            f"{origin} has no caption for any image or class of {dataset.name}: its texts are empty, or its names "
            "do not match. It names "
            f"{first_few([entry.name for entry in entries], 3) or 'nothing'}, "
            f"while the images have paths like {samples.path[0]}."
        )
    if unknown:
        warn(f"{origin} has {counted(len(unknown), 'name')} that no image matches: {first_few(unknown, 3)}")
    if shared:
        warn(
            f"Images in several domains match {first_few(shared, 3)}, and share the captions. "
            "To avoid that, add the domain."
        )
    return with_captions(dataset, captions)


def _per_class(dataset: Dataset, entries: list[Entry], names: _Names, origin: Path) -> Dataset:
    texts: list[dict[str, None]] = [{} for _ in dataset.classes]
    unknown = []
    for name, sentences, _ in entries:
        if (label := names.label(name)) is None:
            unknown.append(name)
        else:
            texts[label].update(dict.fromkeys(sentences))
    if missing := [name for name, sentences in zip(dataset.classes, texts, strict=True) if not sentences]:
        others = f" It names {first_few(unknown, 3)}, which match no class." if unknown else ""
        raise UserError(
            f"{origin} has no text for {counted(len(missing), 'class')}: {first_few(missing)}.{others} "
            "Add one for each."
        )
    if unknown:
        warn(f"{origin} has {counted(len(unknown), 'name')} that no class matches: {first_few(unknown, 3)}")
    return replace(
        dataset, class_texts=[clean_caption(" ".join(text), f"A class's text in {origin}") for text in texts]
    )
