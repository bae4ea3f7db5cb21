"""`sweep.json`: what the sweeps in a folder set out to run, so that a report can name what is missing."""

from dataclasses import dataclass, field
from pathlib import Path

from dgcli.core.documents import Format
from dgcli.core.files import locked, remove_partials

PLAN = "sweep.json"
PLAN_FORMAT = Format("dgcli-sweep", 1, "Delete it and run the same `dgcli sweep` command, which keeps finished runs.")


@dataclass(frozen=True)
class Plan:
    jobs: list[str] = field(default_factory=list)
    """Each job's run folder, relative to the sweep's and with forward slashes."""
    selections: list[str] = field(default_factory=list)
    """The rules whose winners keep their models."""
    presets: dict[str, str] = field(default_factory=dict)
    """By dataset, the default preset that the first command's device chose."""
    keep: str = "winners"
    """Stored, so that a later command that leaves out `--keep all` drops no model."""


def read_plan(folder: Path) -> Plan:
    """The plan of the sweep in `folder`; an empty one if there is none."""
    path = folder / PLAN
    if not path.exists():
        return Plan()
    try:
        return Plan(**PLAN_FORMAT.read(path))
    except TypeError as error:
        raise PLAN_FORMAT.damaged(path, f"unexpected contents: {error}") from None


def extend_plan(folder: Path, more: Plan) -> None:
    with locked(folder / "sweep.lock", f"the sweep in {folder}", wait=True):
        remove_partials(folder, PLAN)
        before = read_plan(folder)
        jobs, selections = sorted({*before.jobs, *more.jobs}), sorted({*before.selections, *more.selections})
        PLAN_FORMAT.write(folder / PLAN, vars(Plan(jobs, selections, more.presets | before.presets, more.keep)))
