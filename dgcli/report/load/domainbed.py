"""Reading the `results.jsonl` files of DomainBed, of its forks, and of the SWAD and MIRO code base."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.report.load.differences import BOOKKEEPING
from dgcli.report.load.entries import Data, Entry, Setup, Step, canonical, fixed_sources
from dgcli.report.load.swad_log import Average, read_endings
from dgcli.report.statistics import mean

RECORDS = "results.jsonl"
PRESET = "imported"

# DomainBed's name: our kind, the number of classes and the domains in index order.
_DATASETS = {
    "PACS": ("pacs", 7, ("art_painting", "cartoon", "photo", "sketch")),
    "VLCS": ("vlcs", 5, ("Caltech101", "LabelMe", "SUN09", "VOC2007")),
    "OfficeHome": ("office-home", 65, ("Art", "Clipart", "Product", "Real World")),
    "TerraIncognita": ("terra-incognita", 10, ("location_100", "location_38", "location_43", "location_46")),
    "DomainNet": ("domain-net", 345, ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")),
    "RotatedMNIST": ("other", 10, ("0", "15", "30", "45", "60", "75")),
    "ColoredMNIST": ("other", 2, ("+90%", "+80%", "-90%")),
}
_SWITCHES = ("resnet18", "resnet50_augmix", "vit", "dinov2", "freeze_bn")
_JOB_FLAGS = ("dataset", "algorithm", "hparams_seed", "trial_seed", "seed", "hparams", "data_dir")
_FIRST_SETTINGS = ("steps", "checkpoint_freq", "holdout_fraction", "uda_holdout_fraction", "task")
_VALIDATION = re.compile(r"env\d+_out(_acc)?")
_CHANCE_MARGIN = 1.1


class Evaluation(BaseModel):
    """One line. Its accuracies are extra fields: `env0_in_acc`, or `env0_in` in the SWAD code base."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    step: int
    args: dict[str, Any]
    hparams: dict[str, Any] = {}
    loss: object = None

    @property
    def from_swad_code(self) -> bool:
        """That code trains for one target after another, into one file."""
        return "real_test_envs" in self.args

    @property
    def held_out(self) -> tuple[int, ...]:
        given = self.args["real_test_envs" if self.from_swad_code else "test_envs"]
        return (given,) if isinstance(given, int) else tuple(sorted(set(given)))

    @property
    def settings(self) -> dict[str, Any]:
        """Every argument that may bear on accuracy, known to DomainBed or not."""
        names = [name for name in (*_FIRST_SETTINGS, *self.args) if self.args.get(name) is not None]
        return {name: self.args[name] for name in names if not BOOKKEEPING.fullmatch(name)}

    @property
    def command(self) -> str:
        words = ["python", "-m", "domainbed.scripts.train"]
        flags = {name: self.args.get(name) for name in _JOB_FLAGS} | self.settings
        if self.from_swad_code:
            words = ["python", "train_all.py", str(self.args.get("name", "run"))]
            flags |= {name: value for name, value in self.hparams.items() if not isinstance(value, dict)}
        else:
            flags["test_envs"] = list(self.held_out)
        for name, value in flags.items():
            if isinstance(value, bool) and name in self.args:
                words += [f"--{name}"] * value
            elif value is not None:
                words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        return shlex.join(words)

    def accuracy(self, index: int, part: str) -> float:
        scores, short = self.model_extra or {}, f"env{index}_{part}"
        key = short if short in scores and f"{short}_acc" not in scores else f"{short}_acc"
        if not isinstance(value := scores[key], int | float) or not 0 <= value <= 1:
            raise ValueError(f"{key} is {value!r} at step {self.step}, not a fraction")
        return value


Job = list[Evaluation]


def read_records(file: Path) -> list[Entry]:
    """The entries of each job in the file; a folder that was used again can hold several."""
    try:
        return list(_entries(file.parent, _jobs(_lines(file))))
    except KeyError as error:
        raise _damaged(file, f"a record has no {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(file, f"{'.'.join(map(str, first['loc'])) or 'a line'}: {first['msg']}") from None
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise _damaged(file, str(error)) from None


def _damaged(file: Path, reason: str) -> UserError:
    return UserError(f"{file} is not as DomainBed writes it ({reason}). Restore it, or move its folder away.")


def _lines(file: Path) -> list[Evaluation]:
    content = file.read_bytes()
    lines = content.decode(json.detect_encoding(content), errors="replace").rstrip().splitlines()
    documents = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                documents.append(json.loads(line))
        except (ValueError, RecursionError):
            if number < len(lines):
                raise ValueError(f"line {number} is not JSON") from None
            warn(f"{file} ends in a half-written line, which was skipped.")
    return [Evaluation.model_validate(document) for document in documents]


def _jobs(lines: list[Evaluation]) -> list[Job]:
    """A restarted job appends its steps again. Of each job, keep the latest attempt among those that got furthest."""
    attempts: list[Job] = []
    for line in lines:
        last = attempts[-1][-1] if attempts else None
        same_job = last is not None and (line.args == last.args or _identity(line) == _identity(last))
        if last is None or line.step <= last.step or line.held_out != last.held_out:
            # A fork that resumes from a checkpoint repeats only the steps after it.
            attempts.append([earlier for earlier in attempts[-1] if earlier.step < line.step] if same_job else [])
        elif not same_job:
            raise ValueError(f"its args change in the middle of a run, at step {line.step}")
        attempts[-1].append(line)
    furthest = {_identity(job[0]): job for job in sorted(attempts, key=lambda attempt: attempt[-1].step)}
    return [job for job in attempts if furthest[_identity(job[0])] is job]


def _identity(line: Evaluation) -> str:
    hparams = {name: value for name, value in line.hparams.items() if not BOOKKEEPING.fullmatch(name)}
    return canonical([line.command, line.held_out, hparams])


def _entries(folder: Path, jobs: list[Job]) -> Iterator[Entry]:
    done = (folder / "done").exists()
    endings = read_endings(folder) if any(job[0].from_swad_code for job in jobs) else {}
    for job in jobs:
        first, entry = job[0], _entry(folder, job)
        averages, ending = first.from_swad_code and first.hparams.get("swad"), endings.get(first.held_out)
        # A `done` file may be another job's. SWAD ends early of its own accord.
        alike = (other for other in jobs if other[0].args.get("steps") == first.args.get("steps"))
        cut_short = not averages and job[-1].step < max(other[-1].step for other in alike)
        if ending:
            finished = ending.finished
        elif first.from_swad_code and not done and job is jobs[-1] and not cut_short:
            steps = first.args.get("steps")
            interval = first.args.get("checkpoint_freq") or job[-1].step - job[-min(2, len(job))].step
            finished = bool(averages) or not steps or job[-1].step + interval >= steps
            if averages or (not steps and len(jobs) == 1):
                entry.warnings.append("Without its log.txt, nothing shows that its training ran to the end.")
        else:
            finished = (done or first.from_swad_code) and not cut_short
        if finished:
            _finish(entry, job)
        if ending and ending.average:
            yield _averaged(entry, ending.average)
        if averages:
            entry.setup = replace(entry.setup, overrides=entry.setup.overrides | {"weights": "un-averaged"})
            entry.warnings.append("These are the figures without SWAD's averaging; those with it are only in log.txt.")
        yield entry


def _averaged(plain: Entry, average: Average) -> Entry:
    (target,) = plain.targets
    label = f"{plain.setup.algorithm_label}+SWAD".removeprefix("ERM+")
    return replace(
        plain,
        setup=replace(plain.setup, algorithm=label.lower(), algorithm_label=label),
        selected_step=plain.steps[-1].step,
        validation=average.validation,
        test={target: {"accuracy": average.test}},
        average_holdout={target: average.holdout},
        warnings=[],
    )


def _data(line: Evaluation) -> Data:
    name = str(line.args["dataset"])
    count = len({key.removesuffix("_acc") for key in line.model_extra or {} if _VALIDATION.fullmatch(key)})
    kind, _, domains = _DATASETS.get(name, ("other", 0, ()))
    if len(domains) != count:
        kind, domains = "other", tuple(f"env{index}" for index in range(count))
    return Data(name, kind, "random", "", "", domains)


def _entry(folder: Path, job: Job) -> Entry:
    first = job[0]
    args, data, held_out = first.args, _data(first), first.held_out
    if not set(held_out) < set(range(len(data.domains))):
        raise ValueError(f"test_envs {list(held_out)} does not fit its {len(data.domains)} domains")
    targets = tuple(data.domains[index] for index in held_out)
    pair = len(targets) == 2
    sources = fixed_sources(data, tuple(name for name in data.domains if name not in targets), targets, pair)
    # The rows' names say whether SWAD was on.
    hparams = {name: value for name, value in first.hparams.items() if name != "swad" or not first.from_swad_code}
    settings = first.settings | {name: hparams[name] for name in _SWITCHES if name in hparams}
    given = args.get("hparams") or {}
    label, overrides = str(args["algorithm"]), dict(json.loads(given) if isinstance(given, str) else given)
    name = label.lower().replace("plusplus", "++")
    setup = Setup(data, name, label, PRESET, settings, overrides, name in ("arm", "mtl"), sources)
    trial, draw, seed = (int(args.get(key) or 0) for key in ("trial_seed", "hparams_seed", "seed"))
    entry = Entry(folder, setup, targets, trial, draw, seed, hparams, first.command, pair)
    entry.steps = [_step(line, data, held_out) for line in job]
    if args.get("task") == "domain_adaptation":
        entry.warnings.append("This is domain adaptation: training could use unlabelled images of the target.")
    return entry


def _step(line: Evaluation, data: Data, held_out: tuple[int, ...]) -> Step:
    validation = mean(line.accuracy(index, "out") for index in range(len(data.domains)) if index not in held_out)
    test, holdout = ({data.domains[index]: line.accuracy(index, part) for index in held_out} for part in ("in", "out"))
    return Step(line.step, validation, test, holdout, None)


def _finish(entry: Entry, job: Job) -> None:
    best = max(entry.steps, key=lambda step: step.validation)  # `max` keeps the earliest of equals
    entry.status, entry.selected_step, entry.validation = "done", best.step, best.validation
    entry.test = {target: {"accuracy": accuracy} for target, accuracy in best.test.items()}
    if known := _DATASETS.get(entry.setup.data.name):
        entry.collapsed = best.validation <= _CHANCE_MARGIN / known[1]
    for line in job:
        if isinstance(line.loss, float) and not math.isfinite(line.loss):
            entry.error = f"Its loss was {line.loss} at step {line.step}."
            break
