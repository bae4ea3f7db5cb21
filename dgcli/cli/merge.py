"""`dgcli merge`."""

from pathlib import Path
from typing import Annotated

import typer

from dgcli.cli import options
from dgcli.cli.train import print_result


def command(
    runs: Annotated[list[Path], typer.Argument(help="Runs, or folders that hold them.")],
    method: Annotated[
        str, typer.Option(help="diwa averages all weights; diwa-restricted only those that help; eoa averages outputs.")
    ] = "diwa",
    device: options.Device = "auto",
    out: Annotated[Path | None, typer.Option(help="The new run's folder. By default, one under runs/.")] = None,
    as_json: options.Json = False,
) -> None:
    """Make one model from several runs with the same split.

    \b
    dgcli merge runs/a runs/b runs/c
    dgcli merge runs/sweep --method eoa

    Averaging weights needs runs that started from the same ones: train them with --set init_seed=0.
    """
    from dgcli.training.merge import merge

    print_result(merge(runs, method=method, out=out, device=device), as_json)
