"""What `dgcli sweep --dry-run` shows beyond the counts of jobs: each row's settings, time and disk."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from dgcli.cli.output import print_line, print_table, setting_text
from dgcli.config.run_config import SETTINGS
from dgcli.core.tables import printable
from dgcli.sweep.estimate import Cost, estimate
from dgcli.sweep.sweep import Outcome

if TYPE_CHECKING:
    from dgcli.sweep.local import Local
    from dgcli.sweep.slurm import Slurm

_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def add_plan(summary: dict[str, Any], outcome: Outcome, executor: "Local | Slurm") -> dict[str, Any]:
    """Returns a sweep's summary with the settings and the estimate added."""
    at_once, cores = executor.capacity(outcome.frozen)
    needed = estimate(outcome, gpu=executor.gpu, cores=cores, at_once=at_once)
    jobs = {job.row: job for job in outcome.jobs}
    rows = []
    for row in summary["rows"]:
        job = jobs[row["row"]]
        details = {"draws": 1 + job.request.draw, "settings": outcome.values_of(job)}
        rows.append(row | details | _cost_fields(needed.rows[job.row]))
    total = _cost_fields(needed.total) | {"at_once": needed.at_once, "basis": needed.basis}
    return summary | {"rows": rows, "estimate": total}


def _cost_fields(cost: Cost | None) -> dict[str, Any]:
    if cost is None:
        return {"seconds": None, "bytes": None}
    return {"seconds": [round(seconds, 1) for seconds in cost.seconds], "bytes": cost.disk}


def print_plan(plan: dict[str, Any]) -> None:
    """Prints what `add_plan` returned."""
    rows = plan["rows"]
    _print_settings(rows)
    cells = [
        [row["row"], row["jobs"], row["done"], row["failed"], _duration(row["seconds"]), _size(row["bytes"])]
        for row in rows
    ]
    print_table(["Row", "Jobs", "Done", "Failed", "Time left", "Disk"], cells)
    print_line("{jobs:,} jobs: {done:,} done, {failed:,} failed".format(**plan))
    total = plan["estimate"]
    time = _duration(total["seconds"])
    at_once = total["at_once"]
    if total["seconds"] and at_once != 0:
        time += " in all"
        if at_once and at_once > 1:
            time += f", or {_duration([seconds / at_once for seconds in total['seconds']])} with {at_once} jobs at once"
    print_line(f"Estimated time: {time}")
    print_line(f"Estimated disk: {_size(total['bytes'])}")
    for sentence in total["basis"]:
        print_line(f"  {printable(sentence)}")


def _print_settings(rows: list[dict[str, Any]]) -> None:
    """Prints the values that all rows share once, and the others for each row."""
    values = {row["row"]: _settings_with_effect(row["settings"]) for row in rows}
    first, *others = values.values()
    shared = [text for text in first if all(text in other for other in others)]
    print_line(printable(f"Settings of every row: {', '.join(shared)}"))
    if any(row["draws"] > 1 for row in rows):
        print_line("These are the values of draw 0. The other draws take the searched hyper-parameters at random.")
    print_line("")
    own = [[row, ", ".join(text for text in texts if text not in shared)] for row, texts in values.items()]
    if any(texts for _, texts in own):
        print_table(["Row", "Its own settings"], own)


def _settings_with_effect(values: dict[str, Any]) -> list[str]:
    other_kind = "frozen" if values["frozen"] is False else "fine-tuning"
    unused = {name for name, setting in SETTINGS.items() if setting.only == other_kind}
    return [f"{name}={setting_text(value)}" for name, value in values.items() if name not in unused]


def _duration(bounds: Sequence[float] | None) -> str:
    """Formats a range of seconds with two significant digits, such as `1.5 to 6 hours`."""
    if bounds is None:
        return "unknown"
    unit, seconds = next((unit for unit in _UNITS if min(bounds) >= unit[1]), _UNITS[-1])
    rounded = [float(f"{bound / seconds:.2g}") for bound in bounds]
    return f"{' to '.join(dict.fromkeys(f'{number:,.10g}' for number in rounded))} {unit}"


def _size(size: int | None) -> str:
    return "unknown" if size is None else decimal(size)
