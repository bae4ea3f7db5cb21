"""The papers' figures for a row, and why they are comparable with it or not."""

import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, NotRequired, TypedDict

from dgcli.report.analysis.method_versions import recorded, version_reasons
from dgcli.report.analysis.rows import Row, assignments, shown
from dgcli.report.analysis.unmatched import why_unmatched
from dgcli.report.statistics import Cell


class Line(TypedDict):
    algorithm: str
    cells: list[list[float] | None]
    """[mean, error] in percent, in the dataset's domain order or, on WILDS, that of the table's `metrics`."""
    average: list[float]
    variation: NotRequired[dict[str, Any]]
    """What an ablation fixed."""
    explanation: NotRequired[dict[str, float]]


class Table(TypedDict):
    """A table of the RIDG or the GVRT paper, as published.json holds it."""

    paper: str
    table: str
    dataset: str
    presets: list[str]
    """The first has the published version of each method."""
    backbone: str
    draws: int
    trials: int
    rows: list[Line]
    metrics: NotRequired[list[str]]
    sources: NotRequired[list[int]]
    """The domain indices of a single-source table."""
    hparams: NotRequired[dict[str, dict[str, list[Any]]]]
    """The values that a method must have. `*` stands for the methods that are not named."""


class Published(NamedTuple):
    paper: str
    table: str
    variation: dict[str, Any]
    cells: dict[str, Cell]
    """By domain, or on WILDS by metric. Empty where the paper gives only the average."""
    average: Cell
    explanation: dict[str, float] | None
    reasons: list[str]
    """Why the figures cannot be compared with ours; none if they can."""

    @property
    def source(self) -> str:
        variation = f" ({assignments(self.variation)})" if self.variation else ""
        return f"{self.paper} paper, Table {self.table}{variation}"


@cache
def published_tables() -> list[Table]:
    return json.loads(files("dgcli.report.analysis").joinpath("published.json").read_bytes())


def published_for(row: Row, selection: str) -> list[Published]:
    """Every published result of this method on this task, the closest to our protocol first."""
    setup = row.setup
    if not any(row.scores.values()) or (len(setup.sources) > 1 and not row.parts):
        return []
    sources = [setup.data.domains.index(name) for name in setup.sources]
    found = [
        _published(row, selection, table, line)
        for table in published_tables()
        if table["dataset"] == setup.data.kind and table.get("sources", []) == sources
        for line in table["rows"]
        if line["algorithm"] == setup.algorithm
        and all(setup.overrides.get(name) == value for name, value in line.get("variation", {}).items())
        and len(line["cells"]) in (0, len(table.get("metrics", setup.data.domains)))
    ]
    return sorted(found, key=lambda one: (-len(one.variation), len(one.reasons)))


def _published(row: Row, selection: str, table: Table, line: Line) -> Published:
    names = table.get("metrics", row.setup.data.domains)
    cells = {name: _cell(pair, table) for name, pair in zip(names, line["cells"], strict=False) if pair}
    variation = line.get("variation", {})
    reasons = [
        *_method_reasons(row, table, variation),
        *_training_reasons(row, table, variation),
        *_protocol_reasons(row, selection, table),
    ]
    average = _cell(line["average"], table)
    return Published(table["paper"], table["table"], variation, cells, average, line.get("explanation"), reasons)


def _cell(pair: list[float], table: Table) -> Cell:
    return Cell(pair[0], pair[1], table["trials"])


def _method_reasons(row: Row, table: Table, variation: dict[str, Any]) -> Iterator[str]:
    if row.setup.code:
        yield "the method's code is not dgcli's own"
    if row.warnings:
        yield "its runs have warnings"
    if reason := why_unmatched(table["paper"], table["table"], table["dataset"], row.setup.algorithm, variation):
        yield reason


def _training_reasons(row: Row, table: Table, variation: dict[str, Any]) -> Iterator[str]:
    setup, by_method = row.setup, table.get("hparams", {})
    needed = by_method.get(setup.algorithm, by_method.get("*", {})) | {name: [one] for name, one in variation.items()}
    if setup.preset not in table["presets"]:
        yield f"the preset is {setup.preset}, not {table['presets'][0]}"
    else:
        yield from version_reasons(row, table["presets"][0], skip=needed)
    if (backbone := setup.settings.get("backbone", "not recorded")) != table["backbone"]:
        yield f"the backbone is {backbone}, not {table['backbone']}"
    for name, values in needed.items():
        if others := [ours for entry in row.entries if (ours := recorded(entry, name)) not in (*values, None)]:
            found = shown(others[0]) if others.count(others[0]) == len(others) else "searched"
            yield f"{name} is {found}, not {shown(values[-1])}"
    # Which seeds the methods share changes no method's expected accuracy.
    accounted_for = (*needed, "backbone", "paired")
    if changed := {name: value for name, value in setup.overrides.items() if name not in accounted_for}:
        yield f"flags set {assignments(changed)}"


def _protocol_reasons(row: Row, selection: str, table: Table) -> Iterator[str]:
    if row.setup.data.variant:
        yield f"the data differs from the published set ({row.setup.data.variant})"
    if selection != "training-domain":
        yield f"the selection rule is {selection}, not training-domain"
    fewest, most = row.draws
    if (fewest, most) != (table["draws"],) * 2:
        count = fewest if fewest == most else f"{fewest} to {most}"
        yield f"draws per cell: {count}, not {table['draws']}"
    trials = [row.cells[target].n for target in row.targets]
    if (least := min(filter(None, trials))) < table["trials"]:
        yield f"trials per cell: {least}, not {table['trials']}"
    if not all(trials):
        yield "not every target has a result"
