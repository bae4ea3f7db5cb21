"""The command line, as a user runs it, on the demo's generated birds."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dgcli.core.devices import find_device, usable_gpus
from dgcli.core.errors import DgcliError
from dgcli.doctor.finding import BUG, Finding
from dgcli.doctor.made_up import made_up_dataset
from dgcli.runs.public import open_run

_LEAST_ACCURACY = 0.4
"""On the sources, where chance is about a tenth."""
_TOLERANCE = 0.02
"""Of a loss. GPUs convolve float32 as TF32, and choose their kernels by the batch's size."""


def _dgcli(*arguments: object) -> Any:
    command = [sys.executable, "-m", "dgcli", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        last = done.stderr.strip().rpartition("\n")[2]
        raise DgcliError(f"`dgcli {arguments[0]}` ended with status {done.returncode}: {last}")
    return json.loads(done.stdout)


def check_four(asked: str, deadline: float) -> Iterator[Finding]:
    device = find_device(asked)
    small = device.type == "cpu"
    on_device = ("--device", device)
    for arguments in (
        ("prepare", "demo"),
        ("train", "--algo", "ridg", *on_device, *(("--steps", 150, "--image-size", 32) if small else ())),
        ("explain", *on_device, "--limit", 16 if small else 64, "--cards", 8),
        ("report",),
    ):
        started, result = time.monotonic(), _dgcli(*arguments)
        state, fix = f"{time.monotonic() - started:.0f} s", None
        if arguments[0] == "train":
            accuracy = result["validation_accuracy"]
            state += f", accuracy {accuracy:.0%} on the sources and {result['test_accuracy']:.0%} on the target"
            fix = None if accuracy >= _LEAST_ACCURACY else f"It should pass {_LEAST_ACCURACY:.0%} on the sources. {BUG}"
        yield Finding(" ".join(map(str, arguments)), state, fix)


def check_two_devices(asked: str, deadline: float) -> Iterator[Finding]:
    device, subject = find_device(asked), "train --devices 2"
    if device.type != "cpu" and len(usable_gpus()) < 2:
        yield Finding(subject, "not run: it needs two CUDA GPUs")
        return
    dataset = made_up_dataset(Path("images"), 112)
    flags = ("--algo", "coral", "--dataset", dataset.name, "--preset", "demo", "--steps", 6, "--device", device.type)
    # Adam would turn the rounding of a tiny gradient into a whole step.
    settings = ("--set", "precision=float32", "--set", "optimizer=sgd", "--set", "lr=0.01")
    one, two = (
        open_run(_dgcli("train", *flags, *settings, "--devices", count, "--out", f"on-{count}")["run"]).log()[-1]
        for count in (1, 2)
    )
    pairs = [
        (one["validation_loss"], two["validation_loss"]),
        *((v, two["losses"][k]) for k, v in one["losses"].items()),
    ]
    gap = max(abs(ours - theirs) / max(abs(ours), math.ulp(1)) for ours, theirs in pairs)
    yield Finding(subject, f"its losses are within {gap:.1e} of one device's", None if gap <= _TOLERANCE else BUG)
