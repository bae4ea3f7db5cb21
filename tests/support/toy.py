"""A task small enough to learn in a second: the class is a colour, and the domain a background."""

from pathlib import Path

import numpy as np
from PIL import Image

from builders.options import Options
from builders.prepare import prepare

COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 60), "red": (220, 40, 40)}
BACKGROUNDS = {"dark": 60, "dim": 100, "light": 170, "mid": 135}

FINE_TUNE = ("--preset", "demo", "--image-size", 24, "--batch-size", 6, "--set", "precision=float32")
FROZEN = ("--preset", "demo", "--frozen", "--image-size", 24, "--batch-size", 6, "--set", "precision=float32")


def toy_folder(folder, *, per_class=10, captions=False, domains=4, seed=0):
    rng = np.random.default_rng(seed)
    for domain, grey in list(BACKGROUNDS.items())[:domains]:
        for name, colour in COLOURS.items():
            (folder / domain / name).mkdir(parents=True, exist_ok=True)
            for number in range(per_class):
                pixels = rng.normal(grey, 12, (32, 32, 3))
                top, left = rng.integers(4, 12, 2)
                pixels[top : top + 16, left : left + 16] = colour + rng.normal(0, 12, (16, 16, 3))
                file = folder / domain / name / f"{number:02}.png"
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
                if captions:
                    text = f"This picture shows a {name} square on grey.\nThere is one {name} box in the middle here.\n"
                    file.with_suffix(".txt").write_text(text, encoding="utf-8")
    return folder


def toy_dataset(name="toy", *, captions=False, **options):
    folder = toy_folder(Path(f"{name}-images").absolute(), captions=captions, **options)
    return prepare("folder", Options(source=folder, name=name, captions=folder if captions else None))


def drawn_dataset(draw, counts, name="drawn", domains=("a", "b", "c")):
    """Prepares `counts[label]` images in each domain, from `draw(rng, label, domain)`: 32 x 32 x 3 values to 255."""
    rng = np.random.default_rng(0)
    for domain in domains:
        for label, count in counts.items():
            folder = Path(f"{name}-images", domain, label)
            folder.mkdir(parents=True)
            for number in range(count):
                pixels = draw(rng, label, domain) + rng.normal(0, 8, (32, 32, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number:03}.png")
    return prepare("folder", Options(source=Path(f"{name}-images").absolute(), name=name))
