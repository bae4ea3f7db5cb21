"""The `dgcli` command: its subcommands, and how errors become messages and exit codes.

Command files import their work inside the function, so that `--help` starts at once. A command's docstring is its help:
a summary, a paragraph of examples, and any further paragraphs.
"""

import io
import sys
from typing import Annotated, NoReturn

import typer

from dgcli.cli import (
    adapt,
    audit,
    cache,
    compare,
    demo,
    doctor,
    evaluate,
    explain,
    export,
    list,
    merge,
    predict,
    prepare,
    report,
    score,
    shift,
    sweep,
    train,
)
from dgcli.cli.help import Command, Group
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import console, keep_to_console
from dgcli.core.process import keep_freed_memory, skip_the_last_collection, stop_as_on_ctrl_c
from dgcli.core.space import DISK_FULL, describe_full_disk
from dgcli.core.tables import printable_lines

COMMANDS = (
    *(prepare, audit, train, evaluate, compare, explain, predict, shift, adapt, export),
    *(score, sweep, merge, report, list, demo, doctor, cache),
)
_WRONG_PATH = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)

app = typer.Typer(cls=Group, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _module in COMMANDS:
    app.command(_module.__name__.rpartition(".")[2], cls=Command)(_module.command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"dgcli {version('dgcli')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train an image classifier on some domains, measure it on one it has never seen, and explain its decisions.

    dgcli demo
    dgcli prepare cub-dg
    dgcli train --algo ridg
    dgcli explain
    dgcli report
    """


def _describe_os_error(error: OSError) -> str:
    if error.errno in DISK_FULL:
        return describe_full_disk(error)
    where = f" ({error.filename})" if error.filename else ""
    return f"{error.strerror or error}{where}. Check the path and its permissions, then run the same command again."


def _describe_device_error(error: Exception) -> str | None:
    """Explains a full device, or gives `doctor`'s remedy for a GPU that PyTorch cannot use. Returns None otherwise."""
    if "torch" not in sys.modules:
        return None
    from dgcli.core import devices

    if devices.is_out_of_memory(error):
        return devices.MEMORY_ADVICE
    if isinstance(error, RuntimeError) and devices.lacks_kernels(error):
        error = devices.UnusableGpu("cuda", str(error))
    if not isinstance(error, devices.UnusableGpu):
        return None
    from dgcli.doctor.hardware import examine_devices

    findings = examine_devices(error.device) if devices.usable_gpus() else []
    fix = next((finding.fix for finding in findings if finding.fix), None)
    return f"{error} It advises:\n{fix}" if fix else str(error)


def _fail(message: str, status: int) -> NoReturn:
    console.print(f"Error: {printable_lines(message)}", style="red", soft_wrap=True)
    sys.exit(status)


def main() -> None:
    """Runs the command line. It exits with 2 for wrong input, 1 for any other failure, and 130 if interrupted."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    stop_as_on_ctrl_c()
    keep_to_console()
    keep_freed_memory()
    skip_the_last_collection()
    try:
        app(prog_name="dgcli")
    except UserError as error:
        _fail(str(error), 2)
    except DgcliError as error:
        _fail(_describe_device_error(error) or str(error), 1)
    except OSError as error:
        _fail(_describe_os_error(error), 2 if isinstance(error, _WRONG_PATH) else 1)
    except (RuntimeError, MemoryError) as error:
        explanation = _describe_device_error(error)
        if not explanation:
            raise
        _fail(explanation, 1)
    except KeyboardInterrupt:
        sys.exit(130)
