"""Reads the request for `train --config`, from a TOML, JSON or YAML file or from an earlier run."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dgcli.algorithms import registry
from dgcli.config.names import SettingNames
from dgcli.config.request import SETTING_FLAGS, Request
from dgcli.config.resolve import default_preset, resolve_for_device
from dgcli.core.devices import find_device
from dgcli.core.errors import UserError
from dgcli.core.names import find
from dgcli.runs.datasets import dataset_name, open_dataset
from dgcli.runs.folder import RECORD, RunFolder
from dgcli.runs.identity import changed_settings
from dgcli.runs.records import RUN_FORMAT, RunRecord
from dgcli.runs.settings_files import check_size, parse_file

_LANGUAGES = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_ALIASES = {"algorithm": "algo", "target": "targets", "source": "sources", "set": "overrides"}
_FIELDS = {name: name for name in asdict(Request())} | _ALIASES
"""The field of `Request` that each key of a file stands for."""


def read_request(path: Path, flags: Mapping[str, Any], device: str, encoding: str | None = None) -> Request:
    """Returns the request in a config file or a run, overridden by `flags`, the fields that the command line gives."""
    if path.is_dir():
        return _apply_flags(_from_run(path / RECORD, flags, device), flags)
    language = _LANGUAGES.get(path.suffix.lower())
    if language is None:
        raise UserError(f"--config {path} must be a run's folder, or a file that ends in {', '.join(_LANGUAGES)}.")
    content = parse_file(path, language, encoding, "A config has keys such as algo, dataset, target and lr.")
    is_run = content.get("format") == RUN_FORMAT.format.name
    request = _from_run(path, flags, device) if is_run else _from_content(content, path)
    return _apply_flags(request, flags)


def _apply_flags(request: Request, flags: Mapping[str, Any]) -> Request:
    given = flags.get("overrides", {})
    # A setting has one value, whether a flag or --set gives it.
    kept = {key: value for key, value in request.overrides.items() if not find(key, [*given, *flags])}
    cleared: dict[str, Any] = {flag: None for flag in SETTING_FLAGS if find(flag, given)}
    if "targets" in flags or "sources" in flags:  # a choice of domains replaces the file's whole choice
        cleared |= {"targets": (), "sources": ()}
    return replace(request, **{**cleared, **flags, "overrides": kept | given})


def _from_content(content: dict[str, Any], path: Path) -> Request:
    """Builds a request from a file's keys. A key that is not a flag is a setting, and a table holds a method's."""
    check_size(content, path)
    fields: dict[str, Any] = {}
    settings: dict[str, Any] = {}

    def put(table: dict[str, Any], key: str, value: Any) -> None:
        if isinstance(value, dict):
            for inner_key, inner_value in value.items():
                put(table, f"{key}.{inner_key}", inner_value)
        elif key in table:
            raise UserError(f"{path} gives {key} twice, as {table[key]!r} and {value!r}. Keep one.")
        else:
            table[key] = value

    for key, value in content.items():
        flag = find(key, _FIELDS)
        if flag is None:
            put(settings, key, value)
        elif isinstance(value, dict) != (_FIELDS[flag] == "overrides"):
            raise UserError(f"In {path}: {key} cannot be {value!r}. Only `set` is a table, of settings.")
        elif isinstance(value, dict):
            for name, setting in value.items():
                put(settings, name, setting)
        elif isinstance(value, bool) and flag not in ("frozen", "track_target"):  # pydantic would take it for 1 or 0
            raise UserError(f"In {path}: {key} cannot be {str(value).lower()}. Give a number, or a name in quotes.")
        elif value is not None:  # JSON's null leaves a flag out
            put(fields, _FIELDS[flag], value)
    for key in {"targets", "sources"} & fields.keys():
        domains = fields[key] if isinstance(fields[key], list) else [fields[key]]
        fields[key] = [str(domain) for domain in domains]  # domains can be years or angles
    try:
        return TypeAdapter(Request).validate_python({**fields, "overrides": settings})
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"In {path}: {first['loc'][0]} cannot be {first['input']!r}. {first['msg']}.") from None


def _from_run(record_file: Path, flags: Mapping[str, Any], device: str) -> Request:
    """Returns the run's request, with overrides for every value that would resolve differently here and today."""
    run = RunFolder(record_file.parent)
    record = RUN_FORMAT.read(record_file)
    if record.merged:
        raise UserError(f"{run.path} was merged from other runs, not trained. Give --config one of those.")
    if record.adapted:
        raise UserError(
            f"{run.path} was adapted, not trained. Give --config the run it came from, {record.adapted.run}."
        )
    name = flags.get("dataset", dataset_name(record))
    dataset = open_dataset(name)
    torch_device = find_device(device)
    usual_preset = default_preset(dataset.kind, gpu=torch_device.type == "cuda")
    preset = record.preset if record.request.preset or record.preset != usual_preset else None
    request = replace(record.request, algo=_stored_algo(run, record), dataset=name, preset=preset)
    if dataset.domains != record.dataset["domains"]:
        request = replace(request, targets=(), sources=())

    changed = changed_settings(record, resolve_for_device(request, dataset, torch_device))
    overrides = {**request.overrides, **{key: stored for key, (stored, _) in changed.items()}}
    if flags.get("algo") is not None:  # the run's method may have settings that this one lacks
        known = SettingNames(registry.parse(flags["algo"])).meanings
        overrides = {key: value for key, value in overrides.items() if find(key, known)}
    return replace(request, overrides=overrides)


def _stored_algo(run: RunFolder, record: RunRecord) -> str:
    """Returns the run's --algo, in which a method from a file points at the run's copy of that file."""
    copies = {name: str((run.code_folder / name / file).absolute()) for name, file in record.method_files.items()}
    return "+".join(copies.get(name, name) for name in registry.split(record.algorithm))
