"""Named sets of settings, kept as the TOML files in this folder.

A file holds values, and may hold sections that apply on top of them: `when-frozen`, `when-fine-tuning`,
`datasets.KIND` and `algorithms.NAME`. Any section may have a `search` table and sections of its own. `extends` names a
preset to start from, `algo` the method to use if none is asked for, and a `wilds` section stands for the whole
file on a WILDS dataset.
"""

import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from typing import Any

from dgcli.algorithms.hparams import Search
from dgcli.core.errors import UserError
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of

Section = dict[str, Any]

_NOT_VALUES = {
    *("description", "algo", "extends", "wilds", "only_wilds"),
    *("search", "when-frozen", "when-fine-tuning", "datasets", "algorithms"),
}


@cache
def presets() -> dict[str, Section]:
    files = sorted((f for f in resources.files(__name__).iterdir() if f.name.endswith(".toml")), key=lambda f: f.name)
    return {file.name.removesuffix(".toml"): tomllib.loads(file.read_text(encoding="utf-8")) for file in files}


def lineage(name: str, dataset: Dataset) -> list[Section]:
    """`extended`, for a preset that must suit the dataset."""
    section = protocol_of(dataset).preset_section
    chain = extended(name, section)
    if not section and any(preset.get("only_wilds") for preset in chain):
        raise UserError(f"The preset {name} is for WILDS datasets, and {dataset.name} is not one. Try --preset best.")
    return chain


def extended(name: str, section: str | None) -> list[Section]:
    """The preset, after those that it extends. `section` stands for the whole of each one that has it."""
    preset = presets()[name].get(section or "", presets()[name])
    return [*(extended(preset["extends"], section) if "extends" in preset else []), preset]


def general_sections(chain: Sequence[Section], kind: str, frozen: bool) -> Iterator[Section]:
    for section in chain:
        yield section
        yield section.get("when-frozen" if frozen else "when-fine-tuning", {})
        yield section.get("datasets", {}).get(kind, {})


def values_of(section: Section) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in _NOT_VALUES}


def searches_of(section: Section) -> dict[str, Search | None]:
    """`lr = { log10 = [-4, -3] }` is a range, and `lr = false` keeps the value fixed."""
    return {
        name: next(Search(kind, tuple(values)) for kind, values in entry.items()) if entry else None
        for name, entry in section.get("search", {}).items()
    }
