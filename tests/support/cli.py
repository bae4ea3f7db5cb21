"""Running dgcli as a user does."""

import contextlib
import io
import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from unittest import mock

from dgcli.cli.main import main
from dgcli.core.process import STOP_SIGNALS


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _checked(outcome, status):
    assert "Traceback" not in outcome.err, outcome.err
    assert outcome.status == status, outcome.err
    return outcome


def dgcli(*arguments, status=0):
    """The real entry point in this process, which saves the seconds that importing torch takes."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    with (
        mock.patch.object(sys, "argv", ["dgcli", *map(str, arguments)]),
        mock.patch.object(sys, "unraisablehook", sys.unraisablehook),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return _checked(Outcome(code, out.getvalue(), err.getvalue()), status)


def run_warnings(result):
    """A result's warnings, without those that a model of a few steps earns by being weak."""
    return [warning for warning in result["warnings"] if warning not in result["weaknesses"]]


def command_line(*arguments):
    return [sys.executable, "-m", "dgcli", *map(str, arguments)]


def dgcli_process(*arguments, status=0, **options):
    done = subprocess.run(command_line(*arguments), capture_output=True, encoding="utf-8", timeout=600, **options)
    return _checked(Outcome(done.returncode, done.stdout, done.stderr), status)
