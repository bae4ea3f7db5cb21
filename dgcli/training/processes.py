"""`--devices N` on one machine: starting a process for each device, and stopping all when one stops.

They meet through files in a temporary folder. Each is this module, run as a program.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from dgcli.config.request import Request
from dgcli.core import devices
from dgcli.core.errors import DgcliError
from dgcli.core.group import LostProcess, joined_group
from dgcli.core.log import keep_to_console, logger
from dgcli.core.process import keep_freed_memory, stop_as_on_ctrl_c, thread_limit, usable_cores
from dgcli.runs.public import TrainResult
from dgcli.training.launch import Launch
from dgcli.training.members import take_part

_POLL_SECONDS = 0.05
_CHECKPOINT_SECONDS = 60
_TESTIMONY_SECONDS = 2
"""After one process has stopped for want of another, how long the one at fault has to say why."""


def train_in_processes(request: Request, launch: Launch, kind: str) -> TrainResult:
    with tempfile.TemporaryDirectory(prefix="dgcli-") as name:
        folder = Path(name)
        order = (request, replace(launch, on_progress=None), kind, logger.getEffectiveLevel())
        (folder / "order").write_bytes(pickle.dumps(order))
        processes: list[subprocess.Popen[bytes]] = []
        try:
            processes += (_start(folder, rank, launch.devices) for rank in range(launch.devices))
            _follow(processes, folder, launch)
            return _outcome(processes, folder)
        except KeyboardInterrupt:
            (folder / "stop").touch()
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_CHECKPOINT_SECONDS)
            raise
        finally:
            for process in processes:
                process.kill()
                process.communicate()


def _start(folder: Path, rank: int, size: int) -> subprocess.Popen[bytes]:
    threads = min(max(usable_cores() // size, 1), thread_limit() or usable_cores())
    local = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environment = {**local, **os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__, str(folder), str(rank)]
    # Ctrl-C reaches only this process, and its death closes their standard input.
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)


def _follow(processes: list[subprocess.Popen[bytes]], folder: Path, launch: Launch) -> None:
    with (folder / "steps").open("a+b") as steps:
        steps.seek(0)
        while True:
            statuses = [process.poll() for process in processes]
            for line in steps if launch.on_progress else ():
                assert launch.on_progress
                launch.on_progress(*map(int, line.split()))
            if any(statuses) or None not in statuses:
                return
            time.sleep(_POLL_SECONDS)


def _outcome(processes: list[subprocess.Popen[bytes]], folder: Path) -> TrainResult:
    deadline, lost = time.monotonic() + _TESTIMONY_SECONDS, None
    while True:
        for rank, process in enumerate(processes):
            if status := process.poll():
                said = folder / f"outcome-{rank}"
                error = pickle.loads(said.read_bytes()) if said.exists() else _death(rank, len(processes), status)
                if not isinstance(error, LostProcess):
                    raise error
                lost = error
        if lost is None:
            return pickle.loads((folder / "outcome-0").read_bytes())
        if time.monotonic() > deadline:
            raise lost
        time.sleep(_POLL_SECONDS)


def _death(rank: int, size: int, status: int) -> DgcliError:
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"died with status {status}"
    return DgcliError(
        f"Process {rank + 1} of {size} {how}, so the others were stopped. The same command resumes from the last "
        "checkpoint, on any number of --devices. If the machine ran out of memory, use fewer."
    )


def _serve(folder: Path, rank: int) -> None:
    request, launch, kind, level = pickle.loads((folder / "order").read_bytes())
    logger.setLevel(level)
    keep_to_console()
    keep_freed_memory()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stop_as_on_ctrl_c()
    for name in ("SIGUSR1", "SIGUSR2"):  # Slurm warns every process of a job, and the first will ask for the stop
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    threading.Thread(target=_stop_when_asked, args=(folder / "stop",), daemon=True).start()
    outcome: object
    try:
        device = devices.choose_device(f"cuda:{rank}" if kind == "cuda" else kind)
        store = torch.distributed.FileStore(str(folder / "store"), launch.devices)
        with (folder / "steps").open("ab", buffering=0) as steps:
            launch = replace(launch, on_progress=lambda done, total: steps.write(b"%d %d\n" % (done, total)))
            with joined_group(device, store=store, rank=rank, world_size=launch.devices) as group:
                outcome = take_part(request, launch, device, group)
    except (DgcliError, OSError, KeyboardInterrupt) as error:
        outcome = error
    except Exception:
        outcome = DgcliError(f"Process {rank + 1} of {launch.devices} failed:\n{traceback.format_exc()}")
    (folder / f"outcome-{rank}").write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(isinstance(outcome, BaseException))  # NCCL's own shutdown would wait for the others


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _stop_when_asked(file: Path) -> None:
    """A file and not a signal, since Windows has none that lets a process save first."""
    while not file.exists():
        time.sleep(_POLL_SECONDS)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
