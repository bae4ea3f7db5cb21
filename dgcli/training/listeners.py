"""Whatever follows a run's progress. The loop only sends these events."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from dgcli.core.files import write_text
from dgcli.core.progress import progress
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import LOG_FORMAT, LogLine


class Listener:
    def on_start(self, done: int, steps: int, log: Sequence[LogLine]) -> None:
        """When a run resumes, `done` steps lie behind it, and `log` holds their evaluations."""

    def on_losses(self, losses: Mapping[int, Mapping[str, float]]) -> None:
        """By step, for the steps since the last call: they come in bunches, so that no step waits for the GPU."""

    def on_evaluation(self, line: LogLine) -> None:
        pass

    def on_step(self, done: int, steps: int) -> None:
        pass

    def on_end(self) -> None:
        """However the loop ends."""


class JsonLinesLog(Listener):
    def __init__(self, run: RunFolder) -> None:
        self.file = run.log_file

    def on_start(self, done: int, steps: int, log: Sequence[LogLine]) -> None:
        # Lines written after the checkpoint are about to be written again.
        write_text(self.file, "".join(map(LOG_FORMAT.line, log)))

    def on_evaluation(self, line: LogLine) -> None:
        with self.file.open("a", encoding="utf-8", newline="\n") as file:
            file.write(LOG_FORMAT.line(line))


class ProgressBar(Listener):
    def on_start(self, done: int, steps: int, log: Sequence[LogLine]) -> None:
        self._stack = ExitStack()
        self._meter = self._stack.enter_context(progress("Training", steps, done))

    def on_evaluation(self, line: LogLine) -> None:
        self._meter.note = f"validation {100 * line.validation_score:.1f}%"

    def on_step(self, done: int, steps: int) -> None:
        self._meter.advance()

    def on_end(self) -> None:
        self._stack.close()


class StepCallback(Listener):
    def __init__(self, callback: Callable[[int, int], object]) -> None:
        self.callback = callback

    def on_step(self, done: int, steps: int) -> None:
        self.callback(done, steps)
