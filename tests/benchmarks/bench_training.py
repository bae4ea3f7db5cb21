"""Whole ERM runs, loading and evaluation included, beside the plain loop.

A run is shortened, and its dataset with it, so that it scores as many images per training image as a full PACS run.
"""

import subprocess
import sys
import time

import timm  # noqa: F401 (like the baseline's imports, it stays outside the timing)
import torch

from dgcli.core.devices import fastest_precision
from dgcli.training.train import train
from tests.benchmarks import baseline
from tests.benchmarks.pacs_like import pacs_like
from tests.benchmarks.rows import Row
from tests.benchmarks.timing import DEVICES, step_seconds, untrained

SCORED_PER_STEP = 18 * 9991 / 5001


def compare(architecture, steps, device):
    dataset, images = pacs_like(int(SCORED_PER_STEP * steps / 2)), 96 * steps
    arguments = map(str, (dataset.root, architecture, steps, steps, device))
    plain = float(
        subprocess.run([sys.executable, baseline.__file__, *arguments], check=True, capture_output=True).stdout
    )
    fastest = fastest_precision(torch.device(device))
    for precision in dict.fromkeys([fastest, "float32"] if device == "cpu" else [fastest]):
        request = untrained("erm", dataset, architecture, device, steps=steps, eval_every=steps, precision=precision)
        started = time.perf_counter()
        train(request, device=device)
        ours = time.perf_counter() - started
        work = f"ERM run, {architecture}, {steps} steps, {device}, {precision}"
        rates = (f"{images / taken:.1f} images/s" for taken in (ours, plain))
        yield Row(work, *rates, f"{plain / ours:.1f}×", "1.8×" if device == "cpu" else "5×")
        if device == "cuda":
            resident = 96 / step_seconds(request, dataset, device)
            share = f"{images / ours / resident:.0%}"
            yield Row(
                f"{work}, beside a batch on the GPU",
                f"{images / ours:.0f} images/s",
                f"{resident:.0f} images/s",
                share,
                "85%",
            )


def measure():
    yield from compare("resnet18", 8, "cpu")
    if "cuda" in DEVICES:
        yield from compare("resnet18", 600, "cuda")
        yield from compare("resnet50", 400, "cuda")
