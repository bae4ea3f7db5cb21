"""A sweep from start to end: list the jobs, run the unfinished ones, and keep, adapt and explain the winners."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from dgcli.adaptation.methods import LABELS
from dgcli.algorithms.method_files import pointing_at_method_files
from dgcli.config.resolve import default_preset
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import say, warn
from dgcli.core.names import choose, slug
from dgcli.core.ownership import check_record
from dgcli.core.paths import StrPath, runs_dir
from dgcli.dataset.fingerprint import check_unchanged
from dgcli.dataset.manifest import Dataset
from dgcli.report.analysis.selection import rule_named
from dgcli.runs.folder import RunFolder
from dgcli.runs.identity import changed_settings, check_same_run, describe_changes, resolve_like
from dgcli.runs.sweep_plan import PLAN, SweepPlan, extend_plan, read_plan
from dgcli.sweep.files import locate_file, read_spec
from dgcli.sweep.jobs import Job, list_jobs
from dgcli.sweep.local import Local
from dgcli.sweep.method_copies import with_copied_methods
from dgcli.sweep.pruning import Contest, contests_of
from dgcli.sweep.spec import Spec
from dgcli.sweep.status import Status, showing
from dgcli.sweep.tasks import Task
from dgcli.sweep.variants import fixed_in_search, variants_of
from dgcli.training.trackers import choose_trackers


class Executor(Protocol):
    """What runs a sweep's tasks: `Local` or `Slurm`."""

    @property
    def gpu(self) -> bool:
        """Whether the jobs will have a CUDA GPU, which decides the default preset."""

    def execute(self, folder: Path, tasks: list[Task], status: Status, *, frozen: bool) -> None:
        """Tries every task, and tells the status how each ended. `frozen` says that no job fine-tunes."""


@dataclass
class Outcome:
    """A sweep's jobs, and which of them are done or have failed."""

    folder: Path
    selection: str
    jobs: list[Job]
    keep: str
    done: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)
    """The cause, by job."""
    earlier_values: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By row, the values that it began with and that its preset has since changed."""

    @property
    def frozen(self) -> bool:
        """Whether no job fine-tunes."""
        return all(job.config.frozen for job in self.jobs)

    def values_of(self, job: Job) -> dict[str, Any]:
        """Returns the settings and hyper-parameters of a job's row, before any random draw."""
        return job.config.settings | job.config.hparams | self.earlier_values.get(job.row, {})


@pointing_at_method_files()
def run_sweep(
    flags: Spec | None = None,
    *,
    file: StrPath | None = None,
    out: StrPath | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    encoding: str | None = None,
) -> Outcome:
    """Runs the unfinished jobs of a sweep. A failed job raises nothing, and is listed in the outcome.

    Args:
        flags: What to run. Its values replace the file's.
        file: The path of a sweep file, or the name of one that comes with dgcli.
        out: The sweep's folder. By default, one under `runs/`.
        executor: By default, `Local()`.
        dry_run: Check and list the jobs, and write nothing.
        encoding: The sweep file's.
    """
    flags = flags or Spec()
    executor = executor or Local()
    path = locate_file(os.fspath(file)) if file else None
    file_spec = read_spec(path, encoding) if path else Spec()
    options = file_spec.given() | flags.given()
    selection = rule_named(options.get("selection", "training-domain"))
    default_name = slug(path.stem) if path else "sweep"
    folder = Path(out) if out else runs_dir() / default_name
    _check_folder(folder)
    plan = read_plan(folder)
    keep = choose(options.get("keep", plan.keep), ("winners", "all"), "--keep")
    presets = dict(plan.presets)
    trackers = choose_trackers(options.get("log", ()))
    adapt_methods = _adapt_methods(options.get("adapt", ()), selection)

    def preset_for(dataset: Dataset) -> str:
        if dataset.name not in presets:
            presets[dataset.name] = default_preset(dataset.kind, executor.gpu)
        return presets[dataset.name]

    variants = variants_of(file_spec, flags)
    fixed = fixed_in_search(file_spec)
    jobs, datasets = list_jobs(variants, selection, preset_for, folder, plan.jobs, fixed=fixed, dry_run=dry_run)
    if adapt_methods and any(len(job.config.targets) != 1 for job in jobs):
        raise UserError("--adapt needs one target in every job. Choose it with --target, or leave out --adapt.")
    outcome = Outcome(folder, selection, jobs, keep)
    unfinished = _record_ended_jobs(outcome)
    outcome.earlier_values = _earlier_preset_values(outcome, datasets)
    _announce(outcome, len(unfinished))
    if dry_run:
        return outcome

    for dataset in datasets.values():
        check_unchanged(dataset)
    extend_plan(folder, SweepPlan([job.folder for job in jobs], [selection], presets, keep))
    contests = _contests_to_prune(outcome) if keep == "winners" else {}
    tasks = [
        Task(
            folder,
            job.folder,
            job.request,
            contest=contests.get(job.folder),
            purpose=job.purpose,
            log=trackers,
            preset_changes=outcome.earlier_values.get(job.row, {}),
        )
        for job in with_copied_methods(unfinished, folder)
    ]
    _train(outcome, tasks, executor, contests)
    for method in adapt_methods:
        _use_winners(outcome, executor, method)
    if options.get("explain"):
        _use_winners(outcome, executor)
    return outcome


def _check_folder(folder: Path) -> None:
    if folder.is_file() or RunFolder(folder).record_file.exists():
        raise UserError(f"{folder} is a {'file' if folder.is_file() else 'run'}. Give the sweep its own --out folder.")
    check_record(folder / PLAN, folder / "sweep.lock")


def _record_ended_jobs(outcome: Outcome) -> list[Job]:
    """Adds the jobs that have ended to the outcome, and returns the others."""
    unfinished = []
    for job in outcome.jobs:
        task = Task(outcome.folder, job.folder, job.request)
        run = task.run
        if not run.record_file.exists():
            unfinished.append(job)
            continue
        try:
            tracked = run.record.request.track_target
        except UserError as error:
            outcome.failures[job.folder] = str(error)
            continue
        if job.request.track_target and not tracked:
            raise UserError(
                f"{run.path} did not record the target's accuracy, which --selection {outcome.selection} needs. "
                "Choose another --out."
            )
        if not task.has_ended():
            unfinished.append(replace(job, request=replace(job.request, track_target=tracked)))
            continue
        cause = task.failure()
        if cause:
            outcome.failures[job.folder] = cause
        else:
            outcome.done.add(job.folder)
    return unfinished


def _earlier_preset_values(outcome: Outcome, datasets: dict[str, Dataset]) -> dict[str, dict[str, Any]]:
    """Returns, for each row that has begun, the values that its preset has since changed. The row keeps them."""
    values: dict[str, dict[str, Any]] = {}
    for job in outcome.jobs:
        run = RunFolder(outcome.folder / job.folder)
        dataset = datasets[job.request.dataset or ""]
        is_prepared = len(dataset.samples) > 0
        if not is_prepared or job.row in values or not run.record_file.exists():  # one run speaks for its row
            continue
        try:
            record = run.record
        except UserError:
            continue
        request = replace(job.request, track_target=record.request.track_target)
        changed = changed_settings(record, resolve_like(record, request, dataset))
        values[job.row] = {name: earlier for name, (earlier, _) in changed.items()}
        check_same_run(run, resolve_like(record, request, dataset, values[job.row]))
        if changed:
            warn(f"{job.row} keeps what it began with: {describe_changes(changed)}. Another --out takes today's.")
    return values


def _announce(outcome: Outcome, unfinished: int) -> None:
    requests = [job.request for job in outcome.jobs]
    failed = f", {len(outcome.failures):,} failed" if outcome.failures else ""
    say(f"{len(requests):,} jobs in {outcome.folder}: {len(outcome.done):,} done{failed}, {unfinished:,} to run")
    for key in ("algo", "dataset", "preset"):
        names = dict.fromkeys(getattr(request, key) for request in requests)
        say(f"  {key}: {', '.join(names)}")
    draws = 1 + max(request.draw for request in requests)
    trials = 1 + max(request.trial for request in requests)
    pairs = sum(job.pair for job in outcome.jobs)
    with_pairs = f", for which {pairs:,} jobs hold out two domains" if pairs else ""
    say(f"  draws: {draws}, trials: {trials}, selection: {outcome.selection}{with_pairs}")


def _contests_to_prune(outcome: Outcome) -> dict[str, Contest]:
    rules = read_plan(outcome.folder).selections
    if "leave-one-out" in rules and outcome.selection != "leave-one-out":
        return {}  # only a leave-one-out command lists the pair runs that decide that rule's winners
    return contests_of(outcome.folder, outcome.jobs, rules)


def _train(outcome: Outcome, tasks: list[Task], executor: Executor, contests: dict[str, Contest]) -> None:
    _execute(outcome, tasks, executor)
    outcome.done |= {task.job for task in tasks if task.name not in outcome.failures}
    for contest in dict.fromkeys(contests.values()):  # a job can be killed between its end and its pruning
        try:
            contest.prune()
        except DgcliError as error:
            warn(f"{error} Until then, the runs that compete with it keep their models.")


def _adapt_methods(names: Sequence[str], selection: str) -> list[str]:
    if names and selection == "leave-one-out":
        raise UserError("--adapt has no pair runs for leave-one-out to select by. Choose another --selection.")
    return list(dict.fromkeys(choose(name, LABELS, "way to adapt") for name in names))


def _use_winners(outcome: Outcome, executor: Executor, adapt: str | None = None) -> None:
    """Adapts each selected run by that method or, without one, explains it."""
    contests = contests_of(outcome.folder, outcome.jobs, [outcome.selection])
    tasks = []
    for contest in dict.fromkeys(contests.values()):
        for run in contest.winners():
            task = Task(outcome.folder, run.path.relative_to(outcome.folder).as_posix(), request=None, adapt=adapt)
            if not task.has_ended():
                tasks.append(task)
    if tasks:
        say(f"Adapting {len(tasks):,} winning runs by {adapt}" if adapt else f"Explaining {len(tasks):,} winning runs")
        _execute(outcome, tasks, executor)


def _execute(outcome: Outcome, tasks: list[Task], executor: Executor) -> None:
    if tasks:
        with showing(len(tasks)) as status:
            executor.execute(outcome.folder, tasks, status, frozen=outcome.frozen)
        outcome.failures |= status.failures
