"""Peak memory and time of a `gvrt-paper` step against the micro-batch size. Each row is a process of its own."""

import json
import resource
import subprocess
import sys
import time

import numpy as np
import torch

from benchmarks.rows import Row
from dgcli.algorithms.base import Batch
from dgcli.algorithms.draws import Draws
from dgcli.algorithms.learner import Learner
from dgcli.algorithms.sources import Sources
from dgcli.config.request import Request
from dgcli.core import devices
from dgcli.core.process import keep_freed_memory
from dgcli.models.backbones import load_backbone
from dgcli.models.network import Architecture, Network
from tests.support.learners import listed_dataset, resolve_for_gpu

FULL, HALF = 96, 48


def step(images, micro_batch_size, steps):
    """RIDG, as in the four commands, on random weights and pixels. Gives the last step's time and the peak bytes."""
    keep_freed_memory()
    device, dataset = devices.choose_device("auto"), listed_dataset([range(200)] * 4)
    config = resolve_for_gpu(Request("ridg", preset="gvrt-paper"), dataset)
    size = config.image_size
    network = Network(load_backbone(config.backbone, size, pretrained=False), Architecture(200, 2048))
    network.place(device, devices.fastest_precision(device))
    sources = Sources.of(dataset, [*np.arange(600).reshape(3, -1)], (3, size, size))
    learner = Learner(network, config.methods, config.hparams, sources, total_steps=config.steps)
    learner.sharding.micro_batch_size = micro_batch_size
    labels = np.random.default_rng(0).integers(200, size=images)
    x = torch.randn(images, size, size, 3, device=device).permute(0, 3, 1, 2)
    for number in range(steps):
        started = time.perf_counter()
        learner.update(Batch(x, learner.tensor(labels), labels, labels, [0, 1, 2], Draws(0, number)))["loss"].item()
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, torch.cuda.max_memory_reserved() if device.type == "cuda" else host


def in_a_process(*arguments):
    done = subprocess.run([sys.executable, "-m", __name__, *map(str, arguments)], check=True, capture_output=True)
    return json.loads(done.stdout)


def measure():
    """The whole of the preset's batch needs over 30 GiB in float32, so the times are those of half of it."""
    whole_seconds, whole_bytes = in_a_process(HALF, 0, 2)
    seconds, peak = in_a_process(HALF, 8, 2)
    work = f"`gvrt-paper`, {HALF} images in micro-batches of 8"
    yield Row(
        f"{work}: time", f"{seconds:.1f} s", f"whole: {whole_seconds:.1f} s", f"{seconds / whole_seconds:.2f}", "1.4"
    )
    yield Row(f"{work}: peak", f"{peak / 2**30:.1f} GiB", f"whole: {whole_bytes / 2**30:.1f} GiB", "", "")
    for micro_batch_size in (4, 16, 32):
        seconds, peak = in_a_process(FULL, micro_batch_size, 1)
        work = f"`gvrt-paper`, {FULL} images in micro-batches of {micro_batch_size}: first step"
        yield Row(work, f"{peak / 2**30:.1f} GiB, {seconds:.0f} s", "", "", "")


if __name__ == "__main__":
    print(json.dumps(step(*map(int, sys.argv[1:]))))
