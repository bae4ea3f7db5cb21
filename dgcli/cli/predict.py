"""`dgcli predict`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_table, suggest
from dgcli.core.csv_text import csv_text
from dgcli.core.errors import UserError
from dgcli.core.files import write_text
from dgcli.core.log import say
from dgcli.core.messages import counted
from dgcli.core.ownership import check_outputs, writing_outputs
from dgcli.core.shell import shell_command

if TYPE_CHECKING:
    from dgcli.inference.predict import Prediction


def command(
    run: options.Run,
    paths: options.ImagePaths,
    top: Annotated[int, typer.Option(help="How many classes to give for each image.")] = 1,
    out: Annotated[Path | None, typer.Option(help="Write the predictions to this CSV file.")] = None,
    skip_bad: options.SkipBad = False,
    abstain_rate: options.AbstainRate = None,
    min_confidence: options.MinConfidence = 0.0,
    recall: options.Recall = None,
    precision: Annotated[
        str | None, typer.Option(help="The backbone's precision: give float32 to override a run's half precision.")
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Classify image files or folders.

    dgcli predict runs/my-run bird.jpg
    dgcli predict runs/my-run photos/ --top 3 --json
    dgcli predict runs/my-run photos/ --out answers.csv --min-confidence 0.9

    Each prediction has a calibrated confidence, and says whether the model abstains on that image.
    """
    from dgcli.inference.predict import UnreadableImages, predict
    from dgcli.runs.folder import find_run

    if out and out.suffix.lower() != ".csv":
        raise UserError(f"--out {out} must be a .csv file. For JSON, use --json.")
    check_outputs([out] if out else [])
    folder = find_run(run)
    say(f"Predicting with {folder.path}")
    try:
        predictions = predict(
            folder,
            paths,
            top=top,
            device=device,
            skip_bad=skip_bad,
            abstain_rate=abstain_rate,
            min_confidence=min_confidence,
            recall=options.parse_recall(recall),
            precision=precision,
        )
    except UnreadableImages as error:
        _output(error.predictions, out, as_json)
        raise
    _output(predictions, out, as_json)
    suggest(shell_command(["dgcli", "explain", "--run", folder.path, paths[0]]))


def _output(predictions: list["Prediction"], out: Path | None, as_json: bool) -> None:
    if out:
        with writing_outputs([out]):
            write_text(out, csv_text(_csv_rows(predictions)))
        abstentions = sum(prediction["abstain"] for prediction in predictions)
        say(f"Wrote {counted(len(predictions), 'row')} to {out}; {abstentions:,} abstain.")
    if as_json:
        print_json(predictions)
    elif not out:
        print_table(["Image", "Class", "%", "Confidence %", "Abstains"], _table_rows(predictions))


def _table_rows(predictions: list["Prediction"]) -> Iterator[list[str]]:
    for row in predictions:
        abstains = "yes" if row["abstain"] else ""
        yield [row["path"], row["label"], percent(row["probability"]), percent(row["confidence"]), abstains]
        for guess in row["top"][1:]:
            yield [row["path"], guess["label"], percent(guess["probability"]), "", ""]


def _csv_rows(predictions: list["Prediction"]) -> Iterator[list[object]]:
    header: list[object] = ["path", "label", "probability", "confidence", "abstain"]
    for rank in range(2, len(predictions[0]["top"]) + 1):
        header += [f"label_{rank}", f"probability_{rank}"]
    yield [*header, "familiarity"]
    for row in predictions:
        cells = [row["path"], row["label"], row["probability"], row["confidence"], str(row["abstain"]).lower()]
        for guess in row["top"][1:]:
            cells += [guess["label"], guess["probability"]]
        yield [*cells, row["familiarity"]]
