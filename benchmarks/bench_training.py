"""Whole ERM runs, loading and evaluation included, beside the plain loop.

A run is shortened, and its dataset with it, so that it scores as many images per training image as a full PACS run.
"""

from functools import partial

import torch

from benchmarks.pacs_like import pacs_like
from benchmarks.rows import Row
from benchmarks.timing import DEVICE, seconds, step_seconds, untrained
from dgcli.config.resolve import resolve
from dgcli.core.devices import fastest_precision
from dgcli.doctor.speed import IMAGES_PER_STEP, plain_seconds, run_seconds
from dgcli.training.trainer import Trainer


def compare(architecture, steps, device):
    dataset, images = pacs_like(int(IMAGES_PER_STEP * steps)), 96 * steps
    plain = plain_seconds(dataset, architecture, device, steps, 224, 32)
    fastest = fastest_precision(torch.device(device))
    for precision in dict.fromkeys([fastest, "float32"] if device == "cpu" else [fastest]):
        request = untrained("erm", dataset, architecture, device, steps=steps, eval_every=steps, precision=precision)
        ours = run_seconds(request, device).run
        work = f"ERM run, {architecture}, {steps} steps, {device}, {precision}"
        rates = (f"{images / taken:.1f} images/s" for taken in (ours, plain))
        yield Row(work, *rates, f"{plain / ours:.1f}×", "3×" if device == "cpu" else "5×")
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


def augmentation(device):
    """Loading and augmenting a batch with all that `auto` may choose, beside DomainBed's augmentation."""
    dataset = pacs_like(192)
    rates = []
    for augment in ("flip+rotate+zoom+light+stain+blur+noise", "default"):
        request = untrained("erm", dataset, "tiny-cnn", device, augment=augment)
        batches = Trainer(resolve(request, dataset), torch.device(device)).batches
        rates.append(batches.size / seconds(partial(batches.at, 0), repeats=5))
    shown = (f"{rate:,.0f} images/s" for rate in rates)
    return Row(f"Targeted augmentation, 224 px, {device}", *shown, f"{rates[0] / rates[1]:.1f}×", "1×")


def measure():
    if DEVICE == "cuda":
        yield from compare("resnet50", 400, "cuda")
    else:
        yield from compare("resnet18", 8, "cpu")
    yield augmentation(DEVICE)
