"""Each long command is stopped at a random moment, run again, and compared with an unbroken one.

DGCLI_TEST_KILLS sets how many times each command is stopped.
"""

import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import pytest

from dgcli.dataset.manifest import load
from dgcli.training.checkpoint import Checkpoints
from tests.support.cli import command_line, dgcli, dgcli_process
from tests.support.needs import without_java
from tests.support.sweeps import outcomes, running, wait_until
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset, toy_folder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

KILLS = int(os.environ.get("DGCLI_TEST_KILLS", 1))
SIGNALS = ("SIGKILL", "SIGTERM", "SIGKILL", "SIGINT")

PREPARE = ("prepare", "folder", "--from", "images.zip", "--name", "toy")
ON_CPU = ("--device", "cpu")
TRAIN = ("train", "--algo", "ridg+swad", *FINE_TUNE, "--steps", 40, "--set", "swad_every=8", *ON_CPU, "--out", "runs/a")
GRID = ("--algo", "ridg", "--target", "mid", "--trials", 2, "--draws", 2)
COMMANDS = {
    "prepare": ((), PREPARE),
    "train": ((PREPARE,), TRAIN),
    "explain": ((PREPARE, TRAIN), ("explain", "--cards", 4, "--limit", 9, *ON_CPU)),
    "sweep": ((PREPARE,), ("sweep", *GRID, *FROZEN, "--steps", 80, *ON_CPU, "--parallel", 1)),
}


def found(command):
    """All that the command left for later ones, without clock times."""
    if command == "prepare":
        dataset = load(Path("data/toy"))
        images = [dataset.image_path(index).read_bytes() for index in range(len(dataset.samples))]
        return dataset.fingerprint, dataset.samples, dataset.captions, images
    made = [*Path("runs").glob("a/explain/*"), *Path("runs").glob("a/claims*")]
    return outcomes("runs"), {file.name: file.read_bytes() for file in made}


def start_working(arguments):
    """The process, once its imports are over and it has said what it will do."""
    process = subprocess.Popen(
        command_line(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
    )
    process.stderr.readline()
    return process


def others_in_session(leader):
    members = []
    for process in psutil.process_iter():
        with suppress(OSError):
            members += [process] if os.getsid(process.pid) == leader and running(process) else []
    return members


def stop(arguments, name, delay):
    """Whether the signal found it still at work."""
    with start_working(arguments) as process:
        time.sleep(delay)
        # A terminal sends Ctrl-C to the whole group; a scheduler or the kernel picks one process.
        with suppress(ProcessLookupError):
            (os.killpg if name == "SIGINT" else os.kill)(process.pid, getattr(signal, name))
        messages = process.communicate(timeout=120)[1].decode()
    wait_until(lambda: not others_in_session(process.pid), seconds=30)
    assert "Traceback" not in messages, messages
    assert process.returncode in (0, 130, -getattr(signal, name)), messages
    return process.returncode != 0 and "Next:" not in messages


@pytest.mark.parametrize("command", COMMANDS)
def test_stopped_at_a_random_moment_the_same_command_gives_the_same_result(command, monkeypatch):
    monkeypatch.setenv("DGCLI_CACHE", "cache")
    monkeypatch.setenv("DGCLI_CHECKPOINT_SECONDS", "0.05")
    without_java(monkeypatch)
    before, arguments = COMMANDS[command]
    toy_folder(Path("files"), per_class=100 if command == "prepare" else 10, captions=True)
    shutil.make_archive("start/images", "zip", "files")
    with chdir("start"):
        for earlier in before:
            dgcli(*earlier)
    with chdir(shutil.copytree("start", "unbroken")):
        with start_working(arguments) as process:
            started = time.monotonic()
            assert b"Next:" in process.communicate()[1]
        duration, expected = time.monotonic() - started, found(command)

    rng, kills = random.Random(command), 0
    while kills < KILLS:
        name, delay = SIGNALS[kills % len(SIGNALS)], rng.uniform(0, duration)
        with chdir(shutil.copytree("start", "stopped")):
            if stop(arguments, name, delay):
                kills += 1
                dgcli(*arguments, *(("--workers", rng.randint(0, 3)) if command == "train" else ()))
                assert found(command) == expected, (name, delay)
                assert not list(Path("runs").rglob("*.partial"))
        shutil.rmtree("stopped")


def test_an_interruption_inside_an_import_gives_status_130():
    # Importing a dataclass runs `exec`. `python -m` finds this module first, in the working folder.
    Path("psutil.py").write_text("exec('raise KeyboardInterrupt')", encoding="utf-8")
    assert subprocess.run(command_line("sweep"), capture_output=True).returncode == 130


@pytest.mark.parametrize(("command", "limit"), [("train", 100_000), ("train", 700_000), ("explain", 100_000)])
def test_a_full_disk_is_named_and_the_same_command_then_finishes(command, limit, monkeypatch):
    import resource

    monkeypatch.setenv("DGCLI_CACHE", "cache")
    monkeypatch.setenv("DGCLI_CHECKPOINT_SECONDS", "0.05")
    before, arguments = COMMANDS[command]
    shutil.make_archive("full/images", "zip", toy_folder(Path("files")))
    with chdir("full"):
        for earlier in before:
            dgcli(*earlier)
    with chdir(shutil.copytree("full", "unbroken")):
        dgcli(*arguments)
        expected = found(command)
    with chdir("full"):
        small_disk = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))  # noqa: E731
        assert "The disk is full" in dgcli_process(*arguments, status=1, preexec_fn=small_disk).err
        dgcli(*arguments)
        assert found(command) == expected


def test_a_closed_terminal_saves_the_run():
    toy_dataset(per_class=5)
    command = command_line("train", *FROZEN, "--steps", 10**7, "--device", "cpu", "--out", "run")
    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as process:
        try:
            wait_until(lambda: Path("run/log.jsonl").exists() and Path("run/log.jsonl").stat().st_size)
            process.send_signal(signal.SIGHUP)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert Checkpoints(Path("run/checkpoint.pt")).load()["learner"]["updates"] > 0
