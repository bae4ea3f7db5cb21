"""Each command that writes is stopped at a random moment, run again, and compared with an unbroken one.

DGCLI_TEST_KILLS sets how many times each command is stopped, and adds the slow ones.
"""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import weakref
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from dgcli.cli.main import COMMANDS
from dgcli.core.ownership import LEDGER
from dgcli.dataset.manifest import MANIFEST, load
from dgcli.training.checkpoint import Checkpoints
from tests.support import birds
from tests.support.brief import fit_briefly
from tests.support.cli import command_line, dgcli
from tests.support.forked import Forked
from tests.support.needs import without_java
from tests.support.sweeps import running, wait_until
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset, toy_folder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

KILLS = int(os.environ.get("DGCLI_TEST_KILLS", 0))
SIGNALS = ("SIGKILL", "SIGTERM", "SIGKILL", "SIGINT")

CPU = ("--device", "cpu")
PREPARE = ("prepare", "folder", "--from", "images.zip", "--name", "toy")
TRAIN = ("train", "--algo", "ridg+swad", *FINE_TUNE, "--steps", 40, "--set", "swad_every=8", *CPU, "--out", "runs/a")
A, B = (
    ("train", "--algo", algo, *FROZEN, "--steps", 10, "--set", "init_seed=0", *CPU, "--out", f"runs/{name}")
    for name, algo in (("a", "erm"), ("b", "ridg"))
)
GRID = ("--algo", "ridg", "--target", "mid", "--trials", 2, "--draws", 2)
REBUILD = ("--from", "CUB_200_2011", "--captions", "captions", "--weights", "weights", "--paint-style", "painting.png")
SCENARIOS = {
    "prepare": [PREPARE],
    "audit": [PREPARE, ("audit", "--backbone", "tiny-cnn", *CPU)],
    "train": [PREPARE, TRAIN],
    "train to deploy": [PREPARE, ("train", *FROZEN, "--steps", 20, "--target", "none", *CPU)],
    "train afresh": [PREPARE, A, (*B[:-1], "runs/a", "--restart")],
    "compare": [PREPARE, A, B, ("compare", "runs/a", "runs/b", "--figures", "figures", *CPU)],
    "explain": [PREPARE, A, ("explain", "--cards", 4, "--limit", 9, *CPU)],
    "predict": [PREPARE, A, ("predict", "runs/a", "../files", "--out", "answers.csv", *CPU)],
    "adapt": [
        PREPARE,
        A,
        ("adapt", "runs/a", "../files/mid", "--labelled", "../files/mid", "--out", "site", *CPU),
    ],
    "export": [PREPARE, A, ("export",)],
    "export small": [PREPARE, A, ("export", "--small", "--minutes", 0.5, "--min-agreement", 0, *CPU)],
    "sweep": [PREPARE, ("sweep", *GRID, *FROZEN, "--steps", 80, *CPU, "--parallel", 1)],
    "merge": [PREPARE, A, B, ("merge", "runs/a", "runs/b", *CPU)],
    "report": [PREPARE, A, B, ("report", "--out", "report.html", "--plots", "plots")],
    "cache": [PREPARE, A, ("cache", "--clear", "all")],
    "prepare cub-dg": [("prepare", "cub-dg", *REBUILD, *CPU)],
    "demo": [("demo", "--steps", 20, *CPU)],
    "doctor": [("doctor", "--full", "--part", "installation", *CPU)],
}
"""The last command of each is the one that is stopped."""
SLOW = ("compare", "explain", "export", "export small", "sweep", "prepare cub-dg", "demo", "doctor")
"""Stopped only on request. The tests of their own files stop several of them at chosen moments."""

CLOCK = re.compile(rb'"(?:seconds|checksum)": [^,\n}]+')


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("DGCLI_CACHE", "cache")
    monkeypatch.setenv("DGCLI_CHECKPOINT_SECONDS", "0.05")
    without_java(monkeypatch)


def set_out(scenario):
    """Make the folder `start` as the scenario's last command finds it, and return that command."""
    toy_folder(Path("files"), per_class=100 if scenario == "prepare" else 5, captions=True)
    shutil.make_archive("start/images", "zip", "files")
    *before, last = SCENARIOS[scenario]
    with chdir("start"):
        if "cub-dg" in last:
            birds.write_cub(Path()), birds.write_captions(Path("captions")), birds.write_weights(Path("weights"))
            birds.write(Path("painting.png"), birds.picture(7))
        for earlier in before:
            dgcli(*earlier)
    return last


def in_a_fresh_copy():
    """Always under one name, since some outputs hold their folder's."""
    shutil.rmtree("work", ignore_errors=True)
    return chdir(shutil.copytree("start", "work"))


def found():
    """Every file but the caches and logs, without clock times."""
    files = {}
    for file in Path().rglob("*"):
        if file.is_file() and "cache" not in file.parts and file.name != LEDGER and not file.match("inventory-*.npz"):
            files[file.as_posix()] = CLOCK.sub(b"", file.read_bytes())
            if file.name == "dgcli-check.md":  # it has times and free space
                files[file.as_posix()] = re.sub(rb"[\d ]+", b"", file.read_bytes())
            if file.name == MANIFEST:  # its inventory has the files' times
                dataset = load(file.parent)
                files[file.as_posix()] = dataset.fingerprint, dataset.samples, dataset.captions
    return files


def differences(expected):
    now = found()
    return sorted(name for name in {*now, *expected} if now.get(name) != expected.get(name))


def others_in_session(leader):
    members = []
    for process in psutil.process_iter():
        with suppress(OSError):
            members += [process] if os.getsid(process.pid) == leader and running(process) else []
    return members


def stop(arguments, name, delay):
    """Whether the signal found it still at work."""
    with Forked(arguments, "../messages") as process:
        time.sleep(delay)
        # A terminal sends Ctrl-C to the whole group; a scheduler or the kernel picks one process.
        with suppress(ProcessLookupError):
            (os.killpg if name == "SIGINT" else os.kill)(process.pid, getattr(signal, name))
        status, messages = process.wait()
    wait_until(lambda: not others_in_session(process.pid), seconds=30)
    assert "Traceback" not in messages, messages
    assert status in (0, 130, -getattr(signal, name)), messages
    return status != 0


def test_every_command_is_stopped_or_writes_nothing_of_its_own():
    stopped = {commands[-1][0] for commands in SCENARIOS.values()}
    others = {module.__name__.rpartition(".")[2] for module in COMMANDS} - stopped
    assert others == {"evaluate", "shift", "score", "list"}


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if KILLS or name not in SLOW])
def test_stopped_at_a_random_moment_the_same_command_gives_the_same_result(scenario):
    arguments = set_out(scenario)
    with in_a_fresh_copy():
        with Forked(arguments, "../messages") as process:
            started = time.monotonic()
            status, messages = process.wait()
        assert status == 0, messages
        duration, expected = time.monotonic() - started, found()

    rng, kills = random.Random(scenario), 0
    while kills < max(KILLS, 1):
        name, delay = SIGNALS[kills % len(SIGNALS)], rng.uniform(0, duration)
        with in_a_fresh_copy():
            if stop(arguments, name, delay):
                kills += 1
                dgcli(*arguments, *(("--workers", rng.randint(0, 3)) if scenario == "train" else ()))
                assert differences(expected) == [], (name, delay)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["audit", "predict", "report"])
def test_killed_just_before_an_output_is_renamed_it_leaves_nothing_for_good(scenario):
    arguments = set_out(scenario)
    with in_a_fresh_copy():
        dgcli(*arguments)
        expected = found()
    with in_a_fresh_copy():
        with Forked(arguments, "../messages", die_at_the_first_output) as process:
            assert process.wait()[0] == -signal.SIGKILL
        assert list(Path().rglob("*.partial"))
        dgcli(*arguments)
        assert differences(expected) == []


def die_at_the_first_output():
    rename = Path.replace
    Path.replace = lambda old, new: rename(old, new) if "cache" in old.parts else signal.raise_signal(signal.SIGKILL)


def test_an_interruption_inside_a_finalizer_still_stops_the_command():
    with Forked(["list"], "messages", be_interrupted_in_a_finalizer) as process:
        assert process.wait() == (130, "")


def be_interrupted_in_a_finalizer():
    def work(**_):
        weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
        for _ in range(1000):
            time.sleep(0.01)

    sys.modules["dgcli.cli.main"].app = work


def test_an_interruption_inside_an_import_gives_status_130():
    # Importing a dataclass runs `exec`. `python -m` finds this module first, in the working folder.
    Path("psutil.py").write_text("exec('raise KeyboardInterrupt')", encoding="utf-8")
    assert subprocess.run(command_line("sweep"), capture_output=True).returncode == 130


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "limit"), [("train", 100_000), ("train", 700_000), ("explain", 100_000)])
def test_a_full_disk_is_named_and_the_same_command_then_finishes(scenario, limit, brief_fitting):
    arguments = set_out(scenario)
    with in_a_fresh_copy():
        dgcli(*arguments)
        expected = found()
    with in_a_fresh_copy():
        with Forked(arguments, "../messages", partial(on_a_small_disk, limit)) as process:
            status, messages = process.wait()
        assert status == 1 and "The disk is full" in messages and "Traceback" not in messages
        dgcli(*arguments)
        assert differences(expected) == []


def on_a_small_disk(limit):
    import resource

    fit_briefly(pytest.MonkeyPatch())
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


def test_a_closed_terminal_saves_the_run():
    toy_dataset(per_class=5)
    arguments = ("train", *FROZEN, "--steps", 10**7, *CPU, "--out", "run")
    with Forked(arguments, "messages", partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)) as process:
        wait_until(lambda: Path("run/log.jsonl").exists() and Path("run/log.jsonl").stat().st_size)
        os.kill(process.pid, signal.SIGHUP)
        assert process.wait(60)[0] == 130
    assert Checkpoints(Path("run/checkpoint.pt")).load()["learner"]["updates"] > 0
