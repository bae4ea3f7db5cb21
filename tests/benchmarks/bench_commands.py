"""How soon the command answers, and what a frozen run costs inside a sweep."""

import itertools
import subprocess
import sys

from builders.base.hardware import one_core_per_call
from builders.base.places import data_dir
from builders.options import Options
from builders.prepare import prepare
from dgcli.runs.request import Request
from dgcli.training.train import train
from tests.benchmarks.many_files import make_tree
from tests.benchmarks.rows import Row
from tests.benchmarks.timing import seconds
from tests.support.cli import command_line


def process(command):
    return lambda: subprocess.run(command, check=True, capture_output=True)


def measure():
    ours, bare = (
        seconds(process(command_line("--help")), 7),
        seconds(process([sys.executable, "-c", "import torch"]), 1),
    )
    yield Row("`dgcli --help`", f"{ours:.2f} s", f"`import torch`: {bare:.2f} s", f"{ours / bare:.2f}×", "under 0.4 s")

    # As many images as PACS and as many features as DINOv2-small, from a network that is quick to run.
    prepare("folder", Options(source=make_tree(data_dir().parent / "images", 10_000), name="many"))
    backbone, trials = "vit_small_patch16_224", itertools.count()
    flags = (
        "--preset",
        "laptop",
        "--backbone",
        backbone,
        "--image-size",
        16,
        "--set",
        "pretrained=false",
        "--device",
        "cpu",
    )

    def as_a_worker_does(algo):
        options = {"backbone": backbone, "image_size": 16, "trial": next(trials), "overrides": {"pretrained": False}}
        train(Request(algo, preset="laptop", **options), device="cpu")

    for algo in ("erm", "ridg"):
        with one_core_per_call():
            ours = seconds(lambda algo=algo: as_a_worker_does(algo), 2)
        alone = seconds(
            lambda algo=algo: process(command_line("train", "--algo", algo, "--trial", next(trials), *flags))(), 1
        )
        work = f"Frozen {algo.upper()} run, 1,000 steps, in a one-core sweep worker"
        yield Row(work, f"{ours:.1f} s", f"own process: {alone:.1f} s", f"{alone / ours:.1f}×", "under 4 s")
