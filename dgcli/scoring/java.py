"""Talking, line by line, to the Java programs that come with pycocoevalcap."""

import contextlib
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import pycocoevalcap

SILENCE_SECONDS = 120.0
HOW_TO_GET_JAVA = "Install Java 8 or later (for example `apt install default-jre-headless` or `brew install openjdk`)"

_FIXED_OPTIONS = (
    "-Duser.language=en",
    "-Duser.country=US",
    "-Dfile.encoding=UTF-8",
    "-Dstdout.encoding=UTF-8",
    "-XX:+UseSerialGC",
    "-Xmx2G",
)


class JavaFailed(Exception):
    """Java is missing, died or hangs. The scores that do not need it still come."""


def jar(relative: str) -> Path:
    return Path(next(iter(pycocoevalcap.__path__))) / relative


class Java:
    """A running program. Its input is a pipe, so it ends by itself if this process is killed."""

    def __init__(self, arguments: Sequence[str]) -> None:
        home = os.environ.get("JAVA_HOME")
        program = shutil.which("java") or (home and shutil.which("java", path=Path(home) / "bin"))
        if not program:
            raise JavaFailed("Java was not found")
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __exit__)
        try:
            self._process = subprocess.Popen(
                [program, *_FIXED_OPTIONS, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
            )
        except OSError as error:
            self._complaints.close()
            raise JavaFailed(f"{program} does not start: {error.strerror}") from None
        self._answers: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self) -> "Java":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._complaints.close()

    def send(self, lines: Sequence[str], *, last: bool) -> None:
        """Write in the background. Receive the answers before sending more."""
        data = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        threading.Thread(target=self._write, args=(data, last), daemon=True).start()

    def receive(self, count: int) -> Iterator[str]:
        for _ in range(count):
            try:
                line = self._answers.get(timeout=SILENCE_SECONDS)
            except queue.Empty:
                raise JavaFailed(f"Java gave no answer for {SILENCE_SECONDS:g} seconds") from None
            if line is None:
                self._complaints.seek(0)
                said = self._complaints.read(300).decode(errors="replace")
                raise JavaFailed(f"Java ended early: {' '.join(said.split()) or 'it gave no reason'}")
            yield line.decode(errors="replace").rstrip()

    def _write(self, data: bytes, last: bool) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # `receive` reports a program that has died
            self._process.stdin.write(data)
            self._process.stdin.flush()
            if last:
                self._process.stdin.close()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._answers.put(line)
        self._answers.put(None)
