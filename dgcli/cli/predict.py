"""`dgcli predict`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_table, suggest
from dgcli.core.log import say

if TYPE_CHECKING:
    from dgcli.inference.predict import Prediction


def command(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    paths: Annotated[list[Path], typer.Argument(help="Images, or folders of them.")],
    top: Annotated[int, typer.Option(help="How many classes to give for each image.")] = 1,
    skip_bad: Annotated[
        bool,
        typer.Option("--skip-bad", help="Exit with 0, not 2, when some images cannot be read. They are still named."),
    ] = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Classify image files or folders.

    \b
    dgcli predict runs/my-run bird.jpg
    dgcli predict runs/my-run photos/ --top 3 --json
    """
    from dgcli.inference.predict import SomeUnreadable, predict
    from dgcli.runs.folder import find_run

    opened = find_run(run)
    say(f"Predicting with {opened.path}")
    try:
        predictions = predict(opened, paths, top=top, device=device, skip_bad=skip_bad)
    except SomeUnreadable as error:
        _print_predictions(error.predictions, as_json)
        raise
    _print_predictions(predictions, as_json)
    suggest(shlex.join(["dgcli", "explain", "--run", str(opened.path), str(paths[0])]))


def _print_predictions(predictions: list["Prediction"], as_json: bool) -> None:
    if as_json:
        print_json(predictions)
    else:
        rows = [[p["path"], guess["label"], percent(guess["probability"])] for p in predictions for guess in p["top"]]
        print_table(["Image", "Class", "%"], rows)
