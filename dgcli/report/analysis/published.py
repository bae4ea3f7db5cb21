"""The papers' figures for a row, and why they are comparable with it or not."""

import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, NotRequired, TypedDict

from dgcli.report.analysis.rows import Row, assignments, shown
from dgcli.report.statistics import Cell

_OWN_CUB_BASELINES = ("irm", "vrex", "dann", "cdann", "sagnet", "arm")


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
    backbone: str
    draws: int
    trials: int
    rows: list[Line]
    metrics: NotRequired[list[str]]
    sources: NotRequired[list[int]]
    """The domain indices of a single-source table."""
    hparams: NotRequired[dict[str, dict[str, list[Any]]]]
    """The values that a method must have."""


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
        *_method_reasons(row, table),
        *_training_reasons(row, table, variation),
        *_protocol_reasons(row, selection, table),
    ]
    average = _cell(line["average"], table)
    return Published(table["paper"], table["table"], variation, cells, average, line.get("explanation"), reasons)


def _cell(pair: list[float], table: Table) -> Cell:
    return Cell(pair[0], pair[1], table["trials"])


def _method_reasons(row: Row, table: Table) -> Iterator[str]:
    algorithm = row.setup.algorithm
    if row.setup.code:
        yield "the method's code is not dgcli's own"
    if row.warnings:
        yield "its runs have warnings"
    if table["dataset"] == "cub-dg" and algorithm in _OWN_CUB_BASELINES:
        yield "the GVRT authors' own version of this method is not built"
    elif algorithm in ("dann", "cdann"):
        yield "the published runs used an older gradient penalty, which is not built"
    elif algorithm == "selfreg" and table["table"] != "6":
        yield "the RIDG authors' version of SelfReg is not built"


def _training_reasons(row: Row, table: Table, variation: dict[str, Any]) -> Iterator[str]:
    setup = row.setup
    if setup.preset not in table["presets"]:
        yield f"the preset is {setup.preset}, not {table['presets'][0]}"
    if (backbone := setup.settings.get("backbone", "not recorded")) != table["backbone"]:
        yield f"the backbone is {backbone}, not {table['backbone']}"
    needed = table.get("hparams", {}).get(setup.algorithm, {}) | {name: [value] for name, value in variation.items()}
    ours = row.entries[0].hparams | setup.overrides
    for name, values in needed.items():
        if name in ours and ours[name] not in values:
            yield f"{name} is {shown(ours[name])}, not {shown(values[-1])}"
    if changed := {name: value for name, value in setup.overrides.items() if name not in (*needed, "backbone")}:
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
