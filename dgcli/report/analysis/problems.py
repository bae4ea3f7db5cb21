"""Listing the runs that failed, collapsed, did not finish or are not there at all."""

from collections.abc import Iterator, Sequence
from itertools import product

from dgcli.report.analysis.rows import Row
from dgcli.report.load.entries import Entry, Problem
from dgcli.report.load.reading import FoundRuns

PROBLEM_KINDS = ("damaged", "failed", "diverged", "collapsed", "unrecorded", "duplicate", "unfinished", "missing")
"""In the order in which a report lists them."""


def find_problems(found: FoundRuns, rows: Sequence[Row]) -> Iterator[Problem]:
    """Yields the problems that do not depend on the selection rule."""
    yield from found.problems
    for entry in found.entries:
        yield from _problems_of_run(entry)
    started = {str(entry.path) for entry in found.entries} | {problem.run for problem in found.problems}
    planned = dict.fromkeys(map(str, found.planned))  # an ordered set
    for folder in planned:
        if folder not in started:
            yield Problem("missing", folder, "It has not begun to train. Run the same `dgcli sweep` again.")
    for row in rows:
        if not any(str(entry.path) in planned for entry in row.entries):
            yield from _missing_draws(row)


def _problems_of_run(entry: Entry) -> Iterator[Problem]:
    run = str(entry.path)
    if entry.status == "failed":
        yield Problem("failed", run, entry.error)
    elif entry.status == "unfinished" and entry.run:
        yield Problem("unfinished", run, "It is not counted. The command that started it resumes it.")
    elif entry.status == "unfinished":
        message = "It is not counted. Its folder has no file named `done`, or its log stops early."
        yield Problem("unfinished", run, message)
    elif entry.error:
        yield Problem("diverged", run, entry.error)
    if entry.collapsed:
        yield Problem("collapsed", run, "Validation accuracy stayed at chance. It still takes part in selection.")


def _missing_draws(row: Row) -> Iterator[Problem]:
    """Yields the gaps in a row that no sweep planned. It is taken to want each draw for each trial and target."""
    entries = [entry for entry in row.entries if not entry.pair and not entry.adapted]
    jobs = {(target, entry.trial, entry.draw) for entry in entries for target in entry.targets}
    targets = [target for target in row.targets if target in row.tried_targets]
    trials = sorted({entry.trial for entry in entries})
    draws = sorted({entry.draw for entry in entries})
    for target, trial in product(targets, trials):
        missing = [str(draw) for draw in draws if (target, trial, draw) not in jobs]
        if missing:
            name = f"{row.setup.data.name}, {row.label}, preset {row.setup.preset}, target {target}, trial {trial}"
            yield Problem("missing", name, f"There is no run for draw {', '.join(missing)}.")
