"""`dgcli predict`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_table, suggest
from dgcli.core.log import say


def command(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    paths: Annotated[list[Path], typer.Argument(help="Images, or folders of them.")],
    top: Annotated[int, typer.Option(help="How many classes to give for each image.")] = 1,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Classify image files or folders.

    \b
    dgcli predict runs/my-run bird.jpg
    dgcli predict runs/my-run photos/ --top 3 --json
    """
    from dgcli.inference.predict import predict
    from dgcli.runs.folder import find_run

    opened = find_run(run)
    say(f"Predicting with {opened.path}")
    predictions = predict(opened, paths, top=top, device=device)
    if as_json:
        print_json(predictions)
    else:
        rows = [[p["path"], guess["label"], percent(guess["probability"])] for p in predictions for guess in p["top"]]
        print_table(["Image", "Class", "%"], rows)
    suggest(shlex.join(["dgcli", "explain", "--run", str(opened.path), str(paths[0])]))
