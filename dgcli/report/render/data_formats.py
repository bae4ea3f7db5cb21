"""A report for programs, as JSON and as CSV. Accuracies are unrounded percentages."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from dgcli.core.csv_text import csv_text
from dgcli.report.analysis.baselines import Comparison, difference_map
from dgcli.report.analysis.explanations import ExplanationScores
from dgcli.report.analysis.grids import Grid
from dgcli.report.analysis.published import Published
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.tables import Report
from dgcli.report.render.layout import answer_lines
from dgcli.report.statistics import Cell

Json = dict[str, Any]


def render_json(report: Report) -> str:
    return json.dumps(as_dict(report), indent=1) + "\n"


def as_dict(report: Report) -> Json:
    """Returns the report with the keys that docs/reports.md lists for JSON."""
    return {
        "selection": report.selection,
        "answers": answer_lines(report),
        "runs": len(report.runs),
        "rows": [_row_json(report, row) for row in report.rows],
        "baseline": report.versus.name,
        "matrices": [_matrix_json(report, matrix) for matrix in report.matrices],
        "summary": [method._asdict() | {"cells": _cells_json(method.cells, "dataset")} for method in report.summary],
        "grids": [_grid_json(grid) for grid in report.grids],
        "explanations": [_explanation_json(explanation) for explanation in report.explanations],
        "winners": [winner for row in report.rows for winner in _winners_json(row)],
        "untargeted": [
            {"run": str(entry.path), "validation": 100 * entry.validation, "warnings": entry.warnings}
            for entry in report.untargeted
        ],
        "problems": [problem._asdict() for problem in report.problems],
    }


def _names_json(row: Row, label: str) -> Json:
    setup = row.setup
    return {"dataset": setup.data.name, "algorithm": setup.algorithm, "label": label, "preset": setup.preset}


def _cells_json(cells: dict[str, Cell], name_key: str) -> list[Json]:
    return [{name_key: name, **cell._asdict()} for name, cell in cells.items()]


def _row_json(report: Report, row: Row) -> Json:
    setup = row.setup
    metrics: dict[str, Cell] = {}
    if setup.data.by_metric:
        metrics = {name: row.metric(name) for name in row.metric_names}
    column_key = "metric" if setup.data.by_metric else "domain"
    return _names_json(row, row.label) | {
        "metric": row.metric_name,
        "average": row.average,
        "worst": row.worst.mean,
        "cells": _cells_json(row.cells, "domain"),
        "by_trial": row.by_trial._asdict(),
        "metrics": _cells_json(metrics, "metric"),
        "versus_erm": _difference_json(report.versus_erm, row),
        "versus_baseline": _difference_json(report.versus, row),
        "differs": row.differs,
        "sources": setup.sources,
        "transductive": setup.transductive,
        "saw_target": setup.saw_target,
        "settings": setup.settings,
        "overrides": setup.overrides,
        "code": setup.code,
        "warnings": row.warnings,
        "data": asdict(setup.data),
        "published": [_published_json(paper, column_key) for paper in report.published[row]],
    }


def _difference_json(comparison: Comparison, row: Row) -> Json | None:
    if row not in comparison.differences:
        return None
    context = {"baseline": comparison.baselines[row].label, "warnings": _difference_warnings(comparison, row)}
    return comparison.differences[row]._asdict() | context


def _difference_warnings(comparison: Comparison, row: Row) -> list[str]:
    """Returns the warnings of a row and of its baseline, since their difference rests on both."""
    baseline = comparison.baselines.get(row)
    if baseline is None:
        return row.warnings
    return [*row.warnings, *(f"Its baseline, {baseline.label}: {warning}" for warning in baseline.warnings)]


def _published_json(paper: Published, column_key: str) -> Json:
    return {
        "paper": paper.paper,
        "table": paper.table,
        "variation": paper.variation,
        "average": paper.average._asdict(),
        "cells": _cells_json(paper.cells, column_key),
        "comparable": not paper.reasons,
        "reasons": paper.reasons,
    }


def _matrix_json(report: Report, matrix: Row) -> Json:
    erm = report.versus_erm.baselines.get(matrix)
    return _row_json(report, matrix) | {
        "targets": matrix.targets,
        "means": matrix.means_by_source,
        "minus_erm": difference_map(matrix, erm) if erm else None,
    }


def _grid_json(grid: Grid) -> Json:
    first = grid.rows[0]
    contents = {"names": grid.names, "axes": grid.axes, "targets": grid.targets, "means": grid.means}
    return _names_json(first, first.setup.method_label) | contents | {"warnings": grid.warnings}


def _explanation_json(explanation: ExplanationScores) -> Json:
    paper = explanation.published
    published = None
    if paper:
        published = {"scores": paper.explanation, "comparable": not paper.reasons, "reasons": paper.reasons}
    return _names_json(explanation.row, explanation.label) | {
        "targets": explanation.targets,
        "n": explanation.runs,
        "limit": explanation.limit,
        "scores": explanation.scores,
        "class_baseline": explanation.class_baseline,
        "swapped": explanation.swapped,
        "constant_baseline": explanation.constant_baseline,
        **explanation.fractions,
        "published": published,
        "warnings": explanation.row.warnings,
    }


def _winners_json(row: Row) -> Iterator[Json]:
    for (target, _), pick in row.picks.items():
        entry = pick.entry
        yield _names_json(row, row.label) | {
            "domain": target,
            "trial": entry.trial,
            "draw": entry.draw,
            "seed": entry.seed,
            "step": pick.step,
            "selected_on": 100 * pick.score,
            "test": 100 * pick.test[row.metric_name],
            "run": str(entry.path),
            "hparams": entry.hparams,
            "command": entry.command,
            "warnings": entry.warnings,
        }


class _Measurement(NamedTuple):
    """The columns of a CSV line that are not about its row as a whole."""

    domain: str
    metric: str
    mean: float | None
    se: float | None = None
    n: int | None = None
    published_mean: float | None = None
    published_error: float | None = None
    published_in: str | None = None
    comparable: str | None = None


def render_csv(report: Report) -> str:
    """Returns CSV with one measurement on each line, so that the columns are the same for every dataset."""
    header = ["dataset", "algorithm", "label", "preset", "selection", *_Measurement._fields, "warnings"]
    lines: list[Sequence[object]] = [header]

    def add(row: Row, label: str, measurements: Iterator[_Measurement], warnings: list[str]) -> None:
        names = [row.setup.data.name, row.setup.algorithm, label, row.setup.preset, report.selection]
        lines.extend([*names, *measurement, " ".join(warnings)] for measurement in measurements)

    comparisons = {"minus_erm": report.versus_erm}
    if report.versus.name != report.versus_erm.name:
        comparisons["minus_baseline"] = report.versus
    for row in report.rows:
        add(row, row.label, _accuracies(row, report.published[row]), row.warnings)
        for metric, comparison in comparisons.items():
            add(row, row.label, _differences(row, comparison, metric), _difference_warnings(comparison, row))
    for explanation in report.explanations:
        add(explanation.row, explanation.label, _sentence_scores(explanation), explanation.row.warnings)
    return csv_text(lines)


def _accuracies(row: Row, papers: list[Published]) -> Iterator[_Measurement]:
    """Yields a row's cells, each beside that of the closest published result."""
    paper = papers[0] if papers else None

    def beside(ours: _Measurement, theirs: Cell | None) -> _Measurement:
        if paper is None or theirs is None:
            return ours
        return ours._replace(
            published_mean=theirs.mean,
            published_error=theirs.se,
            published_in=paper.source,
            comparable="no" if paper.reasons else "yes",
        )

    their_cells = paper.cells if paper else {}
    if row.setup.data.by_metric:
        for metric in row.metric_names:
            yield beside(_Measurement("test", metric, *row.metric(metric)), their_cells.get(metric))
    else:
        for target in row.targets:
            yield beside(_Measurement(target, row.metric_name, *row.cells[target]), their_cells.get(target))
        yield beside(_Measurement("", f"average_{row.metric_name}", row.average), paper.average if paper else None)


def _differences(row: Row, comparison: Comparison, metric: str) -> Iterator[_Measurement]:
    difference = comparison.differences.get(row)
    if difference is None:
        return
    values = {
        metric: difference.mean,
        f"{metric}_low": difference.low,
        f"{metric}_high": difference.high,
        f"{metric}_p": difference.p_adjusted,
    }
    for name, value in values.items():
        yield _Measurement("; ".join(difference.targets), name, value, n=difference.n)


def _sentence_scores(explanation: ExplanationScores) -> Iterator[_Measurement]:
    scores_by_prefix = [
        ("", explanation.scores),
        ("constant_", explanation.constant_baseline),
        ("class_baseline_", explanation.class_baseline),
        ("swapped_", explanation.swapped),
        ("", explanation.percentages),
    ]
    for prefix, scores in scores_by_prefix:
        for name, value in scores.items():
            yield _Measurement("; ".join(explanation.targets), prefix + name, value, n=explanation.runs)
