"""Running a sweep on this machine: a pool of workers over its GPUs or cores."""

import logging
import queue
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dgcli.core.child import EXITED, Child, Inbox, stop_children
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.memory import usable_memory
from dgcli.core.process import thread_limit, usable_cores
from dgcli.sweep.dispatch import FAILURES_IN_A_ROW, Dispatcher
from dgcli.sweep.precision import shared_precision
from dgcli.sweep.status import Status
from dgcli.sweep.tasks import Task
from dgcli.sweep.worker import BUSY, RETIRED, Log, Slot, Step, Tried, serve

_WORKER_BYTES = 2 << 30
_MAX_LOADERS = 8
_POLL_SECONDS = 0.25
_BUSY_RETRY_SECONDS = 1.0
_EXIT_SECONDS = 3.0


@dataclass
class Local:
    """The executor that runs a sweep's jobs on this machine."""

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

        gpus = usable_gpus() if self.device.lower() in ("auto", "cuda") else []
        return gpus or [str(find_device(self.device))]

    @property
    def gpu(self) -> bool:
        return self.devices[0].startswith("cuda")

    def slots(self, frozen: bool) -> list[Slot]:
        """Divides the machine among workers.

        CPU results can depend on the number of threads, so that never depends on how many jobs are left.
        """
        cores = usable_cores()
        limit = thread_limit()
        if self.devices != ["cpu"]:
            devices = self.devices * (self.parallel or 1)
            share = max(cores // len(devices), 1)
            threads = min(share, limit or share)
            return [Slot(device, threads, loaders=min(share, _MAX_LOADERS)) for device in devices]
        if frozen:  # a small head gains nothing from a second thread
            fit_in_memory = max(usable_memory() // _WORKER_BYTES, 1)
            count = self.parallel or min(cores, fit_in_memory)
            return [Slot("cpu", threads=1, loaders=limit or 0)] * count
        count = self.parallel or 1
        if count == 1:
            return [Slot("cpu", threads=None, loaders=None)]
        threads = min(max(cores // count, 1), limit or cores)
        return [Slot("cpu", threads, loaders=0)] * count

    def capacity(self, frozen: bool) -> tuple[int, int]:
        """Returns how many jobs run at once, and the cores of each."""
        slots = self.slots(frozen)
        return len(slots), slots[0].threads or thread_limit() or usable_cores()

    def execute(self, folder: Path, tasks: list[Task], status: Status, *, frozen: bool) -> None:
        slots = self.slots(frozen)
        used = [slot.device for slot in slots[: len(tasks)]]
        say(f"Running {len(used)} at a time on {', '.join(dict.fromkeys(used))}")
        if len(self.devices) > 1:
            self._propose_precision(folder)
        _Pool(slots, tasks, status).run()

    def _propose_precision(self, folder: Path) -> None:
        """Proposes the precision of the oldest GPU, since the newer ones have it too."""
        from dgcli.core.devices import fastest_precision, find_device

        fastest = set()
        for name in self.devices:
            with suppress(UserError, RuntimeError):  # its worker reports a GPU that does not answer
                fastest.add(fastest_precision(find_device(name)))
        if len(fastest) > 1:
            shared_precision(folder, "float32" if "float32" in fastest else "float16")


@dataclass
class _Seat:
    """A slot, with its worker once it has had a task, and the task that is running."""

    slot: Slot
    worker: Child | None = None
    task: Task | None = None

    def kill_worker(self) -> None:
        if self.worker:
            self.worker.kill()
            self.worker = None


class _Pool:
    """Hands tasks to workers, and passes their messages on to the status and the dispatcher."""

    def __init__(self, slots: list[Slot], tasks: list[Task], status: Status) -> None:
        self.seats = [_Seat(slot) for slot in slots]
        self.status = status
        self.dispatcher = Dispatcher(tasks, list(dict.fromkeys(slot.device for slot in slots)))
        self.inbox = Inbox()

    def run(self) -> None:
        try:
            while self.dispatcher.waiting or any(seat.task for seat in self.seats):
                for seat in self.seats:
                    if not seat.task:
                        self._hand_out(seat)
                self.status.show()
                self._read_inbox()
        finally:
            stop_children(seat.worker for seat in self.seats if seat.worker)

    def _hand_out(self, seat: _Seat) -> None:
        device = seat.slot.device
        has_died = seat.worker and seat.worker.status is not None
        if has_died or device not in self.dispatcher.devices:
            seat.kill_worker()
        seat.task = self.dispatcher.take(device)
        if seat.task:
            seat.worker = seat.worker or self._start_worker(seat.slot)
            self.status.start(seat.task, device)
            seat.worker.send(seat.task)

    def _start_worker(self, slot: Slot) -> Child:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(slot.threads)) if slot.threads else {}
        return Child(serve, slot, inbox=self.inbox, environment=limits)

    def _read_inbox(self) -> None:
        """Handles the messages that have arrived, or else waits a moment for one."""
        for _ in range(max(self.inbox.qsize(), 1)):
            try:
                worker, message = self.inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                return
            for seat in self.seats:
                if seat.worker is worker and seat.task:
                    self._handle(seat, seat.task, message)

    def _handle(self, seat: _Seat, task: Task, message: object) -> None:
        if isinstance(message, Step):
            self.status.step(task, message.done, message.steps)
            return
        if isinstance(message, Log):
            line = " ".join(message.text.split())
            self.status.note(task, line)
            if message.level >= logging.WARNING:
                self.status.warn(task, line)
            return
        seat.task = None
        if isinstance(message, Tried):
            self._record_attempt(task, seat.slot.device, message.unrecorded_failure)
        elif message == BUSY:
            self.status.note(task, "put off until later, since another process was running it")
            self.dispatcher.put_back(task, _BUSY_RETRY_SECONDS)
        elif message == RETIRED:
            seat.kill_worker()  # it has nothing to save, and a failed GPU can hang its exit
            self.status.pause(task)
            self.dispatcher.put_back(task)
        elif message == EXITED:
            assert seat.worker
            cause = (
                f"Its worker died with status {seat.worker.wait(_EXIT_SECONDS)}. "
                "If memory ran out, lower --parallel or --batch-size; the same command tries it again."
            )
            seat.kill_worker()
            self._record_attempt(task, seat.slot.device, cause)

    def _record_attempt(self, task: Task, device: str, cause: str | None) -> None:
        if task.has_ended():
            self.status.end(task, task.failure())
            for failing_device, last_cause in self.dispatcher.record_success(task, device).items():
                warn(
                    f"{failing_device} is set aside, because it failed {FAILURES_IN_A_ROW} jobs in a row that ran "
                    f"elsewhere. The last said: {last_cause}"
                )
        else:
            cause = cause or task.failure() or "It ended without a result."
            self.status.pause(task)
            self.dispatcher.record_failure(task, device, cause)
        for hopeless_task, causes in self.dispatcher.pop_hopeless():
            self.status.end(hopeless_task, causes)
        if self.dispatcher.has_failed(task):
            say(f"{task.name}: failed on {device}, and will be tried on another device. {cause}")
