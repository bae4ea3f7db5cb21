"""Progress bars, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dgcli.core.log import console, say, shows_live_progress

_FIRST_LINE_SECONDS = 2.0
_LINE_SECONDS = 20.0


class Meter:
    """Counts work done. Without a terminal it prints a line now and then in place of a bar."""

    def __init__(self, label: str, total: int | None, done: int, bar: Progress | None) -> None:
        self.label, self.total, self.done, self.note = label, total, done, ""
        self._done_before = done
        self._started = time.monotonic()
        self._next_line = self._started + _FIRST_LINE_SECONDS
        self._bar = bar
        self._task = bar.add_task(label, total=total, completed=done, note="") if bar else None

    def advance(self, amount: int = 1, note: str | None = None) -> None:
        self.done += amount
        self.note = self.note if note is None else note
        if self._bar and self._task is not None:
            self._bar.update(self._task, completed=self.done, note=self.note)
        elif (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            say(f"{self.label}: {self._status(now)} {self.note}".rstrip())

    def _status(self, now: float) -> str:
        if self.total is None:
            return f"{self.done:,}"
        left = (now - self._started) * max(self.total - self.done, 0) / max(self.done - self._done_before, 1)
        return f"{self.done:,}/{self.total:,}, {timedelta(seconds=round(left))} left"


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Meter]:
    """Show progress and time left. `done` is what an earlier, stopped command had finished."""
    if not shows_live_progress():
        yield Meter(label, total, done, None)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True) as bar:
        yield Meter(label, total, done, bar)
