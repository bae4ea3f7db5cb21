"""Turning a `Request` into a checked `RunConfig`. Nothing here loads a model, so a mistake is refused at once."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dgcli.algorithms import registry
from dgcli.algorithms.augment_file import is_augment_file
from dgcli.algorithms.base import Algorithm
from dgcli.algorithms.hparams import Search
from dgcli.config import presets
from dgcli.config.checks import check_methods, check_settings
from dgcli.config.frozen import implied_by_request
from dgcli.config.names import SettingNames
from dgcli.config.request import Request
from dgcli.config.run_config import AUTO, EXECUTION_SETTINGS, SETTINGS, RunConfig
from dgcli.core.errors import UserError
from dgcli.core.names import choose
from dgcli.core.seeds import seed_hash
from dgcli.data.image_cache import choose_image_cache
from dgcli.data.sampling import steps_per_epoch
from dgcli.data.transforms import AUGMENTATIONS
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.models.backbone_names import MNIST, TINY

if TYPE_CHECKING:
    import torch

_DOMAINBED_NAMES = {
    "pacs": "PACS",
    "vlcs": "VLCS",
    "office-home": "OfficeHome",
    "terra-incognita": "TerraIncognita",
    "domain-net": "DomainNet",
    "colored-mnist": "ColoredMNIST",
    "rotated-mnist": "RotatedMNIST",
}
_PRESETS_ON_ANY_DEVICE = {"demo": "demo", "colored-mnist": "domainbed", "rotated-mnist": "domainbed"}
_GPU_PRESETS = {
    "cub-dg": "gvrt-paper",
    **dict.fromkeys(_DOMAINBED_NAMES, "domainbed"),
    **dict.fromkeys(("iwildcam", "camelyon17", "rxrx1", "fmow"), "wilds"),
}


def resolve(
    request: Request,
    dataset: Dataset,
    *,
    preset: str = AUTO,
    precision: str = AUTO,
    preset_changes: Mapping[str, Any] | None = None,
) -> RunConfig:
    """Returns the run that a request asks for.

    A value comes from the last of these that gives one: its default, the preset, the random draw, and the flags.

    Args:
        preset: The preset to use if the request names none.
        precision: What `precision=auto` stands for.
        preset_changes: Values that take the place of the preset's, as those that a sweep's row began with.

    Raises:
        UserError: If a name or value is wrong, or a method cannot work with these settings or this dataset.
    """
    for flag, number in (("--trial", request.trial), ("--draw", request.draw), ("--seed", request.seed or 0)):
        if not 0 <= number < 2**63:
            raise UserError(f"{flag} must be 0 or a positive number, not {number}.")
    preset = choose(request.preset or preset, presets.presets(), "preset")
    preset_algo = presets.presets()[preset].get("algo", "erm")
    methods = registry.parse(preset_algo if request.algo is None else request.algo)
    sources, targets = protocol_of(dataset).choose_domains(dataset, request.sources, request.targets)

    names = SettingNames(methods)
    given = parse_flags(request, names)
    values, searches = _defaults_and_ranges(preset, preset_changes or {}, methods, names, dataset, given)
    overrides = {
        name: value
        for name, value in given.items()
        if (value != values[name] or searches[name]) and name not in EXECUTION_SETTINGS
    }
    for name, search in searches.items():
        if search and request.draw:
            values[name] = names.fields[name].drawn(search, request.draw, request.trial)
    if "augmentation" in overrides:
        values["safe_augmentation"] = False  # an augmentation that was chosen over the preset's is applied whole
    values |= given
    if values["frozen"] is None:
        values["frozen"] = implied_by_request(methods, names, given)
    check_settings(values, given, dataset)
    values |= _derived_settings(values, given, dataset)
    if values["precision"] == AUTO:
        values["precision"] = precision

    label = "ERM" if values["paired"] else "+".join(method.label for method in methods)
    config = RunConfig(
        request=request,
        dataset=dataset,
        methods=methods,
        preset=preset,
        seed=run_seed(dataset, label, targets, request.draw, request.trial) if request.seed is None else request.seed,
        sources=sources,
        targets=targets,
        hparams={name: values[name] for name in names.hparams},
        overrides=overrides,
        **{name: setting.parse(values[name]) for name, setting in SETTINGS.items()},
    )
    config = _with_divisible_batch(config, may_round=bool(request.draw) and "batch_size" not in given)
    check_methods(config)
    return config


def resolve_for_device(
    request: Request, dataset: Dataset, device: torch.device, preset_changes: Mapping[str, Any] | None = None
) -> RunConfig:
    """Returns what `resolve` does with this device's default preset and fastest precision."""
    from dgcli.core.devices import fastest_precision

    preset = default_preset(dataset.kind, gpu=device.type == "cuda")
    return resolve(request, dataset, preset=preset, precision=fastest_precision(device), preset_changes=preset_changes)


def default_preset(kind: str, gpu: bool) -> str:
    """Returns the preset for a kind of dataset. `gpu` means CUDA: Apple's is too small for the papers' presets."""
    if kind in _PRESETS_ON_ANY_DEVICE:
        return _PRESETS_ON_ANY_DEVICE[kind]
    return _GPU_PRESETS.get(kind, AUTO) if gpu else AUTO


def setting_names(algo: str) -> set[str]:
    """Returns every name that `--set` takes with this `--algo`."""
    return set(SettingNames(registry.parse(algo)).meanings)


def run_seed(dataset: Dataset, label: str, targets: Sequence[str], draw: int, trial: int) -> int:
    """Returns the seed that DomainBed's sweep gives this run."""
    held_out = [position for position, name in enumerate(dataset.domains) if name in targets]
    return seed_hash(_DOMAINBED_NAMES.get(dataset.kind, dataset.name), label, held_out, draw, trial)


def parse_flags(request: Request, names: SettingNames) -> dict[str, Any]:
    """Returns the values that the request gives, by their stored names."""
    given: dict[str, Any] = {}
    for typed, text in request.typed_settings():
        name = names.stored_name(typed)
        value = names.fields[name].parse(text)
        if name == "augment":
            value = _spelt_out(value)
        if given.setdefault(name, value) != value:
            raise UserError(f"{name} is given twice, as {given[name]!r} and {value!r}. Keep one.")
    return given


def _spelt_out(augment: str) -> str:
    """Returns a value of `augment` with its names in one spelling and order."""
    if is_augment_file(augment):
        return augment
    known = [*AUGMENTATIONS, "none", "default"]
    typed = [name.strip().lower().replace("color", "colour") for name in re.split("[+,]", augment)]
    chosen = {choose(name, known, "augmentation") for name in typed}
    if len(chosen) > 1 and not chosen.issubset(AUGMENTATIONS):
        raise UserError(f"augment={augment} joins none or default with other names. Give either alone.")
    return "+".join(name for name in known if name in chosen)


def _defaults_and_ranges(
    preset: str,
    preset_changes: Mapping[str, Any],
    methods: Sequence[type[Algorithm]],
    names: SettingNames,
    dataset: Dataset,
    given: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Search | None]]:
    """Returns each name's value before flags and random draws, and the range that a draw would search."""
    lineage = presets.lineage(preset, dataset)
    of_preset = ChainMap(dict(preset_changes), *reversed(lineage)).get("frozen", False)
    frozen = given.get("frozen", SETTINGS["frozen"].parse(of_preset))
    if frozen is None:
        frozen = implied_by_request(methods, names, given)
    if frozen is not None:
        other_kind, remedy = ("fine-tuning", "--no-frozen") if frozen else ("frozen", "--frozen")
        for name in given:
            if names.fields[name].only == other_kind:
                raise UserError(f"{name} has no effect on this run. Leave it out, or add {remedy}.")

    # Until the model search has chosen, a run has the values of a frozen one.
    chosen, ranges = _read_preset(lineage, methods, names, dataset, frozen is not False)
    chosen |= preset_changes
    values = {name: field.parse(chosen.get(name, field.default)) for name, field in names.fields.items()}
    if values["frozen"] is None and implied_by_request(methods, names, given):
        values["frozen"] = True
    if given.get("selection_metric", values["selection_metric"]) == "balanced_accuracy":
        needs = [method.needs_for(method.hparams_from(values | dict(given))) for method in methods]
        values["class_balanced"] = not any(need.second_pass for need in needs)
    searches = {name: ranges.get(name, field.search) for name, field in names.fields.items()}
    for name, field in names.fields.items():
        if field.like and name not in chosen:
            # A method's `lr` may follow the common `lr`, and must not be taken to follow itself.
            followed = field.like if field.like == field.name else names.within(names.owners.get(name), field.like)
            values[name] = given.get(followed, values[followed])
            searches[name] = None if followed in given else searches[followed]
        if field.replaces and field.replaces in given:
            values[name] = given[field.replaces]
            searches[name] = None
    return values, searches


def _read_preset(
    lineage: list[presets.Section],
    methods: Sequence[type[Algorithm]],
    names: SettingNames,
    dataset: Dataset,
    frozen: bool,
) -> tuple[dict[str, Any], dict[str, Search | None]]:
    """Returns the values and ranges from the preset, then the methods' defaults, then the preset's method sections."""
    values: dict[str, Any] = {}
    searches: dict[str, Search | None] = {}

    def apply(sections: Sequence[presets.Section], method: str | None = None) -> None:
        for section in presets.general_sections(sections, dataset.kind, frozen):
            values.update({names.within(method, name): value for name, value in presets.values_of(section).items()})
            searches.update(
                {names.within(method, name): range_ for name, range_ in presets.searches_of(section).items()}
            )

    apply(lineage)
    for method in methods:
        defaults = dict(method.defaults)
        if not protocol_of(dataset).batch_per_source:
            defaults.pop("batch_size", None)  # WILDS counts the whole batch, and a method's size is for one source
        values.update(defaults)
        searches.update(method.searches)
    for preset in lineage:
        for method in methods:
            apply([preset.get("algorithms", {}).get(method.name, {})], method.name)
    return values, searches


def _derived_settings(values: Mapping[str, Any], given: Mapping[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Returns the settings that follow from others, so that the record holds the values that really apply."""
    derived: dict[str, Any] = {}
    pretrained = values["pretrained"] and values["backbone"] not in (TINY, MNIST)
    derived["pretrained"] = pretrained
    if protocol_of(dataset).has_published_splits:
        derived["split"] = "published"
    if values["epochs"] and "steps" in given:
        derived["epochs"] = 0
    elif values["epochs"]:
        epoch_steps = steps_per_epoch((dataset.samples.split or []).count("train"), values["batch_size"])
        derived["steps"] = values["epochs"] * epoch_steps
        derived["eval_every"] = given.get("eval_every", epoch_steps)
    if values["frozen"] is not False:
        return derived | {"image_cache": "none", "augment_validation": False, "safe_augmentation": False}
    if not pretrained and values["backbone"] != AUTO:
        derived["model_search"] = False  # its probes and its recipes rest on pretrained features
    if not pretrained and "freeze_bn" not in given:
        derived["freeze_bn"] = False  # there are no statistics worth keeping
    if values["image_cache"] in ("exact", AUTO):
        may_resize = values["image_cache"] == AUTO and values["augmentation"] != "crop"
        derived["image_cache"] = choose_image_cache(dataset, values["image_size"], may_resize=may_resize)
    return derived


def _with_divisible_batch(config: RunConfig, *, may_round: bool) -> RunConfig:
    """Returns the config with a batch size that divides among its groups. Only a drawn size may be rounded."""
    size = config.hparams["batch_size"]
    multiple = config.groups_per_step or 1
    if any(needs.even_batch for needs in config.needs.values()):
        multiple *= 2
    if size % multiple == 0:
        return config
    if not may_round:
        raise UserError(f"{config.label} needs a batch size that is a multiple of {multiple} here, not {size}.")
    return replace(config, hparams=config.hparams | {"batch_size": max(multiple, size - size % multiple)})
