"""Every name that a user's command or script can depend on. It runs with any release, in an empty folder."""

import csv
import inspect
import io
import json
from pathlib import Path

import typer

import dgcli as package
from dgcli.cli.main import app
from tests.support.cli import dgcli
from tests.support.toy import FROZEN, toy_folder

_SMALL = (*FROZEN, "--steps", 4, "--set", "init_seed=0", "--device", "cpu")
_TOUR = {
    "prepare": ("prepare", "folder", "--from", "photos", "--captions", "photos", "--name", "mine"),
    "train": ("train", *_SMALL, "--track-target", "--out", "runs/a"),
    "train gvrt": ("train", *_SMALL, "--algo", "gvrt", "--set", "text_encoder=ste", "--out", "runs/b"),
    "train one source": ("train", *_SMALL, "--source", "dark", "--out", "runs/c"),
    "train no target": ("train", *_SMALL, "--target", "none", "--out", "runs/d"),
    "evaluate": ("evaluate", "runs/a"),
    "predict": ("predict", "runs/a", "photos/mid/red/00.png", "--top", 2),
    "explain": ("explain", "--run", "runs/b", "--limit", 4),
    "explain files": ("explain", "photos/mid/red/00.png", "--run", "runs/b", "--out", "why"),
    "score": ("score", "sentences.json", "sentences.json", "--no-meteor"),
    "sweep": ("sweep", *_SMALL, "--dry-run"),
    "merge": ("merge", "runs/a", "runs/b", "--out", "merged"),
    "report": ("report",),
    "list": ("list",),
    "list sweeps": ("list", "sweeps"),
    "list settings": ("list", "settings"),
    "doctor": ("doctor",),
    "cache": ("cache",),
}


def surface():
    """By topic, a sorted list of names."""
    toy_folder(Path("photos"), per_class=5, captions=True)
    Path("sentences.json").write_text(json.dumps({"1": "a red bird", "2": "a blue bird"}), encoding="utf-8")
    printed = {name: dgcli(*command, "--json").json for name, command in _TOUR.items()}
    run = package.open_run("runs/a")
    stored = {"record": run.record, "result": run.result(), "log": run.log()}
    listed = printed["list"] | printed["list sweeps"] | printed["list settings"]
    root = typer.main.get_command(app)
    found = {
        **{f"flags of {name}": _flags(command) for name, command in {"dgcli": root, **root.commands}.items()},
        **{f"keys of {name}": _keys(value) for name, value in (printed | stored).items()},
        **{f"parameters of {name}": _parameters(getattr(package, name)) for name in package.__all__},
        **{topic: [row["name"] for row in rows] for topic, rows in listed.items() if topic != "runs"},
        "hyper-parameters": [f"{row['name']} {h['name']}" for row in listed["algorithms"] for h in row["hparams"]],
        "caches": [row["name"] for row in printed["cache"]],
        "csv columns": map(str, enumerate(next(csv.reader(io.StringIO(dgcli("report", "--format", "csv").out))))),
    }
    return {topic: sorted(set(names)) for topic, names in found.items()}


def _flags(command):
    options = [one for one in command.params if one.param_type_name == "option"]
    return [f"{flag}{'' if one.is_flag else ' VALUE'}" for one in options for flag in (*one.opts, *one.secondary_opts)]


def _keys(value, prefix=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix}{key}"
            yield from _keys(inner, f"{prefix}{key}.")
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(inner, prefix)


def _parameters(function):
    """By name, and by position where they can be given so."""
    if isinstance(function, type) and issubclass(function, Exception):
        return []
    parameters = inspect.signature(function).parameters.values()
    by_position = [f"{n}: {one.name}" for n, one in enumerate(parameters) if one.kind == one.POSITIONAL_OR_KEYWORD]
    return [*(one.name for one in parameters), *by_position]
