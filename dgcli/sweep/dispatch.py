"""Which device gets which task, and whether a failure is the task's fault or the device's."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence

from dgcli.sweep.tasks import Task

FAILURES_IN_A_ROW = 3


class Dispatch:
    """A task that fails is tried on the other devices, and only a success there counts against the first.

    A device with a row of failures gets no new task until they are judged, or it could take them all meanwhile.
    """

    def __init__(self, tasks: Sequence[Task], devices: Sequence[str]) -> None:
        self.devices = list(devices)
        """Those that have not been set aside."""
        self._new = deque((0.0, task) for task in tasks)
        self._retries: list[tuple[float, Task]] = []
        self._causes: dict[str, dict[str, str]] = defaultdict(dict)
        """By task, why it failed on each device."""
        self._rows: dict[str, dict[str, bool]] = {device: {} for device in devices}
        """By device, the tasks that it has failed since its last success, and whether another has finished them."""

    @property
    def waiting(self) -> int:
        return len(self._new) + len(self._retries)

    def retries(self, task: Task) -> bool:
        return task.name in self._causes

    def take(self, device: str) -> Task | None:
        if device not in self.devices:
            return None
        now = time.monotonic()
        for position, (due, task) in enumerate(self._retries):
            if due <= now and device not in self._causes[task.name]:
                return self._retries.pop(position)[1]
        suspect = len(self._rows[device]) >= FAILURES_IN_A_ROW and len(self.devices) > 1
        return self._new.popleft()[1] if self._new and self._new[0][0] <= now and not suspect else None

    def put_back(self, task: Task, seconds: float = 0.0) -> None:
        (self._retries if self.retries(task) else self._new).append((time.monotonic() + seconds, task))

    def failed(self, task: Task, device: str, cause: str) -> None:
        self._causes[task.name][device] = cause
        self._rows[device][task.name] = False
        self.put_back(task)

    def finished(self, task: Task, device: str) -> dict[str, str]:
        """The devices that this sets aside, each with the cause of its failure."""
        self._rows[device].clear()
        set_aside = {}
        for other, cause in self._causes.pop(task.name, {}).items():
            if task.name in (row := self._rows[other]):
                row[task.name] = True
            if sum(row.values()) >= FAILURES_IN_A_ROW and other in self.devices and len(self.devices) > 1:
                self.devices.remove(other)
                set_aside[other] = cause
        return set_aside

    def hopeless(self) -> list[tuple[Task, str]]:
        """Take out the tasks that have failed on every device, each with a cause. They count against none."""
        lost = [task for _, task in self._retries if self._causes[task.name].keys() >= {*self.devices}]
        names = {task.name for task in lost}
        self._retries = [entry for entry in self._retries if entry[1].name not in names]
        for row in self._rows.values():
            for name in names:
                row.pop(name, None)
        return [(task, self._describe(self._causes.pop(task.name))) for task in lost]

    @staticmethod
    def _describe(causes: dict[str, str]) -> str:
        places = defaultdict(list)
        for device, cause in sorted(causes.items()):
            places[cause].append(device)
        if len(places) == 1:
            return next(iter(places))
        return " ".join(f"On {', '.join(devices)}: {cause}" for cause, devices in places.items())
