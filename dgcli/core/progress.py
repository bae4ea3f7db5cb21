"""Progress bars, and what long work will cost, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dgcli.core.log import console, say, shows_live_progress
from dgcli.core.messages import counted

_FIRST_LINE_SECONDS = 2.0
_LINE_SECONDS = 20.0
_LONG_SECONDS = 10.0


class Meter:
    """Counts work done. Without a terminal it prints a line now and then in place of a bar."""

    def __init__(self, label: str, total: int | None, done: int, bar: Progress | None) -> None:
        self.label, self.total, self.done, self.note = label, total, done, ""
        self._done_before = done
        self._started = time.monotonic()
        self._next_line = self._started + _FIRST_LINE_SECONDS
        self._unmeasured_workers = self._advances = 0
        self._bar = bar
        self._task = bar.add_task(label, total=total, completed=done, note="") if bar else None

    def advance(self, amount: int = 1, note: str | None = None) -> None:
        self.done += amount
        self.note = self.note if note is None else note
        self._advances += 1
        if self._unmeasured_workers and self._advances % self._unmeasured_workers == 0:
            self._say_duration(time.monotonic())
        if self._bar and self._task is not None:
            self._bar.update(self._task, completed=self.done, note=self.note)
        elif not self._unmeasured_workers and (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            say(f"{self.label}: {self._status(now)} {self.note}".rstrip())

    def estimate_once(self, workers: int) -> None:
        """The rate is taken after whole rounds, since in between the other workers' results are not yet counted."""
        self._unmeasured_workers = workers

    def _say_duration(self, now: float) -> None:
        if now - self._started >= _FIRST_LINE_SECONDS:
            self._unmeasured_workers, self._next_line = 0, now + _LINE_SECONDS
            if (left := self._seconds_left(now)) >= _LONG_SECONDS:
                say(f"{self.label} will take about {_roughly(left)}.")

    def _seconds_left(self, now: float) -> float:
        return (now - self._started) * max((self.total or 0) - self.done, 0) / max(self.done - self._done_before, 1)

    def _status(self, now: float) -> str:
        if self.total is None:
            return f"{self.done:,}"
        return f"{self.done:,}/{self.total:,}, {timedelta(seconds=round(self._seconds_left(now)))} left"


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{round(seconds, -1):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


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


@contextmanager
def long_work(label: str, unit: str, total: int | None, done: int = 0, workers: int = 1) -> Iterator[Meter]:
    """`progress` that first says how much there is to do and, as soon as its rate is known, how long that will take."""
    if total is not None:
        amount = decimal if unit == "byte" else lambda number: counted(number, unit)
        say(f"{label}: {amount(total - done)}{f' still to do, of {amount(total)}' if done else ''}.")
    with progress(label, total, done) as meter:
        meter.estimate_once(workers)
        yield meter
