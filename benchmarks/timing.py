"""Clocks and ready-made jobs for the benchmarks. `doctor --full` uses the same ones."""

import subprocess
import time

import torch

from dgcli.doctor.speed import seconds as seconds
from dgcli.doctor.speed import step_seconds as step_seconds
from dgcli.doctor.speed import untrained as untrained

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""What the benchmarks measure. An empty CUDA_VISIBLE_DEVICES gives the CPU's figures on any machine."""


def process_seconds(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started
