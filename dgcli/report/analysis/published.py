"""Finding the papers' results for a row, and judging whether they are comparable with it."""

import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, NotRequired, TypedDict

from dgcli.report.analysis.method_versions import recorded_value, version_reasons
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.unmatched import why_unmatched
from dgcli.report.statistics import Cell
from dgcli.report.values import format_settings, format_value


class PaperRow(TypedDict):
    """A row of a `PaperTable`."""

    algorithm: str
    cells: list[list[float] | None]
    """[mean, error] in percent, in the dataset's domain order or, on WILDS, that of the table's `metrics`."""
    average: list[float]
    variation: NotRequired[dict[str, Any]]
    """What an ablation fixed."""
    explanation: NotRequired[dict[str, float]]


class PaperTable(TypedDict):
    """A table of the RIDG or the GVRT paper, as published.json holds it."""

    paper: str
    table: str
    dataset: str
    presets: list[str]
    """The first has the published version of each method."""
    backbone: str
    draws: int
    trials: int
    rows: list[PaperRow]
    metrics: NotRequired[list[str]]
    sources: NotRequired[list[int]]
    """The domain indices of a single-source table."""
    hparams: NotRequired[dict[str, dict[str, list[Any]]]]
    """The values that a method must have. `*` stands for the methods that are not named."""


class Published(NamedTuple):
    """A published result, as it relates to one of our rows."""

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
        """Where it was published, such as `RIDG paper, Table 7`."""
        variation = f" ({format_settings(self.variation)})" if self.variation else ""
        return f"{self.paper} paper, Table {self.table}{variation}"


@cache
def published_tables() -> list[PaperTable]:
    """Returns the papers' tables that the package holds."""
    return json.loads(files("dgcli.report.analysis").joinpath("published.json").read_bytes())


def published_for(row: Row, selection: str) -> list[Published]:
    """Returns every published result of the row's method on its task, the closest to our protocol first."""
    setup = row.setup
    if not row.has_scores or row.metric_name != setup.data.metrics[0] or (len(setup.sources) > 1 and not row.parts):
        return []
    sources = [setup.data.domains.index(name) for name in setup.sources]
    results = []
    for table in published_tables():
        if table["dataset"] != setup.data.kind or table.get("sources", []) != sources:
            continue
        for paper_row in table["rows"]:
            if _matches(row, table, paper_row):
                results.append(_relate(row, selection, table, paper_row))
    return sorted(results, key=lambda result: (-len(result.variation), len(result.reasons)))


def _matches(row: Row, table: PaperTable, paper_row: PaperRow) -> bool:
    """Returns whether a paper's row has our method, ablation and number of columns."""
    setup = row.setup
    if paper_row["algorithm"] != setup.algorithm:
        return False
    if any(setup.overrides.get(name) != value for name, value in paper_row.get("variation", {}).items()):
        return False
    columns = table.get("metrics", setup.data.domains)
    return len(paper_row["cells"]) in (0, len(columns))


def _relate(row: Row, selection: str, table: PaperTable, paper_row: PaperRow) -> Published:
    def as_cell(mean_and_error: list[float]) -> Cell:
        return Cell(mean=mean_and_error[0], se=mean_and_error[1], n=table["trials"])

    columns = table.get("metrics", row.setup.data.domains)
    variation = paper_row.get("variation", {})
    return Published(
        paper=table["paper"],
        table=table["table"],
        variation=variation,
        cells={name: as_cell(pair) for name, pair in zip(columns, paper_row["cells"], strict=False) if pair},
        average=as_cell(paper_row["average"]),
        explanation=paper_row.get("explanation"),
        reasons=[
            *_method_reasons(row, table, variation),
            *_training_reasons(row, table, variation),
            *_protocol_reasons(row, selection, table),
        ],
    )


def _method_reasons(row: Row, table: PaperTable, variation: dict[str, Any]) -> Iterator[str]:
    if row.setup.code:
        yield "the method's code is not dgcli's own"
    if row.warnings:
        yield "its runs have warnings"
    reason = why_unmatched(table["paper"], table["table"], table["dataset"], row.setup.algorithm, variation)
    if reason:
        yield reason


def _training_reasons(row: Row, table: PaperTable, variation: dict[str, Any]) -> Iterator[str]:
    setup = row.setup
    allowed_by_method = table.get("hparams", {})
    allowed = allowed_by_method.get(setup.algorithm, allowed_by_method.get("*", {}))
    allowed = allowed | {name: [value] for name, value in variation.items()}
    paper_preset = table["presets"][0]
    if setup.preset in table["presets"]:
        yield from version_reasons(row, paper_preset, skip=allowed)
    else:
        yield f"the preset is {setup.preset}, not {paper_preset}"
    backbone = setup.settings.get("backbone", "not recorded")
    if backbone != table["backbone"]:
        yield f"the backbone is {backbone}, not {table['backbone']}"
    for name, values in allowed.items():
        recorded = [recorded_value(entry, name) for entry in row.entries]
        wrong = [value for value in recorded if value is not None and value not in values]
        if wrong:
            ours = format_value(wrong[0]) if wrong.count(wrong[0]) == len(wrong) else "searched"
            yield f"{name} is {ours}, not {format_value(values[-1])}"
    # `paired` says which seeds the methods share, which changes no method's expected accuracy.
    accounted_for = (*allowed, "backbone", "paired")
    other_overrides = {name: value for name, value in setup.overrides.items() if name not in accounted_for}
    if other_overrides:
        yield f"flags set {format_settings(other_overrides)}"


def _protocol_reasons(row: Row, selection: str, table: PaperTable) -> Iterator[str]:
    if row.setup.data.variant:
        yield f"the data differs from the published set ({row.setup.data.variant})"
    if selection != "training-domain":
        yield f"the selection rule is {selection}, not training-domain"
    if row.fewest_draws != row.most_draws:
        yield f"draws per cell: {row.fewest_draws} to {row.most_draws}, not {table['draws']}"
    elif row.most_draws != table["draws"]:
        yield f"draws per cell: {row.most_draws}, not {table['draws']}"
    trials = [row.cells[target].n for target in row.targets]
    fewest_trials = min(count for count in trials if count > 0)
    if fewest_trials < table["trials"]:
        yield f"trials per cell: {fewest_trials}, not {table['trials']}"
    if 0 in trials:
        yield "not every target has a result"
