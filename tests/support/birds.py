"""Miniature CUB downloads in their real layouts, and style files in the publishers' formats with random weights."""

import json
import shutil
import tarfile

import numpy as np
from PIL import Image

from builders.cub.birds import DOMAINS, SPLITS
from builders.styles import weights

CLASSES = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "003.Sooty_Albatross"]


def picture(seed, size=(44, 36)):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content, encoding="utf-8", newline="")
    return path


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    return archive


def names(per_class=4):
    """Not in sorted order, like CUB's own list."""
    return [f"{name}/{name[4:]}_{number}.jpg" for name in CLASSES for number in reversed(range(per_class))]


def write_cub(folder):
    """Three classes of three training photos and one test photo. One is greyscale, and one file is not listed."""
    root, listed = folder / "CUB_200_2011", dict(enumerate(names(), 1))
    for number, name in listed.items():
        image = picture(number, (44, 36) if number % 2 else (35, 50))
        write(root / "images" / name, image.convert("L") if number == 2 else image)
    write(root / "images" / CLASSES[0] / "stray_rgb.jpg", picture(0))
    lists = {
        "images": listed,
        "classes": dict(enumerate(CLASSES, 1)),
        "image_class_labels": {number: int(name[:3]) for number, name in listed.items()},
        "train_test_split": {number: int(not name.endswith("_0.jpg")) for number, name in listed.items()},
    }
    for stem, rows in lists.items():
        write(root / f"{stem}.txt", "".join(f"{number} {value}\n" for number, value in rows.items()))
    return root


def captions_of(name):
    return [f"the bird in {name} is brown.", f"the bird in {name} has a long bill."]


def write_captions(folder):
    for name in names():
        write((folder / "text_c10" / name).with_suffix(".txt"), "\n".join(captions_of(name)) + "\n")
        write((folder / "word_c10" / name).with_suffix(".t7"), "another format")
    return folder


def write_release(folder, classes=CLASSES, per_class=7, size=(44, 36)):
    root = folder / "CUB-DG"
    files = [(label, f"{name}/bird_{n}.jpg") for label, name in enumerate(classes, 1) for n in range(per_class)]
    for position, domain in enumerate(DOMAINS):
        for number, (_, name) in enumerate(files):
            write(root / domain / name, picture([position, number], size))
    described = {
        "images": [{"id": number, "file_name": name, "label": label} for number, (label, name) in enumerate(files)],
        "annotations": [
            {"id": 2 * number + line, "image_id": number, "caption": caption}
            for number, (_, name) in enumerate(files)
            for line, caption in enumerate(captions_of(name))
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes, 1)],
    }
    write(root / "descriptions.json", json.dumps(described))
    splits = {split: list(range(start, len(files), len(SPLITS))) for start, split in enumerate(SPLITS)}
    write(root / "split.json", json.dumps(splits))
    return root


def golden_cyclegan_weights():
    import torch

    from builders.styles.cyclegan import CycleGan

    random = np.random.RandomState(0)
    return {
        key: torch.from_numpy((random.standard_normal(value.shape) * 0.02).astype(np.float32))
        for key, value in sorted(CycleGan().state_dict().items())
    }


def write_monet(path):
    """As published: the format from before zip files, with statistics that the network must not use."""
    import torch

    stale = {"model.2.running_mean": torch.full((64,), 9.0), "model.10.conv_block.6.running_var": torch.ones(256)}
    torch.save({**golden_cyclegan_weights(), **stale}, path, _use_new_zipfile_serialization=False)
    return path


def write_weights(folder):
    import torch

    from builders.styles import wct

    folder.mkdir(parents=True)
    torch.manual_seed(0)
    for make, files in ((wct.encoder, weights.WCT_ENCODERS), (wct.decoder, weights.WCT_DECODERS)):
        for level, file in zip(wct.LEVELS, files, strict=True):
            state = make(level).state_dict()
            for key, value in state.items():
                if key.endswith("weight"):
                    torch.nn.init.kaiming_normal_(value)
            torch.save({"epoch": 20, "model": state}, folder / file.source.name, _use_new_zipfile_serialization=False)
    np.random.default_rng(0).normal(0, 0.03, 1_467_075).astype("<f4").tofile(folder / weights.WHITEBOX.source.name)
    write_monet(folder / weights.MONET.source.name)
    picture(100, (1100, 1000)).save(folder / weights.HOMER.source.name, compress_level=1)
    return folder


def copy_of(folder, destination):
    return shutil.copytree(folder, destination, copy_function=shutil.copyfile)
