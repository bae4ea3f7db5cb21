"""The `dgcli train` command for a request."""

from collections.abc import Collection
from dataclasses import replace

from dgcli.algorithms.hparams import Common, fields_of
from dgcli.config.request import SETTING_FLAGS, Request
from dgcli.core.shell import shell_command
from dgcli.runs.records import RunRecord


def train_command(request: Request) -> str:
    """Returns the command line, with a flag for each field that is set."""
    words = ["dgcli", "train"]
    for name in ("algo", "dataset", "preset"):
        words += [f"--{name}", getattr(request, name)] if getattr(request, name) else []
    for name in request.targets:
        words += ["--target", name]
    for name in request.sources:
        words += ["--source", name]
    words += ["--trial", str(request.trial)]
    if request.draw:
        words += ["--draw", str(request.draw)]
    for name in ("seed", *SETTING_FLAGS):
        value = getattr(request, name)
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", str(value)]
    for name, value in request.overrides.items():
        words += ["--set", f"{name}={value}"]
    if request.track_target:
        words.append("--track-target")
    return shell_command(words)


def erm_command(record: RunRecord, of_method: Collection[str] = ()) -> str:
    """Returns the command line that trains ERM as a run was, with the settings `of_method` that its method chose."""
    request = record.request
    shared = {*record.settings, *fields_of(Common)}
    overrides = {name: value for name, value in request.overrides.items() if name in shared}
    overrides |= {name: value for name, value in record.settings.items() if name in of_method}
    dataset = request.dataset or record.dataset["name"]
    return train_command(replace(request, algo="erm", dataset=dataset, preset=record.preset, overrides=overrides))
