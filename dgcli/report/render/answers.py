"""Puts an `Answer` into words, and into a short ranking."""

from dgcli.core.tables import Table, printable
from dgcli.report.analysis.answers import Answer
from dgcli.report.analysis.rows import Row
from dgcli.report.render.cells import EMPTY, format_cell, format_signed, mark_warnings, metric_in_words
from dgcli.report.statistics import Difference
from dgcli.runs.commands import erm_command

_MOST_RANKED = 8
_MOST_NAMED_TARGETS = 2


def answer_sentences(answer: Answer) -> list[str]:
    """Returns a sentence that names the best method, and then those that compare it with the baseline."""
    best, *others = answer.ranking
    targets = answer.targets
    where = ", ".join(targets)
    if len(targets) > 1:
        where = f"average over {where if len(targets) <= _MOST_NAMED_TARGETS else f'{len(targets)} targets'}"
    figure = f"{format_cell(answer.ranking[best])}% {metric_in_words(best.metric_name)} on {where}"
    dataset = best.setup.data.name
    standing = f"has the best result on {dataset}:" if others else f"on {dataset} has"
    sentences = [f"{_name(best, answer)} {standing} {figure}.", *_versus(answer, best)]
    if answer.unranked:
        sentences.append("Rows that saw the target, or have other targets or sources, are not ranked.")
    return [printable(sentence) for sentence in sentences]


def _versus(answer: Answer, best: Row) -> list[str]:
    name = answer.versus.name
    difference = answer.versus.differences.get(best)
    if difference and difference.mean is not None:
        return [_describe(difference, name)]
    if name in (best.setup.method_label, best.label) or best in answer.versus.baselines.values():
        if len(answer.ranking) > 1:
            return [f"No method beats {name}."]
        return ["There is no other method to compare it with."]
    missing = f"There is no {name} run with the same settings and trial to compare it with."
    run = best.winners[0].run
    if name == "ERM" and run:
        command = erm_command(run.record, best.setup.set_by_method - best.setup.own_recipe)
        return [missing, f"Add one with: {command}"]
    return [missing]


def _describe(difference: Difference, baseline: str) -> str:
    gap = f"{format_signed(difference.mean)} points"
    if difference.low is not None:
        gap += f", 95% interval {format_signed(difference.low)} to {format_signed(difference.high)}"
    if difference.verdict == "too few trials":
        return f"One trial cannot tell whether it beats {baseline} ({gap}). Run the sweep with --trials 3."
    if difference.verdict == "no clear difference":
        corrected = ", after allowing for the number of methods" if (difference.low or 0) > 0 else ""
        return f"It does not clearly beat {baseline} ({gap}, {difference.n} trials){corrected}."
    standing = "beats" if difference.verdict == "better" else "trails"
    return f"It clearly {standing} {baseline} ({gap}, {difference.n} trials)."


def _name(row: Row, answer: Answer) -> str:
    has_several_presets = len({other.setup.preset for other in answer.ranking}) > 1
    return mark_warnings(f"{row.label}, {row.setup.preset}" if has_several_presets else row.label, row.warnings)


def ranking_table(answer: Answer) -> Table | None:
    """Returns the best rows and their baselines in a table that fits a phone, if there are several."""
    if len(answer.ranking) < 2:
        return None
    versus = answer.versus
    leaders = list(answer.ranking)[:_MOST_RANKED]
    baselines = [versus.baselines.get(row) for row in leaders]
    lines = []
    for row, cell in answer.ranking.items():
        if row in leaders or row in baselines:
            difference = versus.differences.get(row)
            compared = [format_signed(difference.mean), difference.verdict] if difference else [EMPTY, ""]
            lines.append([_name(row, answer), format_cell(cell), *compared])
    notes = [f"The best {len(leaders)} of {len(answer.ranking)} rows."] if len(lines) < len(answer.ranking) else []
    header = ["Algorithm", "Average", f"Against {versus.name}", "Verdict"]
    return Table(header, lines, kind="ranking", notes=notes, label_columns=1)
