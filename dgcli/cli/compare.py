"""`dgcli compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_line, print_table
from dgcli.core.errors import UserError

if TYPE_CHECKING:
    from dgcli.inference.compare import Comparison


def command(
    run: Annotated[Path, typer.Argument(help="The new run's folder.")],
    other: Annotated[
        list[Path] | None, typer.Argument(help="The old run's folder; with --figures, any number of runs.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="A prepared dataset. By default, the new run's.")] = None,
    domain: Annotated[
        list[str] | None, typer.Option(help="A domain to score or plot; repeat for more. By default, all.")
    ] = None,
    figures: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Write t-SNE plots, heat maps and class-centre distances here, in place of scores."
        ),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(help="With --figures, a run's name; repeat for each run. By default, its method."),
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(help="With --figures, an image of the dataset for the heat maps; repeat for more."),
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compare two models' accuracy, or plot several side by side.

    dgcli compare runs/second runs/first
    dgcli compare runs/erm runs/coral runs/ridg --figures figures

    The two models are scored on the images that neither was trained on.
    """
    runs = [run, *(other or ())]
    if figures is None:
        if label or image:
            raise UserError(f"{'--label' if label else '--image'} is for the figures. Add --figures FOLDER.")
        if len(runs) != 2:
            raise UserError(
                f"Scores compare two runs, not {len(runs)}. Give two, or add --figures FOLDER to draw them."
            )
        from dgcli.inference.compare import compare

        _print_scores(compare(runs[0], runs[1], dataset=dataset, domains=domain or (), device=device), as_json)
        return

    if dataset:
        raise UserError("--figures draws the runs' own dataset. Leave out --dataset.")
    from dgcli.explain.side_by_side import draw_side_by_side

    drawn = draw_side_by_side(
        runs, figures, labels=label or (), domains=domain or (), images=image or (), device=device
    )
    if as_json:
        print_json(drawn)
    else:
        print_table(["Label", "Run"], drawn["runs"].items(), f"Side by side on {drawn['dataset']}")
        print_line("\n".join(drawn["files"]))


def _print_scores(result: "Comparison", as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    rows = [
        [
            name,
            f"{scores['n']:,}",
            percent(scores["accuracy"]),
            percent(scores["other_accuracy"]),
            scores["gained"],
            scores["lost"],
            f"{scores['p_value']:.2g}",
        ]
        for name, scores in [*result["domains"].items(), ("All", result)]
    ]
    title = f"{result['run']} (new) and {result['other']} (old), on what neither trained on in {result['dataset']}"
    print_table(["Domain", "Images", "New %", "Old %", "Gained", "Lost", "p"], rows, title)
    better = "new" if result["gained"] > result["lost"] else "old"
    print_line(f"The {better} model is better." if result["p_value"] < 0.05 else "There is no clear difference.")
    if result["seen_unlabelled"]:
        print_line(f"A model has learnt from {result['seen_unlabelled']:,} of these images, without their labels.")
    if result["validation_images"]:
        print_line(
            f"{result['validation_images']:,} of these are validation images, which helped to select a model's step."
        )
