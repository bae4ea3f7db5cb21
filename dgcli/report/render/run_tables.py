"""The tables that list single runs: the winners, those without a target, and those with a problem."""

from collections.abc import Sequence

from dgcli.core.tables import Table
from dgcli.report.analysis.rows import Row
from dgcli.report.analysis.tables import Report
from dgcli.report.render.cells import (
    EMPTY,
    format_number,
    mark_warnings,
    rounded,
    row_warning_notes,
    table_title,
    warning_notes,
)
from dgcli.report.values import format_settings, grouped


def winners_table(report: Report, rows: Sequence[Row]) -> Table | None:
    """Returns a table of each cell's winning run, with its hyper-parameters and command, if there are any."""
    lines = []
    for row in rows:
        for (target, _), pick in row.picks.items():
            entry = pick.entry
            hparams = {name: rounded(value) for name, value in entry.hparams.items()}
            line = [
                mark_warnings(row.label, entry.warnings),
                row.setup.preset,
                target,
                str(entry.trial),
                str(entry.draw),
                EMPTY if pick.step is None else str(pick.step),
                format_number(100 * pick.score),
                format_number(100 * pick.test[row.metric_name]),
                f"{entry.path}: {format_settings(hparams)}; {entry.command}",
            ]
            lines.append(line)
    if not lines:
        return None
    header = ["Algorithm", "Preset", "Target", "Trial", "Draw", "Step", "Selected on", "Test", "Run, settings; command"]
    title = table_title(report, rows[0], "the winning runs")
    notes = row_warning_notes(rows)
    return Table(header, lines, kind="winners", title=title, notes=notes, label_columns=3, ends_in_prose=True)


def untargeted_table(report: Report) -> Table | None:
    """Returns a table of the runs that trained on every domain, if there are any."""
    entries = report.untargeted
    if not entries:
        return None
    lines = []
    for entry in entries:
        setup = entry.setup
        validation = format_number(100 * entry.validation)
        label = mark_warnings(setup.method_label, entry.warnings)
        lines.append([setup.data.name, label, setup.preset, validation, str(entry.path)])
    return Table(
        ["Dataset", "Algorithm", "Preset", "Validation", "Run"],
        lines,
        kind="untargeted",
        title="Trained on every domain, so not tested",
        notes=warning_notes((str(entry.path), entry.warnings) for entry in entries),
        label_columns=3,
        ends_in_prose=True,
    )


def problems_table(report: Report, max_per_kind: int | None) -> Table | None:
    """Returns a table of the runs that need attention, if there are any."""
    if not report.problems:
        return None
    lines = []
    notes = []
    for same_kind in grouped(report.problems, lambda problem: problem.kind):
        listed = same_kind[:max_per_kind]
        lines += [[problem.kind, f"{problem.run}: {problem.message}"] for problem in listed]
        left_out = len(same_kind) - len(listed)
        if left_out:
            notes.append(f"And {left_out:,} more {same_kind[0].kind}; `dgcli report --details` names them all.")
    title = "Runs that need attention"
    return Table(
        ["Problem", "Run"], lines, kind="problems", title=title, notes=notes, label_columns=1, ends_in_prose=True
    )
