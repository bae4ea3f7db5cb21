"""A process that runs one task after another, so that torch, the dataset and its features load once."""

import contextlib
import io
import multiprocessing
import os
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any, cast

from rich.text import Text

from dgcli.core.files import Busy
from dgcli.core.log import console, keep_to_console
from dgcli.core.process import keep_freed_memory, stop_as_on_ctrl_c

_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True)
class Slot:
    """A worker's share of the machine."""

    device: str
    threads: int | None
    """None leaves as many as a lone `train` has."""
    loaders: int | None


def serve(pipe: Connection, slot: Slot) -> None:
    """Answers each task with any number of `step` and `note` messages, then `ended`, `busy` or `unrecorded`."""
    if slot.threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(slot.threads)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sender = _Sender(pipe)
    console.file = cast(IO[str], sender)
    keep_to_console()
    keep_freed_memory()
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
        stop_as_on_ctrl_c()
        import torch

        if slot.threads:
            torch.set_num_threads(slot.threads)
        while True:
            task = pipe.recv()
            try:
                task.perform(slot.device, slot.loaders, sender.step)
            except Busy:
                sender.send("busy")
            except OSError as error:  # the disk is too full even for the error's own file
                sender.send("unrecorded", str(error))
            else:
                sender.send("ended")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


class _Sender(io.TextIOBase):
    """Also stands in for standard error, which several workers cannot share."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock, self._next_step = pipe, threading.RLock(), 0.0

    def send(self, *message: Any) -> None:
        with self._lock, contextlib.suppress(ConnectionError):
            self._pipe.send(message)

    def step(self, step: int, steps: int) -> None:
        if (now := time.monotonic()) >= self._next_step:
            self._next_step = now + _PROGRESS_SECONDS
            self.send("step", step, steps)

    def write(self, text: str) -> int:
        if line := " ".join(Text.from_ansi(text).plain.split()):
            self.send("note", line)
        return len(text)
