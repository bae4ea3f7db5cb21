"""`dgcli sweep`"""

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dgcli.cli import options
from dgcli.cli.output import print_json, print_line, print_table, suggest
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.names import choose
from dgcli.core.shell import quote

if TYPE_CHECKING:
    from dgcli.sweep.local import Local
    from dgcli.sweep.slurm import Slurm
    from dgcli.sweep.sweep import Outcome

_NAMED_FAILURES = 5
Names = list[str] | None


def command(
    file: Annotated[str | None, typer.Argument(help="A sweep's TOML file, or a name from `dgcli list sweeps`.")] = None,
    algo: Annotated[Names, typer.Option(help="Methods or .py files, with commas or repeated. Default: erm.")] = None,
    dataset: Annotated[Names, typer.Option(help="Prepared datasets. Default: the one prepared last.")] = None,
    target: Annotated[Names, typer.Option(help="Domains to hold out in turn. Default: all.")] = None,
    source: Annotated[Names, typer.Option(help="Train on just these domains.")] = None,
    single_source: Annotated[
        bool | None,
        typer.Option(
            "--single-source/--multi-source",
            help="Train one model on each source alone, or one on all sources together.",
        ),
    ] = None,
    draws: Annotated[
        int | None, typer.Option(help="Draws of random hyper-parameters; the first takes the defaults. Default: 1.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Repeats with another split and seed. Default: 3.")] = None,
    grid: Annotated[
        Names, typer.Option(metavar="KEY=A,B", help="Try each value of a setting; repeat for all combinations.")
    ] = None,
    selection: Annotated[
        str | None, typer.Option(help="The model selection rule: training-domain (default), leave-one-out or oracle.")
    ] = None,
    preset: options.Preset = None,
    backbone: Annotated[Names, typer.Option(help="The network, as for `train`; repeat to compare several.")] = None,
    frozen: options.Frozen = None,
    steps: options.Steps = None,
    image_size: options.ImageSize = None,
    batch_size: options.BatchSize = None,
    minutes: options.Minutes = None,
    augment: options.Augment = None,
    seed: options.Seed = None,
    overrides: options.Overrides = None,
    keep: Annotated[
        str | None,
        typer.Option(help="Which runs keep their weights: winners (the selected draws; the default) or all."),
    ] = None,
    explain: Annotated[
        bool | None, typer.Option("--explain/--no-explain", help="Run `dgcli explain` on the selected runs.")
    ] = None,
    adapt: Annotated[
        Names,
        typer.Option(help="Also adapt the selected runs to their unlabelled targets, by methods of `dgcli adapt`."),
    ] = None,
    log: options.Log = None,
    out: Annotated[
        Path | None, typer.Option(help="The sweep's folder. Default: runs/sweep, or runs/NAME for a sweep file.")
    ] = None,
    executor: Annotated[str, typer.Option(help="Where the jobs run: local or slurm.")] = "local",
    device: options.Device = "auto",
    parallel: Annotated[int | None, typer.Option(help="Jobs at once: per GPU, on the CPU, or per Slurm array.")] = None,
    partition: Annotated[str | None, typer.Option(help="Slurm: the partition.")] = None,
    time_limit: Annotated[
        int | None,
        typer.Option("--time", help="Slurm: a job's time limit in minutes, after which it is requeued. Default: 240."),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(help="Slurm: GPUs for each job, or 0 to train on CPUs. Default: 1.")
    ] = None,
    devices: Annotated[
        int | None, typer.Option(help="Slurm: data-parallel processes for each job. Default: as --gpus.")
    ] = None,
    cpus: Annotated[int | None, typer.Option(help="Slurm: cores for a job. Default: 8.")] = None,
    memory: Annotated[
        str | None, typer.Option(help="Slurm: a job's memory, such as 32G. Default: the cluster's.")
    ] = None,
    queue_size: Annotated[
        int | None, typer.Option(help="Slurm: the most jobs to queue at once. Default: 1000.")
    ] = None,
    sbatch: Annotated[Names, typer.Option(metavar="KEY=VALUE", help="Slurm: any other sbatch option.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the jobs' settings, time and disk; write nothing.")
    ] = False,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Train many runs, on this machine or on Slurm.

    dgcli sweep --algo erm,ridg
    dgcli sweep --algo gvrt --grid lambda_align=0.1,1 --grid lambda_expl=0.1,1
    dgcli sweep ridg-table1 --dataset pacs --executor slurm --partition gpu

    There is a job for every combination of method, dataset, held-out domain, hyper-parameter draw and trial. The same
    command again runs only what is unfinished.
    """
    from dgcli.sweep.spec import parse_spec
    from dgcli.sweep.sweep import run_sweep

    flags = {
        "algo": list(options.split_names(algo)),
        "dataset": list(options.split_names(dataset)),
        "target": list(options.split_names(target)),
        "source": list(options.split_names(source)),
        "adapt": list(options.split_names(adapt)),
        "log": list(options.split_names(log)),
        "single_source": single_source,
        "draws": draws,
        "trials": trials,
        "selection": selection,
        "preset": preset,
        "backbone": backbone,
        "frozen": frozen,
        "steps": steps,
        "image_size": image_size,
        "batch_size": batch_size,
        "minutes": minutes,
        "augment": augment,
        "seed": seed,
        "keep": keep,
        "explain": explain,
        "set": options.parse_overrides(overrides),
        "grid": _parse_grid(grid or []),
    }
    slurm_flags = {
        "partition": partition,
        "time": time_limit,
        "gpus": gpus,
        "cpus": cpus,
        "memory": memory,
        "devices": devices,
        "queue_size": queue_size,
        "sbatch": sbatch or None,
    }
    chosen_executor = _make_executor(executor, device, parallel, slurm_flags)
    spec = parse_spec(flags, "the flags")
    outcome = run_sweep(spec, file=file, out=out, executor=chosen_executor, dry_run=dry_run, encoding=encoding)
    if dry_run:
        from dgcli.cli.sweep_plan import add_plan, print_plan

        plan = add_plan(_summary(outcome), outcome, chosen_executor)
        if as_json:
            print_json(plan)
        else:
            print_plan(plan)
        suggest("the same command without --dry-run")
        return
    if as_json:
        print_json(_summary(outcome))
    else:
        _print(_summary(outcome))
    if outcome.done:
        rule = "" if outcome.selection == "training-domain" else f" --selection {outcome.selection}"
        suggest(f"dgcli report {quote(outcome.folder)}{rule}")
    if outcome.failures:
        raise DgcliError(_describe_failures(outcome.failures))


def _parse_grid(entries: list[str]) -> dict[str, str]:
    grid: dict[str, str] = {}
    for entry in entries:
        key, _, values = (part.strip() for part in entry.partition("="))
        if not key or not values:
            raise UserError(f"--grid {entry!r} is not of the form KEY=A,B. For example: --grid lr=1e-4,1e-3")
        grid[key] = f"{grid.get(key, '')},{values}"
    return grid


def _make_executor(name: str, device: str, parallel: int | None, slurm_flags: dict[str, Any]) -> "Local | Slurm":
    given = {key: value for key, value in slurm_flags.items() if value is not None}
    if choose(name, ("local", "slurm"), "executor") == "local":
        from dgcli.sweep.local import Local

        if given:
            flag = next(iter(given)).replace("_", "-")
            raise UserError(f"--{flag} applies only with --executor slurm.")
        return Local(device, parallel)
    from dgcli.sweep.slurm import Slurm

    if device != "auto":
        raise UserError("Slurm chooses the device. In place of --device, give --gpus 1 or --gpus 0.")
    return Slurm(parallel=parallel, **given)


def _summary(outcome: "Outcome") -> dict[str, Any]:
    """Returns what `--json` prints."""
    jobs = Counter(job.row for job in outcome.jobs)
    done = Counter(job.row for job in outcome.jobs if job.folder in outcome.done)
    failed = Counter(job.row for job in outcome.jobs if job.folder in outcome.failures)
    rows = [{"row": row, "jobs": jobs[row], "done": done[row], "failed": failed[row]} for row in jobs]
    totals = {"jobs": jobs.total(), "done": done.total(), "failed": len(outcome.failures)}
    failures = [{"job": job, "error": cause} for job, cause in outcome.failures.items()]
    return {"sweep": str(outcome.folder), **totals, "rows": rows, "failures": failures}


def _print(summary: dict[str, Any]) -> None:
    print_table(["Row", "Jobs", "Done", "Failed"], [list(row.values()) for row in summary["rows"]])
    print_line("{jobs:,} jobs: {done:,} done, {failed:,} failed".format(**summary))


def _describe_failures(failures: dict[str, str]) -> str:
    jobs_by_cause = defaultdict(list)
    for job, cause in failures.items():
        jobs_by_cause[cause].append(job)
    lines = [f"{len(failures):,} of the jobs failed."]
    for cause, jobs in jobs_by_cause.items():
        lines += [cause, *(f"  {job}" for job in jobs[:_NAMED_FAILURES])]
        if len(jobs) > _NAMED_FAILURES:
            lines.append(f"  and {len(jobs) - _NAMED_FAILURES:,} more, which --json lists")
    return "\n".join(lines)
