"""Features and styling beside release 0.1.0, which is taken from the git history. Each runs in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from builders.styles.models import LABELS
from dgcli.core.paths import data_dir
from dgcli.core.process import usable_cores
from dgcli.data.loader import ImageInputs
from dgcli.data.transforms import Preprocessing
from dgcli.models.backbones import load_backbone
from dgcli.runs.datasets import open_dataset
from tests.benchmarks.bench_styling import weight_files
from tests.benchmarks.pacs_like import pacs_like
from tests.benchmarks.rows import Row
from tests.support import birds
from tests.support.needs import ROOT

RELEASE = "43437b6"
PIECES = {"hf:facebook/dinov2-small": 4, "hf:google/siglip2-base-patch16-224": 2, "hf:facebook/dinov2-base": 2}
"""How many of the release's batches of 32 each core gets, beyond the first."""


def python(tree, *arguments):
    scratch = data_dir().parent
    environment = os.environ | {"PYTHONPATH": str(tree), "DGCLI_CACHE": str(scratch / f"cache-{tree.name}")}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def side_by_side(release, *arguments):
    """Today's comes last, and leaves its output."""
    script = Path(__file__).with_name("either_version.py")
    before, now = (json.loads(python(tree, script, *arguments)) for tree in (release, ROOT))
    return now, before


def row(work, now, before, target):
    ratios = f"{before['clock'] / now['clock']:.2f}× ({before['processor'] / now['processor']:.2f}× by processor time)"
    return Row(work, f"{1000 * now['clock']:.1f} ms", f"{1000 * before['clock']:.1f} ms", ratios, target)


def prepare_images(release, pieces):
    counts = {"first": 2, "few": 32 * usable_cores(), "many": 32 * usable_cores() * (1 + pieces)}
    source, root = pacs_like(sum(counts.values())), data_dir().parent / "images"
    order = iter(np.random.default_rng(0).permutation(len(source.samples)))
    for domain, count in counts.items():
        for number in range(count):
            file, folder = source.image_path(next(order)), root / domain / f"class{number % 2}"
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / f"{number}{file.suffix}")
    shutil.rmtree(source.root)
    shutil.rmtree(data_dir())
    python(release, "-m", "dgcli", "prepare", "folder", "--from", root)
    return root


def lowest_cosine(name, stored, count=32):
    dataset, backbone = open_dataset(None), load_backbone(name, 224)
    preprocessing = Preprocessing(224, "domainbed", backbone.spec.mean, backbone.spec.std)
    images = ImageInputs(dataset.image_path, dataset.decoding, preprocessing, torch.device("cpu"))
    with np.load(stored) as found, torch.no_grad():
        exact = backbone(images.load(found["rows"][:count]))
        return float(torch.cosine_similarity(exact, torch.from_numpy(found["features"][:count])).min())


def styling_rows(release, folder):
    files = weight_files(folder.with_name("random"))
    folder.mkdir()
    for published, file in files.items():
        shutil.copyfile(file, folder / published.source.name)
    for number in range(2 * usable_cores()):
        birds.picture(number, (500, 375)).save(folder / f"photo{number}.png")
    pairs = [side_by_side(release, "styling", model, folder) for model in LABELS]
    for label, pair in zip(LABELS.values(), pairs, strict=True):
        yield row(f"Styling a 500×375 photo: {label}", *pair, "")
    sums = ({key: sum(times[key] for times in side) for key in side[0]} for side in zip(*pairs, strict=True))
    yield row("Styling it in all three ways", *sums, "1.5×")


def measure():
    scratch = data_dir().parent
    subprocess.run(["git", "-C", ROOT, "archive", "-o", scratch / "release.tar", RELEASE], check=True)
    shutil.unpack_archive(scratch / "release.tar", release := scratch / "release", filter="data")
    yield from styling_rows(release, scratch / "styling")
    for name, pieces in PIECES.items():
        images = prepare_images(release, pieces)
        now, before = side_by_side(release, "features", name, scratch / "features.npz")
        found = f"lowest cosine {lowest_cosine(name, scratch / 'features.npz'):.4f}, {now['peak'] / 1e9:.1f} GB"
        yield row(f"Features of an image: {name}; {found}", now, before, "2×, 0.999, under 4 GB")
        shutil.rmtree(images)
