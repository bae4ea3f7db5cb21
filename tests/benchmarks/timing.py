"""Clocks and ready-made jobs for the benchmarks."""

import statistics
import subprocess
import time

import torch

from dgcli.config.recipe import Defaults, resolve
from dgcli.config.request import Request
from dgcli.core import devices
from dgcli.training.setup import TrainingSetup

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def seconds(work, repeats):
    """The median, after one call that is not timed."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def process_seconds(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def untrained(algo, dataset, backbone, device, *, steps=None, image_size=None, **overrides):
    """DomainBed's settings on random weights, which cost what pretrained ones do."""
    precision = devices.fastest_precision(torch.device(device))
    overrides = {"pretrained": False, "freeze_bn": True, "precision": precision, **overrides}
    return Request(
        algo,
        dataset.name,
        preset="domainbed",
        backbone=backbone,
        steps=steps,
        image_size=image_size,
        overrides=overrides,
    )


def step_seconds(request, dataset, device):
    """One update on a batch that is already on the device."""
    where = devices.choose_device(device)
    setup = TrainingSetup(
        resolve(request, dataset, Defaults("domainbed", devices.fastest_precision(where))), dataset, where
    )
    batch, burst = setup.batch(0), 1 if device == "cpu" else 10
    return seconds(lambda: [setup.learner.update(batch) for _ in range(burst)], 2) / burst
