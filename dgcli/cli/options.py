"""Arguments and flags that several commands share."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from dgcli.core.errors import UserError
from dgcli.core.shell import quote

Run = Annotated[Path, typer.Argument(help="A run's folder.")]
RunOrNewest = Annotated[Path | None, typer.Argument(help="A run's folder. By default, the newest.")]
ImagePaths = Annotated[list[Path], typer.Argument(help="Images, or folders of them.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, typer.Option(help="The device to compute on: auto, cpu, cuda, cuda:N or mps.")]
Preset = Annotated[
    str | None,
    typer.Option(help="A set of settings from `dgcli list presets`. By default, chosen by dataset and device."),
]
Backbone = Annotated[
    str | None,
    typer.Option(help="The network: a timm name, open_clip:MODEL/TAG, hf:REPO, tiny-cnn, mnist-cnn, or a path."),
]
Frozen = Annotated[
    bool | None,
    typer.Option("--frozen/--no-frozen", help="Train on a frozen backbone's cached features, or fine-tune it."),
]
Steps = Annotated[int | None, typer.Option(help="Number of training steps. By default, the preset's.")]
ImageSize = Annotated[int | None, typer.Option(help="Side of the square input, in pixels. By default, the preset's.")]
BatchSize = Annotated[
    int | None, typer.Option(help="Images per step from each source domain; on WILDS, in the whole batch.")
]
Minutes = Annotated[
    float | None, typer.Option(help="About how long the preset auto may search and train. By default, about 20.")
]
Augment = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE.py",
        help="Fine-tune with these augmentations, such as stain or flip+rotate+zoom, or with your own function.",
    ),
]
Seed = Annotated[
    int | None, typer.Option(help="Seed of the initial weights and the batches. By default, derived as in DomainBed.")
]
SkipBad = Annotated[
    bool, typer.Option("--skip-bad", help="Exit with 0, not 2, when some images cannot be read. They are still named.")
]
AbstainRate = Annotated[
    float | None,
    typer.Option(
        help="Abstain on unfamiliar images, at the threshold that rejects this share of the validation images. "
        "By default 0.05."
    ),
]
MinConfidence = Annotated[float, typer.Option(help="Also abstain below this confidence, from 0 to 1.")]
Recall = Annotated[
    str | None,
    typer.Option(metavar="CLASS=SHARE", help="Move a class's threshold so that this share of it is found: fox=0.95."),
]
Encoding = Annotated[
    str | None, typer.Option(help="Encoding of your text files, such as utf-8, cp1250 or gbk. By default, detected.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=COLUMN", help="Give a table's columns their roles, as in path=id,label=breed."),
]
Log = Annotated[
    list[str] | None, typer.Option(help="Send the training curves to tensorboard or wandb; repeat it for both.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Give a value to a setting from `dgcli list settings`, or to a hyper-parameter; repeat for more.",
    ),
]


def parse_overrides(pairs: list[str] | None) -> dict[str, str]:
    """Parses the KEY=VALUE pairs of `--set`, and refuses a key that is given two different values."""
    overrides: dict[str, str] = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        key = key.strip()
        value = value.strip()
        if not equals or not key:
            raise UserError(f"--set {pair!r} is not of the form KEY=VALUE. For example: --set lr=1e-4")
        if overrides.setdefault(key, value) != value:
            raise UserError(
                f"--set {key} is given twice, as {overrides[key]} and {value}. Keep one, or compare them with "
                f"`dgcli sweep --grid {quote(f'{key}={overrides[key]},{value}')}`."
            )
    return overrides


def parse_recall(text: str | None) -> dict[str, float] | None:
    """Parses the value of `--recall`. The share may be a percentage, and may have a decimal comma."""
    if text is None:
        return None
    name, _, share = text.rpartition("=")
    share = share.strip().replace(",", ".")
    with suppress(ValueError):
        if name.strip():
            return {name.strip(): float(share[:-1]) / 100 if share.endswith("%") else float(share)}
    raise UserError(f"--recall {text!r} is not of the form CLASS=SHARE. For example: --recall fox=0.95")


def split_names(values: list[str] | None) -> tuple[str, ...]:
    """Returns the names from a flag that can be repeated, or given a list with commas."""
    names = ",".join(values or []).split(",")
    return tuple(name.strip() for name in names if name.strip())
