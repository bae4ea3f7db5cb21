"""`dgcli train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_line, suggest
from dgcli.core.messages import first_few
from dgcli.core.shell import quote

if TYPE_CHECKING:
    from dgcli.runs.public import TrainResult
    from dgcli.runs.records import Scores

_RECALLS_SHOWN = 10


def command(
    algo: Annotated[
        str | None,
        typer.Option(
            help="A method from `dgcli list`, a .py file, or several joined by +. By default, the preset's or ERM."
        ),
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="A prepared dataset. By default, the one prepared last.")] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="A domain to hold out; repeat for more. By default, the last. `none` trains on all."),
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option(help="A domain to train on; repeat for more. Without --target, the others are held out."),
    ] = None,
    preset: options.Preset = None,
    backbone: options.Backbone = None,
    frozen: options.Frozen = None,
    steps: options.Steps = None,
    image_size: options.ImageSize = None,
    batch_size: options.BatchSize = None,
    minutes: options.Minutes = None,
    augment: options.Augment = None,
    trial: Annotated[
        int | None, typer.Option(help="The trial's number, which seeds the validation split and the run. By default 0.")
    ] = None,
    draw: Annotated[
        int | None, typer.Option(help="The number of a random hyper-parameter draw. By default 0, which draws nothing.")
    ] = None,
    seed: options.Seed = None,
    overrides: options.Overrides = None,
    track_target: Annotated[
        bool,
        typer.Option(
            "--track-target", help="Log target accuracy at each evaluation, for leave-one-out and oracle selection."
        ),
    ] = False,
    config: Annotated[
        Path | None,
        typer.Option(help="Read settings from a TOML, YAML or JSON file, or a run's folder. Flags override them."),
    ] = None,
    encoding: options.Encoding = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Replace the run, and train it from its first step.")
    ] = False,
    log: options.Log = None,
    device: options.Device = "auto",
    devices: Annotated[
        int | None,
        typer.Option(help="Number of data-parallel GPUs or CPU processes. By default 1, or torchrun's count."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Number of threads that load images. It does not change the result.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder. By default, a new one under runs/.")] = None,
    as_json: options.Json = False,
) -> None:
    """Train one model, and test it on a held-out domain.

    dgcli train --algo ridg
    dgcli train --algo ridg+swad --dataset pacs --target sketch --preset ridg-paper
    dgcli train --target none --minutes 5
    dgcli train --algo ./method.py --log tensorboard

    The checkpoint is selected on the source domains' validation images. The same command again resumes an unfinished
    run, and reports a finished one.
    """
    from dgcli.config.request import Request
    from dgcli.distributed.launch import is_torchrun_follower, torchrun_size
    from dgcli.runs.config_files import read_request
    from dgcli.training.train import train

    flags: dict[str, Any] = {
        "algo": algo,
        "dataset": dataset,
        "targets": tuple(target or ()),
        "sources": tuple(source or ()),
        "preset": preset,
        "backbone": backbone,
        "frozen": frozen,
        "steps": steps,
        "image_size": image_size,
        "batch_size": batch_size,
        "minutes": minutes,
        "augment": augment,
        "trial": trial,
        "draw": draw,
        "seed": seed,
        "overrides": options.parse_overrides(overrides),
        "track_target": track_target or None,
    }
    # Only the flags that were given override a config file.
    flags = {name: value for name, value in flags.items() if value not in (None, ())}
    request = read_request(config, flags, device, encoding) if config else Request(**flags)
    trackers = options.split_names(log)
    if devices is None:
        devices = torchrun_size()
    result = train(request, out=out, device=device, workers=workers, restart=restart, log=trackers, devices=devices)
    if devices == 1 or not is_torchrun_follower():
        print_result(result, as_json)


def print_result(result: "TrainResult", as_json: bool) -> None:
    """Prints the accuracies of a trained or merged run, and suggests the next command."""
    if as_json:
        print_json(result)
    else:
        _print_accuracies(result)
    run = quote(result["run"])
    suggest(f"dgcli explain --run {run}" if result["test"] else f"dgcli predict {run} IMAGE")


def _print_accuracies(result: "TrainResult") -> None:
    step = "" if result["selected_step"] is None else f"Selected step {result['selected_step']}. "
    validation = f"Validation accuracy on the sources: {percent(result['validation_accuracy'])}%"
    if result["selection_metric"] == "balanced_accuracy":
        validation += f" (balanced {percent(result['validation_score'])}%)"
    print_line(step + validation)
    remarks = ["transductive"] if result["transductive"] else []
    if result.get("saw_target"):
        remarks.append("seen unlabelled")
    for name, scores in result["test"].items():
        print_scores(name, scores, remarks)
    estimate = result.get("new_source")
    if estimate:
        left_out = ", ".join(f"{name} {percent(accuracy)}%" for name, accuracy in estimate["left_out"].items())
        details = f"left out in turn: {left_out}"
        if "balanced_accuracy" in estimate:
            details = f"balanced {percent(estimate['balanced_accuracy'])}%; {details}"
        print_line(f"Estimated accuracy on a new source: {percent(estimate['accuracy'])}% ({details})")


def print_scores(name: str, scores: "Scores", remarks: list[str]) -> None:
    """Prints a model's scores on one target."""
    details = [f"macro F1 {percent(scores['macro_f1'])}"]
    if "worst_region_accuracy" in scores:
        details.append(f"worst region {percent(scores['worst_region_accuracy'])}%")
    details += [f"{scores['n']:,} images", *remarks]
    print_line(f"Test accuracy on {name}: {percent(scores['accuracy'])}% ({', '.join(details)})")

    figures = [
        f"Balanced accuracy {percent(scores['balanced_accuracy'])}%",
        f"majority baseline {percent(scores['majority_baseline'])}%",
    ]
    if "auroc" in scores:
        figures.append(f"AUROC {percent(scores['auroc'])}")
    print_line(f"  {', '.join(figures)}")
    lowest_first = sorted(scores["recall"].items(), key=lambda item: item[1])
    recalls = [f"{label} {percent(recall)}%" for label, recall in lowest_first]
    print_line(f"  Recall, lowest first: {first_few(recalls, _RECALLS_SHOWN)}")
