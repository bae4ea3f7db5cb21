"""Refusing settings and methods that cannot work together, before anything is loaded."""

from collections.abc import Mapping
from typing import Any

from dgcli.algorithms.base import Algorithm, Needs
from dgcli.algorithms.code import code_digest
from dgcli.algorithms.members import check_members, check_takes_losses
from dgcli.config.names import SettingNames
from dgcli.config.run_config import AUTO, RunConfig
from dgcli.core.errors import UserError
from dgcli.core.names import choose, shown_label
from dgcli.data.image_cache import cached_image_size
from dgcli.data.transforms import VIEWS
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.models.backbone_names import backbone_parts


def check_settings(values: Mapping[str, Any], given: Mapping[str, Any], dataset: Dataset) -> None:
    """Raises `UserError` if a setting does not suit the others or the dataset. `given` holds those from flags."""
    left_open = {"backbone": AUTO, "head_init": AUTO, "frozen": None}
    for name, open_value in left_open.items():
        if values[name] == open_value and not values["model_search"]:
            raise UserError(
                f"{name}={str(open_value).lower()} needs the model search. Use --preset auto, or give {name}."
            )
    if values["frozen"] is False:
        _check_fine_tuning(values)
    if "prompts" in given and values["prompts"] is not None:
        _check_prompts(values, dataset)
    for name in ("epochs", "groups_per_batch"):
        if name in given and protocol_of(dataset).batch_per_source:
            raise UserError(f"{name} applies to WILDS datasets only. Use --steps and --batch-size.")
    if given.get("split") == "stratified" and protocol_of(dataset).has_published_splits:
        raise UserError(f"{dataset.name} has splits of its own, which every run keeps. Leave out split=stratified.")
    if values["image_cache"] == "native":
        cached_image_size(dataset, "native", values["image_size"])  # which refuses images of several sizes


def _check_fine_tuning(values: Mapping[str, Any]) -> None:
    if values["model_search"] and len(backbone_parts(values["backbone"])) > 1:
        raise UserError(f"{values['backbone']} joins backbones, which needs --frozen. Add that, or name one backbone.")
    if values["head_init"] == AUTO:
        raise UserError("head_init=auto is for a frozen backbone. Add --frozen, or give random or class-names.")
    if values["backbone"] == AUTO and not values["pretrained"]:
        raise UserError("The model search chooses among pretrained backbones. With pretrained=false, give --backbone.")
    if values["views"] not in VIEWS:
        raise UserError(f"views cannot be {values['views']}. Choose from: {', '.join(map(str, VIEWS))}.")
    if values["center_crop"] < 1 and values["augmentation"] == "crop":
        raise UserError("augmentation=crop takes its own central square. Leave out center_crop.")
    if values["head_init"] == "class-names":
        for name, neutral in {"depth": 0, "pooling": "backbone", "linear_probe": False}.items():
            if values[name] != neutral:
                raise UserError(f"{name}={values[name]} would undo head_init=class-names. Leave out one of them.")


def _check_prompts(values: Mapping[str, Any], dataset: Dataset) -> None:
    if values["head_init"] == "random":
        raise UserError("prompts has no effect on a random head. Add --set head_init=class-names.")
    for prompt in values["prompts"].split("|"):
        if "{}" not in prompt and "{text}" not in prompt:
            raise UserError(f"The prompt {prompt!r} is the same for every class. Put {{}} where the name goes.")
        if "{text}" in prompt and not dataset.class_texts:
            raise UserError(f"{dataset.name} has no descriptions for {{text}}. Prepare it again with --class-texts.")


def check_methods(config: RunConfig) -> None:
    """Raises `UserError` if the run lacks something that one of its methods needs, or would ignore a part of one."""
    for method in config.methods:
        if code_digest(method):  # not as dgcli ships it
            check_members(method)  # type: ignore[arg-type]  # mypy takes the class for unhashable
            _check_setting_names(method, config)
            for other in config.methods:
                if other.role in ("risk", "penalty"):
                    check_takes_losses(method, other.label)
    if config.views > 1 and any(method.transductive for method in config.methods):
        raise UserError(f"{config.label} predicts from a batch of images, which views would mix. Use --set views=1.")
    for method, needs in config.needs.items():
        _check_needs(shown_label(method.label), needs, config)
        method.check(method.hparams_from(config.hparams), bool(config.dataset.captions))


def _check_setting_names(method: type[Algorithm], config: RunConfig) -> None:
    known = SettingNames(config.methods).fields
    for member in ("defaults", "searches"):
        for name in getattr(method, member):
            if name not in known:
                spelling = choose(name, known, f"setting in {method.__name__}.{member}:")
                raise UserError(f"In {method.__name__}.{member}, write {name} as {spelling}.")


def _check_needs(label: str, needs: Needs, config: RunConfig) -> None:
    dataset = config.dataset
    if (config.groups_per_step or len(config.sources)) < needs.sources:
        remedy = "Raise groups_per_batch" if config.groups_per_step else "Give it more sources"
        raise UserError(f"{label} compares sources, so it needs at least two. {remedy}, or use erm, ridg or sd.")
    if needs.target and len(config.targets) != 1:
        raise UserError(f"{label} is to learn from an unlabelled target, so it needs exactly one. Give --target.")
    if config.images_per_domain < needs.batch:
        raise UserError(f"{label} needs at least {needs.batch} images from each source. Raise --batch-size.")
    of_backbone = {"batch norm": needs.batch_norm, "inner layers": needs.inner_layers, "pixels": needs.of_backbone}
    for what, is_needed in of_backbone.items():
        if is_needed and config.frozen is not False:
            raise UserError(f"{label} needs {what}, which frozen features do not have. Add --no-frozen.")
    if needs.second_view and (config.augment == "none" or not config.hparams["data_augmentation"]):
        raise UserError(f"{label} needs a second view, which would equal the first. Turn the augmentation on.")
    if needs.batch_norm and config.freeze_bn:
        raise UserError(f"{label} works through batch norm's statistics. Leave out freeze_bn=true.")
    if needs.inner_layers and (config.activation_checkpointing or config.compile):
        raise UserError(f"{label} reaches into inner layers, which activation_checkpointing and compile hide.")
    if needs.second_pass and (config.groups_per_step or config.hparams["class_balanced"]):
        raise UserError(
            f"{label}'s second pass samples each source without replacement, which class_balanced and WILDS's "
            "protocol do not. Leave out second_pass."
        )
    if needs.texts and not dataset.captions and not dataset.class_texts:
        raise UserError(
            f"{label} learns from text, and {dataset.name} has none. Prepare it again with --captions FILE (sentences "
            "for each image) or --class-texts FILE (one for each class), as CSV, TSV, JSON, JSON Lines or text files."
        )
