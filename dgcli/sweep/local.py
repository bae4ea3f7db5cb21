"""Running a sweep on this machine: a pool of workers over its GPUs or cores."""

import contextlib
import multiprocessing
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import wait
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.memory import usable_memory
from dgcli.core.process import thread_limit, usable_cores
from dgcli.sweep.dispatch import FAILURES_IN_A_ROW, Dispatch
from dgcli.sweep.precision import shared_precision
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
        from dgcli.core.devices import find_device, usable_gpus

        if self.device.lower() in ("auto", "cuda") and (gpus := usable_gpus()):
            return gpus
        return [str(find_device(self.device))]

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
            affordable = max(usable_memory() // _WORKER_BYTES, 1)
            return [Slot("cpu", 1, limit or 0)] * (self.parallel or min(cores, affordable))
        count = self.parallel or 1
        share = min(max(cores // count, 1), limit or cores)
        return [Slot("cpu", share, 0)] * count if count > 1 else [Slot("cpu", None, None)]

    def execute(self, folder: Path, tasks: list[Task], status: Status, *, frozen: bool) -> None:
        slots = self.slots(frozen)
        first = slots[: len(tasks)]
        say(f"Running {len(first)} at a time on {', '.join(dict.fromkeys(slot.device for slot in first))}")
        if len(self.devices) > 1:
            self._propose_precision(folder)
        pool = _Pool(slots, tasks, status)
        try:
            pool.run()
        finally:
            pool.stop()

    def _propose_precision(self, folder: Path) -> None:
        """That of the oldest GPU, since a newer one has every precision that it has."""
        from dgcli.core.devices import fastest_precision, find_device

        fastest = set()
        for name in self.devices:
            with contextlib.suppress(UserError, RuntimeError):  # its worker reports a GPU that does not answer
                fastest.add(fastest_precision(find_device(name)))
        if len(fastest) > 1:
            shared_precision(folder, "float32" if "float32" in fastest else "float16")


class _Worker:
    def __init__(self, slot: Slot) -> None:
        context = multiprocessing.get_context("spawn")
        self.slot = slot
        self.task: Task | None = None
        self.pipe, theirs = context.Pipe()
        their_stop, self._stop = context.Pipe(duplex=False)
        self.process = context.Process(target=serve, args=(theirs, their_stop, slot))
        with _ignoring_ctrl_c():
            self.process.start()
        theirs.close()
        their_stop.close()

    def dismiss(self) -> None:
        """It saves the place of any task that it has, and exits."""
        if self.task:
            with contextlib.suppress(OSError):
                self._stop.send(None)
        self.pipe.close()
        self._stop.close()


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
    def __init__(self, slots: list[Slot], tasks: list[Task], status: Status) -> None:
        self.slots, self.status = slots, status
        self.dispatch = Dispatch(tasks, list(dict.fromkeys(slot.device for slot in slots)))
        self.workers: dict[int, _Worker] = {}
        """By slot. Each starts with its first task."""

    def run(self) -> None:
        while self.dispatch.waiting or any(worker.task for worker in self.workers.values()):
            self._hand_out()
            self.status.show()
            working = [worker for worker in self.workers.values() if worker.task]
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
            for worker in self.workers.values():
                worker.dismiss()
            deadline = time.monotonic() + _CHECKPOINT_SECONDS
            for worker in self.workers.values():
                worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in self.workers.values():
                worker.process.kill()
                worker.process.join()

    def _hand_out(self) -> None:
        for position, slot in enumerate(self.slots):
            worker = self.workers.get(position)
            if worker and worker.task:
                continue
            if worker and (slot.device not in self.dispatch.devices or not worker.process.is_alive()):
                worker.dismiss()
            if not (task := self.dispatch.take(slot.device)):
                continue
            if not worker or worker.pipe.closed:
                worker = self.workers[position] = _Worker(slot)
            worker.task = task
            self.status.start(task, slot.device)
            with contextlib.suppress(ConnectionError):  # `_hear` reports a worker that has died
                worker.pipe.send(task)

    def _hear(self, worker: _Worker) -> None:
        task = worker.task
        assert task
        try:
            kind, *details = worker.pipe.recv() if worker.pipe.poll() else ["died"]
        except (EOFError, OSError):
            kind, details = "died", []
        if kind == "step":
            self.status.step(task, *details)
            return
        if kind == "note":
            self.status.note(task, *details)
            return
        worker.task = None
        if kind == "busy":
            self.status.note(task, "waiting for the other process that runs it")
            self.dispatch.put_back(task, _BUSY_SECONDS)
        elif kind == "retired":
            worker.dismiss()
            worker.process.kill()  # it has nothing to save, and a failed GPU can hang its exit
            self.status.pause(task)
            self.dispatch.put_back(task)
        else:
            self._judge(task, worker.slot.device, _death(worker) if kind == "died" else next(iter(details), None))

    def _judge(self, task: Task, device: str, cause: str | None) -> None:
        if task.has_ended():
            self.status.end(task, task.failure())
            for other, why in self.dispatch.finished(task, device).items():
                warn(
                    f"{other} is set aside, because it failed {FAILURES_IN_A_ROW} jobs in a row that ran elsewhere. "
                    f"The last said: {why}"
                )
        else:
            self.status.pause(task)
            self.dispatch.failed(task, device, cause := cause or task.failure() or "It ended without a result.")
        for lost, why in self.dispatch.hopeless():
            self.status.end(lost, why)
        if self.dispatch.retries(task):
            say(f"{task.name}: failed on {device}, and will be tried on another device. {cause}")


def _death(worker: _Worker) -> str:
    worker.process.join()
    return (
        f"Its worker died with status {worker.process.exitcode}. "
        "If memory ran out, lower --parallel or --batch-size; the same command tries it again."
    )
