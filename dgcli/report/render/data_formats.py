"""A report for programs: JSON and CSV. Accuracies are unrounded percentages."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from dgcli.core.csv_text import csv_text
from dgcli.report.analysis.baselines import Comparison
from dgcli.report.analysis.explanations import Explained
from dgcli.report.analysis.published import Published
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.tables import Report
from dgcli.report.render.accuracy_sheets import difference_map
from dgcli.report.render.layout import explanation_paper
from dgcli.report.statistics import Cell

_CSV_HEADER = (
    "dataset", "algorithm", "label", "preset", "selection", "domain", "metric", "mean", "se", "n",
    "published_mean", "published_error", "published_in", "comparable", "warnings",
)  # fmt: skip

Json = dict[str, Any]


def as_dict(report: Report) -> Json:
    return {
        "selection": report.selection,
        "runs": len(report.runs),
        "rows": [_row(report, row) for row in report.rows],
        "baseline": report.versus.name,
        "matrices": [_matrix(report, matrix) for matrix in report.matrices],
        "summary": [one._asdict() | {"cells": _cells(one.cells, "dataset")} for one in report.summary],
        "grids": [
            _names(grid.rows[0]) | {"label": grid.rows[0].setup.method_label} | _without(grid._asdict(), "rows")
            for grid in report.grids
        ],
        "explanations": [_explained(report, one) for one in report.explanations],
        "winners": [winner for row in report.rows for winner in _winners(row)],
        "untargeted": [
            {"run": str(one.path), "validation": 100 * one.validation, "warnings": one.warnings}
            for one in report.untargeted
        ],
        "problems": [problem._asdict() for problem in report.problems],
    }


def render_json(report: Report) -> str:
    return json.dumps(as_dict(report), indent=1) + "\n"


def _without(values: Json, name: str) -> Json:
    return {key: value for key, value in values.items() if key != name}


def _names(row: Row) -> Json:
    setup = row.setup
    return {"dataset": setup.data.name, "algorithm": setup.algorithm, "label": row.label, "preset": setup.preset}


def _cells(cells: dict[str, Cell], key: str) -> list[Json]:
    return [{key: name, **cell._asdict()} for name, cell in cells.items()]


def _row(report: Report, row: Row) -> Json:
    setup = row.setup
    by_metric = setup.data.by_metric
    return _names(row) | {
        "metric": setup.data.metrics[0],
        "average": row.average,
        "cells": _cells(row.cells, "domain"),
        "by_trial": row.by_trial._asdict(),
        "metrics": _cells({name: row.metric(name) for name in setup.data.metrics}, "metric") if by_metric else [],
        "versus_erm": _difference(report.versus_erm, row),
        "versus_baseline": _difference(report.versus, row),
        "differs": row.differs,
        "sources": setup.sources,
        "transductive": setup.transductive,
        "settings": setup.settings,
        "overrides": setup.overrides,
        "code": setup.code,
        "warnings": row.warnings,
        "data": asdict(setup.data),
        "published": [_published(paper, "metric" if by_metric else "domain") for paper in report.published[row]],
    }


def _difference(comparison: Comparison, row: Row) -> Json | None:
    gap = comparison.differences.get(row)
    return gap._asdict() | {"baseline": comparison.baselines[row].label} if gap else None


def _published(paper: Published, key: str) -> Json:
    return {
        "paper": paper.paper,
        "table": paper.table,
        "variation": paper.variation,
        "average": paper.average._asdict(),
        "cells": _cells(paper.cells, key),
        "comparable": not paper.reasons,
        "reasons": paper.reasons,
    }


def _matrix(report: Report, matrix: Row) -> Json:
    erm = report.versus_erm.baselines.get(matrix)
    return _row(report, matrix) | {
        "targets": matrix.targets,
        "means": [[part.cell(target).mean for target in matrix.targets] for part in matrix.parts],
        "minus_erm": difference_map(matrix, erm) if erm else None,
    }


def _explained(report: Report, one: Explained) -> Json:
    paper = explanation_paper(report, one)
    published = paper and {"scores": paper.explanation, "comparable": not paper.reasons, "reasons": paper.reasons}
    scope = {"targets": one.targets, "n": one.runs, "limit": one.limit, "label": one.label}
    checks = {"class_baseline": one.class_baseline, "swapped": one.swapped, "constant_baseline": one.constant_baseline}
    scores = {"scores": one.scores, **checks, **one.shares, "published": published}
    return _names(one.row) | scope | scores


def _winners(row: Row) -> Iterator[Json]:
    for (target, _), pick in row.picks.items():
        entry = pick.entry
        yield _names(row) | {
            "domain": target,
            "trial": entry.trial,
            "draw": entry.draw,
            "seed": entry.seed,
            "step": pick.step,
            "selected_on": 100 * pick.score,
            "test": 100 * pick.test[row.setup.data.metrics[0]],
            "run": str(entry.path),
            "hparams": entry.hparams,
            "command": entry.command,
        }


def render_csv(report: Report) -> str:
    """One figure to a line, so that the columns are the same for every dataset."""
    lines: list[Sequence[object]] = [_CSV_HEADER]
    explained = [(one.row, one.label, _explanation_figures(one)) for one in report.explanations]
    for row, label, figures in [*((row, row.label, _figures(report, row)) for row in report.rows), *explained]:
        for line in figures:
            values = [*(_names(row) | {"label": label}).values(), report.selection, *line]
            blanks = [None] * (len(_CSV_HEADER) - len(values) - 1)
            lines.append([*values, *blanks, " ".join(row.warnings)])
    return csv_text(lines)


def _figures(report: Report, row: Row) -> Iterator[list[Any]]:
    paper = next(iter(report.published[row]), None)

    def beside(theirs: Cell | None) -> list[Any]:
        return [theirs.mean, theirs.se, paper.source, "no" if paper.reasons else "yes"] if paper and theirs else []

    published = paper.cells if paper else {}
    if row.setup.data.by_metric:
        yield from (["test", name, *row.metric(name), *beside(published.get(name))] for name in row.setup.data.metrics)
    else:
        yield from ([name, "accuracy", *row.cells[name], *beside(published.get(name))] for name in row.targets)
        yield ["", "average_accuracy", row.average, None, None, *beside(paper.average if paper else None)]
    chosen = {"minus_baseline": report.versus} if report.versus.name != report.versus_erm.name else {}
    for prefix, comparison in ({"minus_erm": report.versus_erm} | chosen).items():
        if gap := comparison.differences.get(row):
            for suffix, value in {"": gap.mean, "_low": gap.low, "_high": gap.high, "_p": gap.p_adjusted}.items():
                yield ["; ".join(gap.targets), prefix + suffix, value, None, gap.n]


def _explanation_figures(one: Explained) -> Iterator[list[Any]]:
    checks = {"constant": one.constant_baseline, "class_baseline": one.class_baseline, "swapped": one.swapped}
    baselines = {f"{check}_{name}": value for check, scores in checks.items() for name, value in scores.items()}
    shares = {name: None if share is None else 100 * share for name, share in one.shares.items()}
    for name, value in (one.scores | baselines | shares).items():
        yield ["; ".join(one.targets), name, value, None, one.runs]
