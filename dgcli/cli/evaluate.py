"""`dgcli evaluate`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from dgcli.cli import options
from dgcli.cli.output import percent, print_json, print_line, print_table, suggest
from dgcli.core.log import say

if TYPE_CHECKING:
    from dgcli.inference.evaluate import Evaluation

_CLASSES_SHOWN = 40
_TITLES = {
    "accuracy": "Accuracy",
    "majority_baseline": "Majority",
    "balanced_accuracy": "Balanced",
    "auroc": "AUROC",
    "macro_f1": "Macro F1",
    "worst_region_accuracy": "Worst region",
}


def command(
    run: options.RunOrNewest = None,
    dataset: Annotated[
        str | None, typer.Option(help="Score on another prepared dataset with the model's classes, and any new ones.")
    ] = None,
    domain: Annotated[
        list[str] | None,
        typer.Option(help="A domain or WILDS split to score; repeat for more. By default, the run's targets."),
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Score a saved model by domain and class.

    dgcli evaluate
    dgcli evaluate runs/my-run --dataset new-camera
    """
    from dgcli.inference.evaluate import evaluate
    from dgcli.runs.folder import find_run

    folder = find_run(run)
    say(f"Evaluating {folder.path} on {dataset or folder.record.dataset['name']}")
    result = evaluate(folder, dataset=dataset, domains=domain or (), device=device)
    if as_json:
        print_json(result)
    else:
        _print_domains(result)
        _print_open_set(result)
        _print_classes(result)
        for file in result["prediction_files"]:
            print_line(f"Leaderboard file: {file}")
    suggest("dgcli report")


def _print_domains(result: "Evaluation") -> None:
    domains: dict[str, Any] = result["domains"]
    titles = {key: title for key, title in _TITLES.items() if any(key in scores for scores in domains.values())}
    rows = []
    for name, scores in domains.items():
        metrics = [percent(scores.get(key)) for key in titles]
        seen = f", {scores['seen_unlabelled']:,} seen unlabelled" if scores["seen_unlabelled"] else ""
        rows.append([name, scores["split"] + seen, f"{scores['n']:,}", *metrics])
    title = "Transductive" if result["transductive"] else None
    print_table(["Domain", "Split", "Images", *titles.values()], rows, title)


def _print_open_set(result: "Evaluation") -> None:
    rows = []
    for name, scores in result["domains"].items():
        if "open_set" in scores:
            part = scores["open_set"]
            fractions = (part["known_accuracy"], part["unknown_recall"], part["h_score"], part["auroc"])
            rows.append([name, f"{part['unknown_images']:,}", *map(percent, fractions)])
    if rows:
        header = ["Domain", "Unknown images", "Known, right", "Unknown, abstains", "H-score", "AUROC"]
        print_table(header, rows, "Open set")


def _print_classes(result: "Evaluation") -> None:
    by_domain = [scores["classes"] for scores in result["domains"].values()]
    classes = sorted(set().union(*by_domain))
    title = "Recall by class"
    if len(classes) > _CLASSES_SHOWN:
        title = f"The {_CLASSES_SHOWN} hardest of {len(classes)} classes (--json has all)"
        classes.sort(key=lambda name: min(accuracies.get(name, 1) for accuracies in by_domain))
    rows = [[name, *(percent(accuracies.get(name)) for accuracies in by_domain)] for name in classes[:_CLASSES_SHOWN]]
    print_table(["Class", *result["domains"]], rows, title)
