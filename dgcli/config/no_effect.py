"""Warnings about a method or a setting that a run was given, but that does not act on its model."""

from collections.abc import Iterator

from dgcli.config.names import SettingNames
from dgcli.config.run_config import RunConfig
from dgcli.core.names import shown_label


def before_training(config: RunConfig) -> list[str]:
    """Returns the warnings about settings that others overrule, and about phases that the run is too short for."""
    warnings = list(_overruled_settings(config))
    steps = config.steps
    if config.warmup_steps >= steps:
        warnings.append(
            f"The learning rate never reaches lr: the run has {steps} steps. Lower warmup_steps, or raise --steps."
        )
    for first_step, name, start in _phases(config):
        if first_step >= steps:
            warnings.append(f"{start}, which a run of {steps} steps never reaches. Lower {name}, or raise --steps.")
    return warnings


def after_selection(config: RunConfig, selected_step: int) -> list[str]:
    """Returns the warnings about phases that began only after the selected step."""
    return [
        f"{start}, after the step that validation selected. Lower {name} to see its effect."
        for first_step, name, start in _phases(config)
        if selected_step < first_step < config.steps
    ]


def _overruled_settings(config: RunConfig) -> Iterator[str]:
    names = SettingNames(config.methods)
    values = config.values
    given = {}
    for typed, text in config.request.typed_settings():
        for name in names.meanings_of(typed):
            given[name] = names.fields[name].parse(text)

    for name, field in names.fields.items():
        if field.when and name in given:
            other, _, needed = field.when.partition("=")
            actual = values[names.within(names.owners.get(name), other)]
            has_effect = str(actual) == needed if needed else bool(actual)
            if not has_effect:
                yield f"{name} has no effect with {other}={actual}."
        if field.replaces and given.get(field.replaces, values[name]) != values[name]:
            yield f"{field.replaces} has no effect, since {name}={values[name]} takes its place."
    if given.get("pretrained") and not config.pretrained:
        yield f"pretrained has no effect, since {config.backbone} has no published weights."
    if given.get("minutes") and not config.model_search:
        yield "minutes has no effect without the model search, which --preset auto runs for a pretrained backbone."
    if config.augment != "default" and "augment" in given and not config.hparams["data_augmentation"]:
        yield "augment has no effect with data_augmentation=false."
    if given.get("epochs") and not config.epochs:
        yield "epochs has no effect, since steps is given too."
    if "groups_per_batch" in given and not config.compares_domains:
        yield f"groups_per_batch has no effect, since {config.label} does not compare groups."


def _phases(config: RunConfig) -> Iterator[tuple[int, str, str]]:
    """Yields the first step of each method's late phases, the hyper-parameter that sets it, and a clause on it."""
    names = SettingNames(config.methods)
    for method in config.methods:
        for phase in method.phases(method.hparams_from(config.hparams)):
            name = names.within(method.name, phase.setting)
            start = f"{shown_label(method.label)} starts {phase.what} at step {phase.first_step}"
            yield phase.first_step, name, f"{start} ({name}={config.hparams[name]})"
