"""Drawing every demo bird in every style. The same birds come out each time."""

from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from builders.cub.birds import DOMAINS, Bird, BirdList, deal_into_groups
from builders.cub.sheet import write_sheet
from builders.demo.figure import draw_parts
from builders.demo.species import SPECIES, describe, random_plumage
from builders.demo.styles import STYLES, colour_in
from builders.options import Options
from dgcli.core.files import remove_partials, replacing
from dgcli.core.log import say
from dgcli.core.progress import progress
from dgcli.dataset.manifest import Dataset

TRAINING_BIRDS = 45
TEST_BIRDS = 15
"""Of each species."""


def draw_bird(species: str, number: int) -> tuple[dict[str, Image.Image], tuple[str, ...]]:
    """One bird's picture in each domain, and its captions."""
    random = Random(f"{species} {number}")
    rng = np.random.default_rng(random.getrandbits(64))
    plumage = random_plumage(SPECIES[species], random)
    figure = colour_in(draw_parts(plumage, random), plumage, rng)
    pictures = {
        domain: Image.fromarray(STYLES[domain](figure, rng).clip(0, 255).astype(np.uint8)) for domain in DOMAINS
    }
    return pictures, describe(plumage, random)


def build(kind: str, options: Options, folder: Path) -> Dataset:
    count, root = TRAINING_BIRDS + TEST_BIRDS, folder / "drawn"
    say(f"Drawing {count} birds of each of {len(SPECIES)} species in four styles. Pictures and captions are generated.")
    training: list[Bird] = []
    test: list[Bird] = []
    with progress("Drawing", count * len(SPECIES)) as meter:
        for label, species in enumerate(SPECIES):
            for domain in DOMAINS:
                remove_partials(root / domain / species)
            for number in range(count):
                name = f"{species}/{number:03}.jpg"
                pictures, captions = draw_bird(species, number)
                for domain, picture in pictures.items():
                    with replacing(root / domain / name, durable=False) as scratch:
                        picture.save(scratch, "JPEG", quality=95, subsampling=0)
                (training if number < TRAINING_BIRDS else test).append(Bird(name, label, "test", captions))
                meter.advance()
    bird_list = BirdList(list(SPECIES), deal_into_groups(training) + test)
    dataset = bird_list.as_dataset(kind, options.name, folder, root)
    write_sheet(dataset)
    return replace(dataset, variant="generated", provenance={"generated": True})
