"""Finding the folder of the run that a request asks for, and checking that a folder holds that run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgcli.config.names import SettingNames
from dgcli.config.request import Request
from dgcli.config.resolve import resolve, resolve_for_device
from dgcli.config.run_config import RunConfig
from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.names import slug
from dgcli.core.paths import runs_dir
from dgcli.dataset.manifest import Dataset
from dgcli.runs.folder import RECORD, RunFolder
from dgcli.runs.records import RunRecord

if TYPE_CHECKING:
    import torch

Changes = dict[str, tuple[Any, Any]]
"""By name, a value in a stored run and the value that differs from it."""

_DIGEST_LENGTH = 6


def locate_run(
    request: Request,
    dataset: Dataset,
    device: torch.device,
    *,
    out: Path | None = None,
    restart: bool = False,
    preset_changes: Mapping[str, Any] | None = None,
) -> tuple[RunFolder, RunConfig]:
    """Returns the folder and the config of the run that a request asks for.

    The same request always leads to the same folder, also on a machine with other defaults. If it has begun a run
    there, the config is the stored one, unless the run is to `restart`.
    """
    if out:
        run = RunFolder(out)
        run.check_ours()
    else:
        begun = next(_runs_begun_by(request, dataset), None)
        if begun is None:
            config = resolve_for_device(request, dataset, device, preset_changes)
            run = _default_run(config)
            if not run.record_file.exists():
                return run, config
        else:
            run = begun
    if restart or not run.record_file.exists():
        return run, resolve_for_device(request, dataset, device, preset_changes)
    if run.record.request == request:
        return run, run.record.config(dataset)
    config = resolve_like(run.record, request, dataset, preset_changes)
    if _differs_only_in_defaults(run.record, config):
        return run, RunConfig.from_dict(dict(run.record.before_search()) | {"request": request}, dataset)
    return run, config


def _differs_only_in_defaults(record: RunRecord, config: RunConfig) -> bool:
    """Returns whether a config is a stored run's request in other words, after a change to its preset's values."""
    changed = changed_settings(record, config)
    if not changed or _identity(dict(record)) != _identity(config.to_dict()):
        return False
    names = SettingNames(config.methods)
    return not any(names.stored_name(typed) in changed for typed, _ in config.request.typed_settings())


def resolve_like(
    record: RunRecord, request: Request, dataset: Dataset, preset_changes: Mapping[str, Any] | None = None
) -> RunConfig:
    """Returns what a request means today, on a machine like the one that began a run."""
    precision = record.settings["precision"]
    return resolve(request, dataset, preset=record.preset, precision=precision, preset_changes=preset_changes)


def changed_settings(record: RunRecord, config: RunConfig) -> Changes:
    """Returns the settings and hyper-parameters in which a config differs from a stored run of the same methods."""
    record = record.before_search()
    stored = record.settings | record.hparams
    asked = config.values
    return {name: (stored[name], value) for name, value in asked.items() if name in stored and stored[name] != value}


def describe_changes(changes: Changes) -> str:
    """Returns the changes as a list for a message."""
    return ", ".join(f"{name}={stored} (now {asked})" for name, (stored, asked) in changes.items())


def check_same_run(run: RunFolder, config: RunConfig, remedy: str = "Choose another --out.") -> None:
    """Raises `UserError`, which names the differences, unless the folder holds the run that the config defines."""
    record = run.record
    stored = _defining_fields(dict(record))
    asked = _defining_fields(config.to_dict())
    changes = {name: (stored[name], value) for name, value in asked.items() if stored[name] != value}
    same_methods = record.algorithm == config.algorithm
    if same_methods:
        changes |= changed_settings(record, config)
    differences = [f"{name} is {there!r} there and {here!r} here" for name, (there, here) in changes.items()]
    if same_methods and not record.matches_code(config.code):
        edited = {name for name, _ in record.code.items() ^ config.code.items()}
        differences.append(f"{' and '.join(sorted(edited))} has been edited since")
    if differences:
        raise UserError(f"{run.path} holds another run: {'; '.join(differences)}. {remedy}")
    if record.code != config.code:
        warn(f"{run.path} did not record a digest of {', '.join(config.code)}. After an edit, choose another --out.")


def _defining_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **{name: fields[name] for name in ("algorithm", "preset", "trial", "draw", "seed", "sources", "targets")},
        "the dataset": fields["dataset"]["name"],
        "the dataset's fingerprint": fields["dataset"]["fingerprint"][:12],
        "--track-target": fields["request"].track_target,
    }


def _default_folder(config: RunConfig) -> Path:
    domains = f"from-{config.sources[0]}" if len(config.sources) == 1 else "+".join(config.targets)
    words = [slug(config.dataset.name), slug(config.algorithm), slug(domains or "all"), f"t{config.request.trial}"]
    return runs_dir() / "-".join([*words, config.digest[:_DIGEST_LENGTH]])


def _default_run(config: RunConfig) -> RunFolder:
    """Returns the run in the config's default folder, or the same run in a folder that ends in another digest."""
    folder = _default_folder(config)
    if not folder.exists():
        pattern = f"{folder.name[:-_DIGEST_LENGTH]}{'?' * _DIGEST_LENGTH}/{RECORD}"
        for file in sorted(folder.parent.glob(pattern)):
            run = RunFolder(file.parent)
            with suppress(UserError):  # another run's damage is no reason to stop this one
                if _identity(dict(run.record)) == _identity(config.to_dict()):
                    return run
    return RunFolder(folder)


def _identity(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that `RunConfig.digest` covers."""
    preset = fields["preset"] if fields["request"].preset else None
    return _defining_fields(fields) | {"preset": preset, "overrides": fields["overrides"], "code": fields["code"]}


def _runs_begun_by(request: Request, dataset: Dataset) -> Iterator[RunFolder]:
    """Yields the runs in their default folders that this very request began, on this dataset and with this code."""
    pattern = f"{slug(dataset.name)}-*-t{request.trial}-{'?' * _DIGEST_LENGTH}/{RECORD}"
    for file in sorted(runs_dir().glob(pattern)):
        run = RunFolder(file.parent)
        is_same_request = False
        with suppress(UserError):  # another run's damage is no reason to stop this one
            is_same_request = run.record.request == request
        if not is_same_request or run.record.dataset["fingerprint"] != dataset.fingerprint:
            continue
        if run.record.matches_code(run.record.config(dataset).code):
            yield run
