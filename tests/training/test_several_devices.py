"""`train --devices N`, on real processes."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dgcli import open_run
from tests.support.cli import command_line, dgcli
from tests.support.sweeps import running, wait_until
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset

# SGD, since Adam would magnify the rounding in which sums over one device and over two differ.
RUN = ("train", "--algo", "coral", *FINE_TUNE, "--set", "optimizer=sgd", "--set", "eval_every=10", "--steps", 40)
ON_CPU = (*RUN, "--set", "augmentation=domainbed", "--device", "cpu", "--json")
KILLS = int(os.environ.get("DGCLI_TEST_KILLS", 0))
STARVES_THE_SECOND_PROCESS = """
import torch

from dgcli.algorithms import Loss, Penalty
from dgcli.distributed import micro_batches

if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
    micro_batches._activation_bytes = lambda *_: bytearray(2**62)


class Mine(Penalty):
    def losses(self, out):
        return {"size": Loss(out.features.abs().mean(), 0.1)}
"""
LEAVES_GROUP_AFTER_GROUP = """
import contextlib

import psutil
import torch

from dgcli.distributed.group import joined_group


def left_group(is_stopped):
    joining = joined_group(torch.device("cpu"), store=torch.distributed.HashStore(), rank=0, world_size=1)
    with contextlib.suppress(KeyboardInterrupt), joining as group:
        # A group of one rank skips its collectives, so torch's is called here.
        torch.distributed.broadcast_object_list(["last"], 0, group.long_wait_group)
        if is_stopped:
            raise KeyboardInterrupt
    return group


threads = psutil.Process().num_threads()
# About one in a hundred would meet PyTorch 2.6's deadlock.
kept = [left_group(is_stopped=number >= 250) for number in range(300)]
print((psutil.Process().num_threads() - threads) / len(kept))
"""


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setenv("DGCLI_CHECKPOINT_SECONDS", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    toy_dataset(per_class=5)


def curve(run):
    return [value for line in open_run(run).log() for value in (line["validation_loss"], *line["losses"].values())]


def stopped(out, stop, after=0.0):
    """Start a run on two processes, and call `stop(command, workers)` once it has a checkpoint."""
    command = subprocess.Popen(command_line(*ON_CPU, "--devices", 2, "--out", out), stderr=subprocess.PIPE, text=True)
    try:
        wait_until(Path(out, "checkpoint.pt").exists)
        workers = psutil.Process(command.pid).children()
        time.sleep(after)
        stop(command, workers)
        _, said = command.communicate(timeout=60)
        wait_until(lambda: not any(map(running, workers)), 60)
    finally:
        command.kill()
    assert "Traceback" not in said
    return command.returncode, said


@pytest.mark.slow
def test_when_a_worker_dies_the_rest_stop_and_the_run_resumes_on_one_device():
    status, said = stopped("run", lambda _, workers: workers[1].kill())
    assert status == 1 and "of 2 was killed by SIGKILL" in said and said.count("Run: run") == 1
    assert "Resuming from step" in dgcli(*ON_CPU, "--out", "run").err
    dgcli(*ON_CPU, "--out", "alone")
    assert curve("run") == pytest.approx(curve("alone"), rel=1e-3)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_resumes_under_torchrun():
    status, said = stopped("run", lambda command, _: command.send_signal(signal.SIGINT))
    assert status == 130 and "Stopped and saved" in said
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    torchrun += ["--nproc-per-node", "2", *command_line(*ON_CPU, "--out", "run")[1:]]
    done = subprocess.run(torchrun, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count('"devices": 2') == done.stderr.count("Resuming from step") == 1
    dgcli(*ON_CPU, "--out", "alone")
    assert curve("run") == pytest.approx(curve("alone"), rel=1e-3)


@pytest.mark.slow
def test_leaving_a_group_just_after_its_last_message_ends_its_threads():
    done = subprocess.run([sys.executable, "-c", LEAVES_GROUP_AFTER_GROUP], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.1  # threads left by each group, which starts six


@pytest.mark.skipif(not KILLS, reason="set DGCLI_TEST_KILLS to the number of kills")
def test_random_kills_of_one_worker_each_end_as_the_unbroken_run():
    whole, rng = dgcli(*ON_CPU, "--devices", 2, "--out", "whole").json, random.Random(0)
    for number in range(KILLS):
        out, after = f"run-{number}", rng.uniform(0, 0.6 * whole["seconds"])
        assert stopped(out, lambda _, workers: rng.choice(workers).kill(), after)[0] == 1
        assert "devices" in dgcli(*ON_CPU, "--devices", 2, "--out", out).json
        assert Path(out, "model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
        assert curve(out) == curve("whole")


@pytest.mark.slow
def test_a_restart_does_not_become_a_resume_when_a_later_process_has_no_memory_to_begin():
    Path("mine.py").write_text(STARVES_THE_SECOND_PROCESS, encoding="utf-8")
    run = ("train", "--algo", "./mine.py", *FINE_TUNE, "--set", "freeze_bn=true", "--steps", 2, "--out", "run")
    dgcli(*run)
    model = Path("run/model.safetensors").read_bytes()
    assert "ran out of memory" in dgcli(*run, "--restart", "--devices", 2, "--device", "cpu", status=1).err
    assert Path("run/model.safetensors").read_bytes() == model


def test_a_frozen_run_says_that_it_takes_one_device():
    done = dgcli("train", *FROZEN, "--steps", 2, "--devices", 2, "--device", "cpu", "--json")
    assert "uses one of the 2 devices" in done.err and done.json["devices"] == 1


def test_a_number_that_cannot_be_is_refused(monkeypatch):
    assert "--devices must be 1 or more" in dgcli(*ON_CPU, "--devices", 0, status=2).err
    for name, value in {"WORLD_SIZE": "4", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun started 4 processes, but --devices is 3" in dgcli(*ON_CPU, "--devices", 3, status=2).err
