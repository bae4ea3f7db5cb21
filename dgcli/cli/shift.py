"""`dgcli shift`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_line, print_table, suggest
from dgcli.core.messages import counted
from dgcli.core.shell import shell_command

if TYPE_CHECKING:
    from dgcli.inference.shift import Shift


def command(
    run: options.Run,
    paths: options.ImagePaths,
    strangest: Annotated[int, typer.Option(help="How many images to list, highest outlier score first.")] = 10,
    skip_bad: options.SkipBad = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Detect distribution shift in unlabelled images.

    dgcli shift runs/my-run this-week/

    It also estimates the model's accuracy on those images.
    """
    from dgcli.inference.images import given_images
    from dgcli.inference.predict import load
    from dgcli.runs.folder import find_run

    images = given_images(paths)  # a mistyped path is refused before the model is loaded
    folder = find_run(run)
    result = load(folder, device=device).shift(images, strangest=strangest, skip_bad=skip_bad)
    if as_json:
        print_json(result)
    else:
        _print(result)
    if result["shifted"] and not folder.record.transductive:
        adapted = folder.record.adapted
        suggest(shell_command(["dgcli", "adapt", adapted.run if adapted else folder.path, *paths]))


def _print(result: "Shift") -> None:
    if result["shifted"]:
        print_line(f"Shifted: {' and '.join(result['signs'])}.")
    else:
        print_line("No shift was found." if result["enough_images"] else "A shift cannot be judged.")
    estimate = result["estimated_accuracy"]
    low = max(estimate - result["margin"], 0)
    high = min(estimate + result["margin"], 1)
    print_line(
        f"Estimated accuracy on {counted(result['images'], 'image')}: from {low:.0%} to {high:.0%}. The model's "
        f"confidence suggests {percent(estimate)}%, against {percent(result['validation_accuracy'])}% in validation. "
        f"It abstains on {percent(result['abstained'])}%.\n"
    )
    rows = [
        [outlier["path"], outlier["label"], percent(outlier["confidence"]), percent(outlier["strangeness"])]
        for outlier in result["strangest"]
    ]
    if rows:
        print_table(["Image", "Class", "Confidence %", "Outlier percentile"], rows, "The highest outlier scores")
    for note in result["notes"]:
        print_line(note)
