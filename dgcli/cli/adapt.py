"""`dgcli adapt`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_line, suggest
from dgcli.cli.train import print_scores
from dgcli.core.messages import first_few
from dgcli.core.shell import quote

if TYPE_CHECKING:
    from dgcli.adaptation.adapt import Adaptation

_SHARES_SHOWN = 10


def command(
    run: options.Run,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="The site's unlabelled images, or folders of them. Without any, the run's own target."),
    ] = None,
    labelled: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER|TABLE", help="Labelled images of the site: class folders, or a table of them."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The new run's folder. By default, one under runs/.")] = None,
    method: Annotated[
        str, typer.Option(help="auto takes only steps that the images speak for. Or tent, t3a, centring, coral, adabn.")
    ] = "auto",
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out the images that cannot be read.")] = False,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Fit a model to one site.

    dgcli adapt runs/my-run new-site/ --out runs/new-site
    dgcli adapt runs/my-run new-site/ --labelled checked/ --out runs/new-site

    It learns from the site's unlabelled images, a few labelled ones, or both, and saves a new run. The old run stays
    as it is, and its dataset is not needed.
    """
    from dgcli.adaptation.adapt import adapt

    result = adapt(
        run,
        paths or (),
        labelled=labelled,
        out=out,
        method=method,
        skip_bad=skip_bad,
        columns=columns or (),
        encoding=encoding,
        device=device,
    )
    if as_json:
        print_json(result)
    else:
        _print(result)
    suggest("dgcli report" if result["test"] else f"dgcli predict {quote(result['run'])} IMAGE")


def _print(result: "Adaptation") -> None:
    if result["method"] == "none":
        print_line(f"Kept the model as it is, in {result['run']}. {result['reason']}")
    else:
        print_line(f"Adapted by {result['method']}, in {result['run']}. {result['reason']}")
        print_line(f"{percent(result['changed'])}% of the site's answers changed.")
    largest_first = sorted(result["class_shares"].items(), key=lambda item: -item[1])
    shares = [f"{name} {share:.0%}" for name, share in largest_first]
    print_line(f"The site's class shares, estimated from those answers: {first_few(shares, _SHARES_SHOWN)}")
    expected = result["expected"]
    if expected:
        print_line(
            f"Expected balanced accuracy: {expected['balanced_accuracy']:.0%} (95% interval {expected['low']:.0%} to "
            f"{expected['high']:.0%}), from {result['labelled']:,} labels."
        )
    elif not result["test"]:
        print_line("Without labels, the accuracy there is unknown. Five a class measure it, and help more: --labelled.")
    for name, scores in result["test"].items():
        print_scores(name, scores, ["seen unlabelled"])
