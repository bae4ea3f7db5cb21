"""Running a sweep on this machine: a pool of workers over its GPUs or cores."""

import contextlib
import multiprocessing
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.process import thread_limit, usable_cores
from dgcli.sweep.status import Status
from dgcli.sweep.tasks import Task
from dgcli.sweep.worker import Slot, serve

_WORKER_BYTES = 2 << 30
_MOST_LOADERS = 8
_POLL_SECONDS = 0.25
_BUSY_SECONDS = 1.0
_CHECKPOINT_SECONDS = 60.0


@dataclass
class Local:
    device: str = "auto"
    parallel: int | None = None
    """Jobs at once on each GPU, or on the CPU."""

    def __post_init__(self) -> None:
        if self.parallel is not None and self.parallel < 1:
            raise UserError(f"--parallel must be 1 or more, not {self.parallel}.")

    @cached_property
    def devices(self) -> list[str]:
        if self.device == "cpu":
            return ["cpu"]
        import torch

        from dgcli.core.devices import choose_device

        if self.device.lower() in ("auto", "cuda") and (gpus := torch.cuda.device_count()):
            return [f"cuda:{index}" for index in range(gpus)]
        return [str(choose_device(self.device))]

    @property
    def gpu(self) -> bool:
        return self.devices[0].startswith("cuda")

    def slots(self, frozen: bool) -> list[Slot]:
        """CPU results can depend on the thread count, so it never depends on how many jobs are left."""
        cores, limit = usable_cores(), thread_limit()
        if self.devices != ["cpu"]:
            devices = self.devices * (self.parallel or 1)
            share = max(cores // len(devices), 1)
            return [Slot(device, min(share, limit or share), min(share, _MOST_LOADERS)) for device in devices]
        if frozen:  # a small head gains nothing from a second thread
            affordable = max(psutil.virtual_memory().total // _WORKER_BYTES, 1)
            return [Slot("cpu", 1, limit or 0)] * (self.parallel or min(cores, affordable))
        count = self.parallel or 1
        share = min(max(cores // count, 1), limit or cores)
        return [Slot("cpu", share, 0)] * count if count > 1 else [Slot("cpu", None, None)]

    def execute(self, folder: Path, tasks: list[Task], status: Status, *, frozen: bool) -> None:
        slots = self.slots(frozen)[: len(tasks)]
        say(f"Running {len(slots)} at a time on {', '.join(dict.fromkeys(slot.device for slot in slots))}")
        pool = _Pool(tasks, status)
        try:
            pool.run(slots)
        finally:
            pool.stop()


class _Worker:
    def __init__(self, slot: Slot) -> None:
        context = multiprocessing.get_context("spawn")
        self.slot = slot
        self.task: Task | None = None
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, slot))
        with _ignoring_ctrl_c():
            self.process.start()
        theirs.close()


@contextlib.contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """A process started here inherits that, and so hears of an interruption once, from its parent."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


class _Pool:
    def __init__(self, tasks: list[Task], status: Status) -> None:
        self.waiting = deque((0.0, task) for task in tasks)
        self.status = status
        self.workers: list[_Worker] = []

    def run(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.workers.append(_Worker(slot))
        while self.waiting or any(worker.task for worker in self.workers):
            self._hand_out()
            self.status.show()
            working = [worker for worker in self.workers if worker.task]
            if not working:
                time.sleep(_POLL_SECONDS)
                continue
            ready = wait([worker.pipe for worker in working], _POLL_SECONDS)
            for worker in working:
                if worker.pipe in ready or not worker.process.is_alive():
                    self._hear(worker)

    def stop(self) -> None:
        """Running jobs get time to save their place, unless a second interruption comes."""
        try:
            for worker in self.workers:
                if worker.task:
                    worker.process.terminate()
                worker.pipe.close()
            deadline = time.monotonic() + _CHECKPOINT_SECONDS
            for worker in self.workers:
                worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in self.workers:
                worker.process.kill()
                worker.process.join()

    def _hand_out(self) -> None:
        for position, worker in enumerate(self.workers):
            if worker.task or not self.waiting or self.waiting[0][0] > time.monotonic():
                continue
            if not worker.process.is_alive():
                worker.pipe.close()
                worker = self.workers[position] = _Worker(worker.slot)
            _, worker.task = self.waiting.popleft()
            self.status.start(worker.task, worker.slot.device)
            with contextlib.suppress(ConnectionError):  # `_hear` reports a worker that has died
                worker.pipe.send(worker.task)

    def _hear(self, worker: _Worker) -> None:
        task = worker.task
        assert task
        try:
            kind, *details = worker.pipe.recv() if worker.pipe.poll() else ["died"]
        except (EOFError, OSError):
            kind, details = "died", []
        if kind == "step":
            self.status.step(task, *details)
        elif kind == "note":
            self.status.note(task, *details)
        elif kind == "busy":
            worker.task = None
            self.status.note(task, "waiting for the other process that runs it")
            self.waiting.append((time.monotonic() + _BUSY_SECONDS, task))
        else:
            worker.task = None
            cause = _death(worker) if kind == "died" else details[0] if details else None
            self.status.end(task, cause if cause and not task.has_ended() else task.failure())


def _death(worker: _Worker) -> str:
    worker.process.join()
    return (
        f"Its worker died with status {worker.process.exitcode}. "
        "If memory ran out, lower --parallel or --batch-size; the same command tries it again."
    )
