"""Deciding whether a request is for a frozen backbone, for fine-tuning, or leaves that to the model search."""

from collections.abc import Mapping, Sequence
from typing import Any

from dgcli.algorithms.base import Algorithm
from dgcli.config.names import SettingNames
from dgcli.config.run_config import AUTO, EXECUTION_SETTINGS
from dgcli.models.backbone_names import MNIST, TINY


def implied_by_request(
    methods: Sequence[type[Algorithm]], names: SettingNames, given: Mapping[str, Any]
) -> bool | None:
    """Returns the value of `frozen` that the methods and flags call for, or None if they suit both."""
    kinds = {names.fields[name].only for name in given if name not in EXECUTION_SETTINGS}
    if "fine-tuning" in kinds or any(method.needs.of_backbone for method in methods):
        return False
    # Someone who names a backbone wants its features, unless they also offer time to tune it.
    names_backbone = given.get("backbone", AUTO) != AUTO and "minutes" not in given
    sets_head = "head_init" in given or "prompts" in given or any("head_init" in method.defaults for method in methods)
    is_pretrained = given.get("pretrained", True) and given.get("backbone") not in (TINY, MNIST)
    can_search = is_pretrained and given.get("model_search", True)
    if "frozen" in kinds or names_backbone or sets_head or not can_search:
        return True
    return None
