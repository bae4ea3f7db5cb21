"""The three selection rules: a step within each draw, then a draw within each cell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dgcli.core.names import choose
from dgcli.report.load.entries import Entry, Problem, Step, grouped
from dgcli.report.load.own_runs import read_run
from dgcli.report.statistics import Replicate, mean
from dgcli.runs.folder import RunFolder

RULES = {
    "training-domain": "training-domain validation",
    "leave-one-out": "leave-one-domain-out validation",
    "oracle": "the ORACLE rule, which looks at the target domain",
}


class Candidate(NamedTuple):
    """What one draw offers to a cell."""

    entry: Entry
    score: float
    step: int | None
    test: dict[str, float]


@dataclass
class Selected:
    """The outcome for the runs of one row."""

    candidates: dict[tuple[str, Replicate], list[Candidate]] = field(default_factory=lambda: defaultdict(list))
    problems: list[Problem] = field(default_factory=list)

    def picks(self) -> dict[tuple[str, Replicate], Candidate]:
        """The best score wins, and among equals the largest draw."""
        return {
            cell: max(self.candidates[cell], key=lambda candidate: (candidate.score, candidate.entry.draw))
            for cell in sorted(self.candidates)
        }


def rule_named(selection: str) -> str:
    return choose(selection, RULES, "selection rule")


def by_row(entries: Iterable[Entry]) -> list[list[Entry]]:
    return grouped((entry for entry in entries if entry.targets), lambda entry: entry.setup.key)


def winners(runs: list[RunFolder], selection: str) -> list[RunFolder]:
    """The runs that win a cell of their row, for one target and trial. Pair runs never do."""
    rule = rule_named(selection)
    rows = by_row(read_run(run, rule) for run in runs)
    won = {pick.entry.path for row in rows for pick in select(row, rule).picks().values()}
    return [run for run in runs if run.path in won]


def select(entries: list[Entry], rule: str) -> Selected:
    selected = Selected()
    problems: list[Problem] = []
    usable = []
    # Of two copies of a job, count the one that the rule can use, such as a rerun with --track-target.
    ordered = sorted(entries, key=lambda entry: (entry.status != "done", bool(_lack(entry, rule))))
    for entry, held_out, replicate in _with_replicates(ordered, problems):
        if entry.status != "done" or (entry.pair and rule != "leave-one-out"):
            continue
        if lack := _lack(entry, rule):
            problems.append(Problem("unrecorded", str(entry.path), lack))
        else:
            usable.append((entry, held_out, replicate))
    pairs = {(held_out, entry.draw, replicate): entry for entry, held_out, replicate in usable if entry.pair}
    for entry, held_out, replicate in usable:
        if entry.pair:
            continue
        (target,) = held_out
        if rule == "leave-one-out":
            others = [name for name in entry.setup.data.domains if name != target]
            partners = {name: pairs.get((held_out | {name}, entry.draw, replicate)) for name in others}
            offer = _leave_one_out(entry, target, partners)
        else:
            offer = _oracle(entry, target) if rule == "oracle" else _training_domain(entry, target)
        if isinstance(offer, Problem):
            problems.append(offer)
        else:
            selected.candidates[target, replicate].append(offer)
    selected.problems = list(dict.fromkeys(problems))
    return selected


def _with_replicates(
    entries: list[Entry], problems: list[Problem]
) -> Iterator[tuple[Entry, frozenset[str], Replicate]]:
    """Each run with each target or pair that it serves.

    Choosing the best of several seeds would flatter a method, so each further seed is a sample of its own.
    """
    jobs: dict[tuple[frozenset[str], int, int], dict[int, Entry]] = defaultdict(dict)
    for entry in entries:
        for held_out in [entry.targets] if entry.pair else [(target,) for target in entry.targets]:
            first = jobs[frozenset(held_out), entry.trial, entry.draw].setdefault(entry.seed, entry)
            if first is not entry and entry.status == "done":
                message = f"It has the settings and seed of {first.path}, which is counted in its place."
                problems.append(Problem("duplicate", str(entry.path), message))
    for (domains, trial, _), seeds in jobs.items():
        for place, seed in enumerate(sorted(seeds)):
            yield seeds[seed], domains, (trial, place)


def _lack(entry: Entry, rule: str) -> str:
    """Why the rule cannot use this run, if it cannot."""
    if rule == "training-domain":
        return ""
    other_rule = "Report it with --selection training-domain."
    if rule == "leave-one-out" and (entry.setup.sources or len(entry.setup.data.columns) < 3):
        return f"Leave-one-out needs three or more domains, with all but the target as sources. {other_rule}"
    if entry.averaged and (rule != "oracle" or entry.average_holdout):
        return ""
    if not entry.steps and entry.selected_step is None:
        return f"A merged model has no evaluations for the {rule} rule to choose from. {other_rule}"
    if not entry.steps or not all(target in step.test for step in entry.steps for target in entry.targets):
        return f"It did not record the target's accuracy, which the {rule} rule needs. Train it with --track-target."
    if rule == "oracle" and not all(target in entry.steps[-1].holdout for target in entry.targets):
        return f"This dataset keeps no part of the target aside for the oracle rule. {other_rule}"
    if entry.averaged:
        return (
            "Its log has the un-averaged network's figures, and the oracle rule needs the average's, which the dgcli "
            f"that trained it did not record. Train it again with another --out. {other_rule}"
        )
    return ""


def _training_domain(entry: Entry, target: str) -> Candidate:
    return Candidate(entry, entry.validation, entry.selected_step, entry.test[target])


def _oracle(entry: Entry, target: str) -> Candidate:
    last = entry.choices[-1]
    return _offer(entry, target, last, last.holdout[target])


def _offer(entry: Entry, target: str, choice: Step, score: float) -> Candidate:
    step = entry.selected_step if entry.averaged else choice.step
    return Candidate(entry, score, step, {"accuracy": choice.test[target]})


def _leave_one_out(entry: Entry, target: str, partners: dict[str, Entry | None]) -> Candidate | Problem:
    if absent := [name for name, partner in partners.items() if partner is None]:
        message = (
            f"Leave-one-out also needs finished runs that hold out {target} together with {', '.join(absent)}. "
            "`dgcli sweep --selection leave-one-out` trains them."
        )
        return Problem("unrecorded", str(entry.path), message)
    curves = [{step.step: step.test[name] for step in pair.choices} for name, pair in partners.items() if pair]
    offers = [
        _offer(entry, target, step, mean(curve[step.step] for curve in curves))
        for step in entry.choices
        if all(step.step in curve for curve in curves)
    ]
    if not offers:
        return Problem("unrecorded", str(entry.path), "It shares no evaluated step with its pair runs.")
    return max(offers, key=lambda offer: offer.score)  # `max` keeps the earliest of equals
