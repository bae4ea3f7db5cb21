"""Every setting and hyper-parameter of a run, from defaults, the preset, a random draw and flags, in that order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dgcli.algorithms.base import Algorithm
from dgcli.algorithms.hparams import Common, Field, Search, fields_of
from dgcli.config import presets
from dgcli.config.request import Request
from dgcli.config.settings import Execution, Settings
from dgcli.core.errors import UserError
from dgcli.core.names import choose
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of

FLAGS = ("backbone", "frozen", "steps", "image_size", "batch_size")


@dataclass(frozen=True)
class Values:
    all: dict[str, Any]
    given: dict[str, Any]
    """What flags set."""
    overrides: dict[str, Any]
    """Those of them that make a difference."""


def hparam_fields(methods: Sequence[type[Algorithm]]) -> dict[str, Field]:
    return {name: f for holder in (Common, *(m.Hparams for m in methods)) for name, f in fields_of(holder).items()}


def all_fields(methods: Sequence[type[Algorithm]]) -> dict[str, Field]:
    return {**fields_of(Settings), **fields_of(Execution), **hparam_fields(methods)}


def resolve_values(request: Request, methods: Sequence[type[Algorithm]], preset: str, dataset: Dataset) -> Values:
    fields = all_fields(methods)
    given = _given(request, fields, "+".join(method.name for method in methods))
    chain = presets.lineage(preset, dataset)
    usually_frozen = any(section.get("frozen") for section in chain)
    frozen = given.get("frozen", usually_frozen)
    for name in given:
        if fields[name].only == ("fine-tuning" if frozen else "frozen"):
            remedy = "--no-frozen" if frozen else "--frozen"
            raise UserError(f"{name} has no effect on this run. Leave it out, or add {remedy}.")

    chosen, searches = _from_preset(chain, methods, dataset, frozen)
    values = {name: field.parse(chosen.get(name, field.default)) for name, field in fields.items()}
    searches = {name: searches.get(name, field.search) for name, field in fields.items()}
    for name, field in fields.items():
        if field.like and name not in chosen:
            values[name] = given.get(field.like, values[field.like])
            searches[name] = None if field.like in given else searches[field.like]
    overrides = {
        name: value
        for name, value in given.items()
        if (value != values[name] or searches[name]) and name not in fields_of(Execution)
    }
    if request.draw:
        values |= {n: fields[n].drawn(s, request.draw, request.trial) for n, s in searches.items() if s}
    return Values(values | given, given, overrides)


def _given(request: Request, fields: dict[str, Field], algorithm: str) -> dict[str, Any]:
    typed = [*request.overrides.items(), *((f, getattr(request, f)) for f in FLAGS if getattr(request, f) is not None)]
    given: dict[str, Any] = {}
    for key, raw in typed:
        name = choose(key, fields, f"setting for {algorithm}:")
        value = fields[name].parse(raw)
        if given.setdefault(name, value) != value:
            raise UserError(f"{name} is given twice, as {given[name]!r} and {value!r}. Keep one.")
    return given


def _from_preset(
    chain: list[presets.Section], methods: Sequence[type[Algorithm]], dataset: Dataset, frozen: bool
) -> tuple[dict[str, Any], dict[str, Search | None]]:
    values: dict[str, Any] = {}
    searches: dict[str, Search | None] = {}
    for section in presets.general_sections(chain, dataset.kind, frozen):
        values |= presets.values_of(section)
        searches |= presets.searches_of(section)
    for method in methods:
        # On WILDS a batch is counted whole, so a method's size for one source does not apply.
        values |= {
            k: v for k, v in method.defaults.items() if k != "batch_size" or protocol_of(dataset).batch_per_source
        }
        searches |= method.searches
    for section in presets.method_sections(chain, [method.name for method in methods], dataset.kind, frozen):
        values |= presets.values_of(section)
        searches |= presets.searches_of(section)
    return values, searches
