"""Styling photos of CUB's commonest size, beside the same networks in a plain float32 loop on all cores."""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.rows import Row
from benchmarks.timing import DEVICE
from builders.styles import weights
from builders.styles.models import LABELS, Style
from builders.styles.strokes.painter import Painter
from builders.styles.stylist import Stylist
from dgcli.core.devices import one_core_per_call
from dgcli.core.process import usable_cores
from dgcli.core.threads import in_threads
from tests.support import birds
from tests.support.needs import ROOT


def weight_files(scratch):
    """The published weights where they are at hand, and random ones for the rest."""
    wanted = [file for model in LABELS for file in Style(model).needs()]
    files = weights.find_files(birds.write_weights(Path(scratch, "weights")), wanted)
    return files | weights.find_files(ROOT.parent / "shared/weights", wanted)


def networks():
    with tempfile.TemporaryDirectory() as scratch:
        files = weight_files(scratch)
        return {model: Style(model).load(files) for model in LABELS}


@torch.no_grad()
def plain_loop(network, photos, device):
    for photo in photos:
        levels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None].contiguous().to(device).float()
        Image.fromarray(network(levels)[0].clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy())


def as_prepare_does(stylist, photos):
    batches = stylist.batches(dict(enumerate(photo.size for photo in photos)))
    with one_core_per_call():
        list(in_threads(lambda batch: stylist([photos[index] for index in batch]), batches, stylist.threads))


def seconds_each(work, photos):
    work(photos[: len(photos) // 2])  # kernels are chosen at the first call
    start = time.perf_counter()
    work(photos)
    return (time.perf_counter() - start) / len(photos)


def compare(model, network, device, photos):
    plain, stylist = copy.deepcopy(network).to(device), Stylist(network, device)
    baseline = seconds_each(lambda some: plain_loop(plain, some, device), photos)
    ours = seconds_each(lambda some: as_prepare_does(stylist, some), photos)
    work = f"Styling a {photos[0].width}×{photos[0].height} photo: {LABELS[model]}, {device}, {stylist.precision}"
    target = "1.5×" if device.type == "cpu" else "batched"
    return Row(work, f"{1000 * ours:.0f} ms", f"{1000 * baseline:.0f} ms", f"{baseline / ours:.1f}×", target)


def strokes(device, photos):
    painter = Painter(device)
    ours = seconds_each(lambda some: as_prepare_does(painter, some), photos)
    alone = Painter(device, batch_size=1)
    baseline = seconds_each(lambda some: [alone([photo]) for photo in some], photos[:2])
    work = f"Painting a {photos[0].width}×{photos[0].height} photo with strokes, {device}; baseline one at a time"
    target = "4 s on two cores" if device.type == "cpu" else "batched"
    return Row(work, f"{ours:.2f} s", f"{baseline:.2f} s", f"{baseline / ours:.1f}×", target)


def measure(size=(496, 368)):
    """The sides are multiples of 16, so that the plain loop needs no padding."""
    device = torch.device(DEVICE)
    photos = [birds.picture(seed, size) for seed in range(60 if DEVICE == "cuda" else 2 * usable_cores())]
    threads = torch.get_num_threads()
    torch.set_num_threads(usable_cores())
    try:
        yield strokes(device, photos)
        for model, network in networks().items():
            yield compare(model, network, device, photos)
    finally:
        torch.set_num_threads(threads)
