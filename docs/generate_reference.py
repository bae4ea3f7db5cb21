"""Write reference.md, beside this file, from the commands, settings, presets and methods in the code."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer

from dgcli import listing
from dgcli.algorithms import methods, registry
from dgcli.cli.help import split_docstring
from dgcli.cli.main import COMMANDS, app
from dgcli.cli.output import setting_text
from dgcli.config.presets import presets, values_of

PAGE = Path(__file__).with_name("reference.md")

_OPENING = """\
<!-- Made by `python docs/generate_reference.py`. To change it, edit the help texts in the code. -->

# Reference

This page lists every [command](#commands), [setting](#settings), [preset](#presets) and [method](#methods).
[Concepts](concepts.md), [Training](training.md) and [Methods](methods.md) explain how they work together."""

_COMMANDS = """\
`dgcli COMMAND --help` shows the same flags, with examples. `dgcli --version` prints the version, and
`dgcli --install-completion` sets up tab completion for your shell."""

_SETTINGS = """\
`--set KEY=VALUE` takes any of these, and the hyper-parameters of the run's [methods](#methods). The defaults are those
before a preset applies. `--draw` samples from the search range, in which `U(a, b)` is uniform between a and b, and
braces list choices."""

_PRESETS = """\
Each table has the values that a preset changes. A row for a dataset or a method overrides the more general rows. Some
presets also change search ranges, which are in their files under `dgcli/config/presets/`. Rows marked "on WILDS"
replace all of that preset's other rows on a WILDS dataset.
[The default preset](concepts.md#presets) depends on the dataset and the device."""

_METHODS = """\
`--algo` takes these names, alone or [joined by `+`](methods.md#combining). A method that needs pixels, inner layers or
batch norm cannot run with `--frozen`. One that needs texts takes them from the dataset's captions or class texts."""

_RUN_KINDS = {"when-frozen": "frozen", "when-fine-tuning": "fine-tuning", "wilds": "on WILDS"}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|" + "---|" * len(header), *(f"| {line} |" for line in lines[1:])])


def _code(value: object) -> str:
    return f"`{setting_text(value)}`"


def _assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"`{name}={setting_text(value)}`" for name, value in values.items())


def _commands() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    functions = {module.__name__.rpartition(".")[2]: module.command for module in COMMANDS}
    prose = {name: split_docstring(function.__doc__)[0] for name, function in functions.items()}
    yield _table(["Command", "Summary"], ([f"[`{name}`](#dgcli-{name})", prose[name][0]] for name in functions))
    for name, function in functions.items():
        # Typer's versions differ in how they show types and keep defaults, so the defaults come from the signature.
        signature = inspect.signature(function).parameters
        rows = (_parameter(own, signature[own.name].default) for own in root.commands[name].params)
        yield f"### dgcli {name}"
        yield " ".join(prose[name])
        yield _table(["Argument or flag", "Default", "Meaning"], rows)


def _parameter(parameter: Any, default: object) -> list[str]:
    if parameter.param_type_name == "argument":
        name = _code((parameter.metavar or parameter.name.upper()) + "..." * (parameter.nargs == -1))
    else:
        flags = (*parameter.opts, *parameter.secondary_opts)
        name = ", ".join(_code(f"{flag} {parameter.metavar or ''}".strip()) for flag in flags)
    if default is inspect.Parameter.empty:
        shown = "required"
    elif default is None or (default is False and not parameter.secondary_opts):
        shown = ""
    elif isinstance(default, bool):
        shown = _code((parameter.opts if default else parameter.secondary_opts)[0])
    else:
        shown = _code(default.as_posix() if isinstance(default, Path) else default)
    return [name, shown, parameter.help]


def _fields(fields: listing.Rows) -> str:
    return _table(["Key", "Default", "Search range", "Meaning"], map(_field, fields))


def _field(field: Mapping[str, Any]) -> list[str]:
    default, search = _code(field["default"]), _code(field["search"]) if field["search"] else ""
    if (field["search"] or "").startswith("as "):
        default = search = f"as `{field['search'].removeprefix('as ')}`"
    meaning = [field["help"]]
    if not set(field["choices"] or ()) <= set(re.findall(r"[\w+-]+", field["help"])):
        meaning.append(f"Values: {', '.join(map(_code, field['choices']))}.")
    if field["only"]:
        meaning.append(f"For {field['only']} runs only.")
    if field["when"]:
        meaning.append(f"It acts only with `{field['when']}`{'' if '=' in field['when'] else ' above 0'}.")
    return [_code(field["name"]), default, search, " ".join(meaning)]


def _presets() -> Iterator[str]:
    for name, preset in presets().items():
        yield f"### Preset {name}"
        yield f"{preset['description']}."
        yield _table(["Applies to", "Values"], _preset_rows(preset, ()))


def _preset_rows(section: Mapping[str, Any], scope: tuple[str, ...]) -> Iterator[list[str]]:
    method = {"algo": section["algo"]} if "algo" in section else {}
    inherited = f"Those of `{section['extends']}`" if "extends" in section else ""
    if values := ", then ".join(filter(None, [inherited, _assignments(method | values_of(dict(section)))])):
        yield [", ".join(scope) or "all runs", values]
    for key, kind in _RUN_KINDS.items():
        if key in section:
            yield from _preset_rows(section[key], (*scope, kind))
    for key in ("datasets", "algorithms"):
        for name, inner in section.get(key, {}).items():
            yield from _preset_rows(inner, (*scope, _code(name)))


def _methods() -> Iterator[str]:
    shipped = [own for own in registry.algorithms().values() if own.__module__.startswith(f"{methods.__name__}.")]
    described = listing.algorithms(shipped)
    rows = ([_code(own["name"]), own["full_name"], ", ".join(own["needs"])] for own in described)
    yield _table(["Name", "Method", "Needs"], rows)
    for method in described:
        yield f"### Method {method['name']}"
        yield _about(method)
        if method["hparams"]:
            yield _fields(method["hparams"])


def _about(method: Mapping[str, Any]) -> str:
    title = f"[{method['title']}]({method['url']})" if method["url"] else method["title"]
    lines = [f"**{method['full_name']}.** {method['summary']}", f"Paper: {title} ({method['paper']})."]
    if method["needs"]:
        lines.append(f"Needs: {', '.join(method['needs'])}.")
    if method["transductive"]:
        lines.append("It is [transductive](methods.md#transductive-methods).")
    if method["defaults"]:
        lines.append(f"It changes these defaults: {_assignments(method['defaults'])}.")
    return "\n".join(lines)


def render() -> str:
    blocks = [
        _OPENING,
        *("## Commands", _COMMANDS, *_commands()),
        *("## Settings", _SETTINGS, _fields(listing.settings())),
        *("## Presets", _PRESETS, *_presets()),
        *("## Methods", _METHODS, *_methods()),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
