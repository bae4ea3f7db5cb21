"""Time and peak memory of `dgcli prepare folder --no-verify`, and the memory of training on it, at two sizes."""

import os
import subprocess
import sys
import tempfile
import time

from tests.benchmarks.many_files import make_tree
from tests.benchmarks.rows import Row
from tests.support.cli import command_line

_REOPEN = """
from builders import fingerprint, manifest
fingerprint.check_unchanged(manifest.load(manifest.locate("many")))
"""


def _run(command, folder):
    """The seconds and peak megabytes of one process."""
    started = time.perf_counter()
    environment = {**os.environ, "DGCLI_DATA": f"{folder}/data"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, messages
    return time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def _index(count):
    with tempfile.TemporaryDirectory() as folder:
        images = make_tree(f"{folder}/images", count)
        command = command_line("prepare", "folder", "--from", images, "--name", "many", "--no-verify")
        small = (
            "--preset",
            "demo",
            "--image-size",
            16,
            "--steps",
            100,
            "--set",
            "eval_every=100",
            "--set",
            "pack=none",
        )
        train = command_line("train", *small, "--set", "holdout_fraction=0.01", "--target", "none", "--device", "cpu")
        return _run(command, folder), _run([sys.executable, "-c", _REOPEN], folder), _run(train, folder)


def measure(count=600_000):
    small, large = _index(count // 10), _index(count)

    def row(work, step, figure, unit, target):
        ours, baseline = large[step][figure], small[step][figure]
        tenth = f"{baseline:.1f} {unit} for {count // 10:,}"
        return Row(work, f"{ours:.1f} {unit}", tenth, f"{ours / baseline:.1f}×", target)

    return [
        row(f"Indexing {count:,} files: time", 0, 0, "s", "under 120 s; at most 12×"),
        row(f"Indexing {count:,} files: peak memory", 0, 1, "MB", "under 1,000 MB"),
        row(f"Loading and checking {count:,} files: time", 1, 0, "s", ""),
        row(f"Loading and checking {count:,} files: peak memory", 1, 1, "MB", ""),
        row(f"Training on {count:,} images: peak memory", 2, 1, "MB", "within 1,000 MB"),
    ]
