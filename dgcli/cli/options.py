"""Flags that several commands share."""

from typing import Annotated

import typer

from dgcli.core.errors import UserError

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
Preset = Annotated[str | None, typer.Option(help="A named set of settings; see `dgcli list presets`.")]
Backbone = Annotated[
    str | None, typer.Option(help="A timm name, open_clip:MODEL/TAG, hf:REPO, tiny-cnn, or a local file or folder.")
]
Frozen = Annotated[
    bool | None, typer.Option("--frozen/--no-frozen", help="Train on cached features of a frozen backbone.")
]
Steps = Annotated[int | None, typer.Option(help="Number of updates.")]
ImageSize = Annotated[int | None, typer.Option(help="Side of the network's input, in pixels.")]
BatchSize = Annotated[int | None, typer.Option(help="Images from each source domain per step.")]
Seed = Annotated[int | None, typer.Option(help="Run seed. By default, the one a sweep gives this job.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting or hyper-parameter; repeat for more."),
]


def parse_overrides(pairs: list[str] | None) -> dict[str, str]:
    overrides = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set {pair!r} is not of the form KEY=VALUE. For example: --set lr=1e-4")
        overrides[key.strip()] = value.strip()
    return overrides


def split_names(values: list[str] | None) -> tuple[str, ...]:
    """A flag that can be repeated, or given as a list with commas."""
    return tuple(name.strip() for value in values or [] for name in value.split(",") if name.strip())
