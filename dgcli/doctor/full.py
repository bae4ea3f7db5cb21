"""`doctor --full`: parts that each run in a process of their own, so that none can stop or delay the rest."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dgcli.core.errors import UserError
from dgcli.core.files import write_text
from dgcli.core.log import say
from dgcli.core.names import choose
from dgcli.core.ownership import check_outputs, writing_outputs
from dgcli.core.paths import folders
from dgcli.doctor import bug_report
from dgcli.doctor.finding import BUG, Finding, Outcome
from dgcli.doctor.part import FINDINGS

MINUTES = 8.0
_SPARE_SECONDS = 15
"""For starting, and for removing the parts' files."""
_RESERVED = 0.7
"""A part may use all the time that is left, but for this much of the later parts' shares."""
_LOG_LINES = 30
_POLL_SECONDS, _EXIT_SECONDS = 0.1, 3


class Part(NamedTuple):
    function: str
    share: float


PARTS = {
    "installation": Part("dgcli.doctor.installation:check", 1),
    "commands": Part("dgcli.doctor.commands:check_four", 5),
    "memory": Part("dgcli.doctor.memory:check", 7),
    "speed": Part("dgcli.doctor.speed:check", 6),
    "devices": Part("dgcli.doctor.commands:check_two_devices", 2),
    "tests": Part("dgcli.doctor.gpu_tests:check", 7),
}


def check_device(device: str, out: Path, minutes: float = MINUTES, only: Sequence[str] = ()) -> list[Outcome]:
    """The report in `out` is rewritten after each part, so that a check that is cut short leaves one."""
    if not 0 < minutes < float("inf"):
        raise UserError(f"--minutes must be above 0, not {minutes:g}.")
    end = time.time() + max(60 * minutes - _SPARE_SECONDS, 30 * minutes)
    names = list(dict.fromkeys(choose(name, PARTS, "part") for name in only) or PARTS)
    if out.suffix.lower() != ".md":
        raise UserError(f"--out {out} must be a .md file. For the findings as data, use --json.")
    check_outputs([out])
    if device.lower() not in ("auto", "cpu"):
        from dgcli.core.devices import find_device

        find_device(device)
    outcomes: list[Outcome] = []
    top = bug_report.heading(device)
    for position, name in enumerate(names):
        now, (own, *later) = time.time(), (PARTS[other].share for other in names[position:])
        deadline = end - _RESERVED * (end - now) * sum(later) / (own + sum(later))
        say(f"Checking {name} ({position + 1} of {len(names)}), for at most {max(deadline - now, 0):.0f} s")
        outcomes.append(_run(name, device, deadline))
        with writing_outputs([out]):
            write_text(out, bug_report.render(top, outcomes, [n for n in PARTS if n not in names[: position + 1]]))
    return outcomes


def _run(name: str, device: str, deadline: float) -> Outcome:
    started = time.time()
    with tempfile.TemporaryDirectory(prefix="dgcli-check-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        search = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": search}
        for kind, own, variable in folders():  # the user's own are only looked at
            environment[variable] = str(own.absolute() if name == "installation" else folder / kind)
        command = [sys.executable, "-P", "-m", "dgcli.doctor.part", PARTS[name].function, device, str(deadline)]
        with (folder / "log").open("wb") as log:
            status = _wait(psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log), deadline)
        lines = _read(folder / FINDINGS).split("\n")[:-1]  # a killed part can leave half a line
        said = _read(folder / "log").strip().splitlines()
        findings = [Finding(**json.loads(line)) for line in lines]
    if status is None:
        findings.append(Finding(name, "stopped at its time limit", f"Run it alone: --part {name}, or raise --minutes"))
    elif status:
        findings.append(Finding(name, f"ended with status {status}: {''.join(said[-1:])}", BUG))
    return Outcome(name, findings, time.time() - started, "\n".join(line[:200] for line in said[-_LOG_LINES:]))


def _wait(process: psutil.Popen, deadline: float) -> int | None:
    """Its status, or None if the time was up. Either way, all that it started has ended."""
    family: set[psutil.Process] = {process}
    try:
        while True:
            with suppress(psutil.NoSuchProcess):
                family.update(process.children(recursive=True))
            if (status := process.poll()) is not None or time.time() >= deadline:
                return status
            time.sleep(_POLL_SECONDS)
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        with suppress(psutil.TimeoutExpired):  # a failed GPU can hold a process even now
            process.wait(_EXIT_SECONDS)


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
