"""Every setting and hyper-parameter of a run, from defaults, the preset, a random draw and flags, in that order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from dgcli.algorithms.base import Algorithm
from dgcli.algorithms.hparams import Search, fields_of
from dgcli.config import presets
from dgcli.config.names import SettingNames
from dgcli.config.request import Request
from dgcli.config.settings import Execution
from dgcli.core.errors import UserError
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of

FLAGS = ("backbone", "frozen", "steps", "image_size", "batch_size")


@dataclass(frozen=True)
class Values:
    names: SettingNames
    all: dict[str, Any]
    given: dict[str, Any]
    """What flags set."""
    overrides: dict[str, Any]
    """Those of them that make a difference."""


def resolve_values(
    request: Request,
    methods: Sequence[type[Algorithm]],
    preset: str,
    dataset: Dataset,
    begun: Mapping[str, Any],
    earlier_preset: Mapping[str, Any],
) -> Values:
    """`begun` holds the values of a run that the same request has started."""
    names = SettingNames.of(methods)
    fields, given = names.fields, _given(request, names, begun)
    chain = presets.lineage(preset, dataset)
    usually_frozen = any(section.get("frozen") for section in chain)
    frozen = given.get("frozen", usually_frozen)
    for name in given:
        if fields[name].only == ("fine-tuning" if frozen else "frozen"):
            remedy = "--no-frozen" if frozen else "--frozen"
            raise UserError(f"{name} has no effect on this run. Leave it out, or add {remedy}.")

    chosen, searches = _from_preset(chain, methods, names, dataset, frozen)
    chosen |= earlier_preset
    values = {name: field.parse(chosen.get(name, field.default)) for name, field in fields.items()}
    searches = {name: searches.get(name, field.search) for name, field in fields.items()}
    for name, field in fields.items():
        if field.like and name not in chosen:
            model = field.like if field.like == field.name else names.seen_from(names.owners.get(name), field.like)
            values[name] = given.get(model, values[model])
            searches[name] = None if model in given else searches[model]
        if field.replaces and field.replaces in given:
            values[name], searches[name] = given[field.replaces], None
    overrides = {
        name: value
        for name, value in given.items()
        if (value != values[name] or searches[name]) and name not in fields_of(Execution)
    }
    if request.draw:
        values |= {n: fields[n].drawn(s, request.draw, request.trial) for n, s in searches.items() if s}
    return Values(names, values | given, given, overrides)


def _given(request: Request, names: SettingNames, begun: Mapping[str, Any]) -> dict[str, Any]:
    typed = [*request.overrides.items(), *((f, getattr(request, f)) for f in FLAGS if getattr(request, f) is not None)]
    given: dict[str, Any] = {}
    for key, raw in typed:
        for name in names.typed(key) if begun else [names.only_meaning(key)]:
            value = names.fields[name].parse(raw)
            if given.setdefault(name, value) != value:
                raise UserError(f"{name} is given twice, as {given[name]!r} and {value!r}. Keep one.")
    return given


def _from_preset(
    chain: list[presets.Section],
    methods: Sequence[type[Algorithm]],
    names: SettingNames,
    dataset: Dataset,
    frozen: bool,
) -> tuple[dict[str, Any], dict[str, Search | None]]:
    values: dict[str, Any] = {}
    searches: dict[str, Search | None] = {}

    def apply(sections: Sequence[presets.Section], method: str | None = None) -> None:
        for section in presets.general_sections(sections, dataset.kind, frozen):
            values.update({names.seen_from(method, k): v for k, v in presets.values_of(section).items()})
            searches.update({names.seen_from(method, k): v for k, v in presets.searches_of(section).items()})

    apply(chain)
    for method in methods:
        # On WILDS a batch is counted whole, so a method's size for one source does not apply.
        values |= {
            k: v for k, v in method.defaults.items() if k != "batch_size" or protocol_of(dataset).batch_per_source
        }
        searches |= method.searches
    for preset, method in product(chain, methods):
        apply([preset.get("algorithms", {}).get(method.name, {})], method.name)
    return values, searches
