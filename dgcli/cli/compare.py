"""`dgcli compare`."""

from pathlib import Path
from typing import Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_line, print_table


def command(
    run: Annotated[Path, typer.Argument(help="The new run's folder.")],
    other: Annotated[Path, typer.Argument(help="The old run's folder.")],
    dataset: Annotated[str | None, typer.Option(help="A prepared dataset. By default, the new run's.")] = None,
    domain: Annotated[list[str] | None, typer.Option(help="Domains to score. By default, all.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Score two models on the images that neither was trained on.

    \b
    dgcli compare runs/second runs/first
    """
    from dgcli.inference.compare import compare

    result = compare(run, other, dataset=dataset, domains=domain or (), device=device)
    if as_json:
        print_json(result)
        return
    rows = [
        [
            name,
            f"{s['n']:,}",
            percent(s["accuracy"]),
            percent(s["other_accuracy"]),
            s["gained"],
            s["lost"],
            f"{s['p_value']:.2g}",
        ]
        for name, s in [*result["domains"].items(), ("All", result)]
    ]
    title = f"{result['run']} (new) and {result['other']} (old), on what neither trained on in {result['dataset']}"
    print_table(["Domain", "Images", "New %", "Old %", "Gained", "Lost", "p"], rows, title)
    better = "new" if result["gained"] > result["lost"] else "old"
    print_line(f"The {better} model is better." if result["p_value"] < 0.05 else "There is no clear difference.")
    if result["validation_images"]:
        print_line(
            f"{result['validation_images']:,} of these are validation images, which helped to select a model's step."
        )
