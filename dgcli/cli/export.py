"""`dgcli export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_line, print_table

if TYPE_CHECKING:
    from dgcli.exporting.agreement import Fidelity


def command(
    run: options.RunOrNewest = None,
    out: Annotated[Path, typer.Option(help="The ONNX file to write.")] = Path("model.onnx"),
    abstain_rate: options.AbstainRate = None,
    min_confidence: options.MinConfidence = 0.0,
    recall: options.Recall = None,
    small: Annotated[bool, typer.Option("--small", help="Distil the model into a small, fast network.")] = False,
    images: Annotated[
        list[Path] | None,
        typer.Option(help="--small: unlabelled images of the site, or a folder of them; repeat for more."),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="--small: about how long to train. By default 10.")] = None,
    min_agreement: Annotated[
        float | None, typer.Option(help="--small: refuse a copy that agrees with the run on less. By default 0.9.")
    ] = None,
    device: Annotated[
        str, typer.Option(help="--small: the device to train on: auto, cpu, cuda, cuda:N or mps.")
    ] = "auto",
    as_json: options.Json = False,
) -> None:
    """Export a model as one ONNX file.

    dgcli export
    dgcli export runs/my-run --out model.onnx
    dgcli export runs/my-run --small --images new-site/ --recall defect=0.95

    The file runs without dgcli or PyTorch. Its outputs are checked against the run's.
    """
    from dgcli.exporting.export import export

    result = export(
        run,
        out=out,
        abstain_rate=abstain_rate,
        min_confidence=min_confidence,
        recall=options.parse_recall(recall),
        small=small,
        images=images or (),
        minutes=minutes,
        min_agreement=min_agreement,
        device=device,
    )
    if as_json:
        print_json(result)
        return
    wrote = f"Wrote {result['file']} ({result['bytes'] / 1e6:,.1f} MB)."
    if "small" in result:
        _print_fidelity(wrote, result["small"])
    else:
        print_line(
            f"{wrote} On {result['checked_images']} images, its probabilities are within "
            f"{result['largest_difference']:.1e} of the run's in float32."
        )
    size = result["resize"]["size"]
    print_line(
        f"Input: pixels, uint8 RGB, N × {size} × {size} × 3. {result['resize']['rule']}\n"
        f"Outputs: {', '.join(result['outputs'])}. The metadata has the classes and this rule."
    )


def _print_fidelity(wrote: str, fidelity: "Fidelity") -> None:
    weights = "8-bit" if fidelity["quantized"] else "32-bit"
    print_line(
        f"{wrote} It has {weights} weights, and takes {fidelity['milliseconds']:.1f} ms for one image here, where the "
        f"run takes {fidelity['run_milliseconds']:.1f}."
    )
    rows = []
    for part in fidelity["held_out"]:
        agreements = (part["agreement"], part["balanced_agreement"])
        accuracies = (part.get("balanced_accuracy"), part.get("run_balanced_accuracy"))
        rows.append([part["name"], f"{part['images']:,}", *map(percent, agreements + accuracies)])
    header = ["Images", "Count", "Agreement", "By class", "Balanced accuracy", "The run's"]
    print_table(header, rows, "On images that it did not learn from, %")
