"""Whether runs used the version of a method that a paper's preset selects.

A preset's name does not tell: runs stored before the preset was corrected keep their values.
"""

from collections.abc import Collection, Iterator
from typing import Any

from dgcli.config.presets import extended, general_sections, values_of
from dgcli.report.analysis.rows import Row, shown
from dgcli.report.load.entries import Entry, Setup


def recorded(entry: Entry, name: str) -> Any:
    """A setting or hyper-parameter of the run, or None if the run has no such thing."""
    values = entry.setup.settings | entry.hparams | entry.setup.overrides
    return values.get(f"{entry.setup.algorithm}.{name}", values.get(name))


def version_reasons(row: Row, preset: str, skip: Collection[str]) -> Iterator[str]:
    """`skip` holds the names that are accounted for elsewhere."""
    setup = row.setup
    needed = _method_values(preset, setup)
    if _method_values(setup.preset, setup) != needed:
        yield f"the preset {setup.preset} has another version of this method than {preset}"
        return
    for name, value in needed.items():
        if name in skip or {name, f"{setup.algorithm}.{name}"} & setup.overrides.keys():
            continue
        # Other draws may search a number, but never the version.
        found = [recorded(entry, name) for entry in row.entries if not (entry.draw and type(value) in (int, float))]
        if None in found:
            yield f"its runs are older than {name}={shown(value)}"
        elif others := [one for one in found if one != value]:
            yield f"{name} is {shown(others[0])}, not {shown(value)}"


def _method_values(preset: str, setup: Setup) -> dict[str, Any]:
    chain = extended(preset, setup.data.rules.preset_section)
    own = [section.get("algorithms", {}).get(setup.algorithm, {}) for section in chain]
    sections = general_sections(own, setup.data.kind, frozen=False)
    return {name: value for section in sections for name, value in values_of(section).items()}
