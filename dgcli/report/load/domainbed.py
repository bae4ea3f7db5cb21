"""Reading the `results.jsonl` files that DomainBed writes."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.report.load.entries import Data, Entry, Setup, Step, fixed_sources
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
_SETTINGS = ("steps", "checkpoint_freq", "holdout_fraction", "uda_holdout_fraction", "task")
_SWITCHES = ("resnet18", "resnet50_augmix", "vit", "dinov2", "freeze_bn")
_FLAGS = ("dataset", "algorithm", "hparams_seed", "trial_seed", "seed", "hparams", "data_dir", *_SETTINGS)
_CHANCE_MARGIN = 1.1

Record = dict[str, Any]


def read_records(file: Path) -> list[Entry]:
    """One entry for each job in the file; a folder that was used again can hold several."""
    try:
        return [_entry(file, attempt) for attempt in _attempts(_lines(file))]
    except KeyError as error:
        raise _damaged(file, f"a record has no {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise _damaged(file, str(error)) from None


def _damaged(file: Path, reason: str) -> UserError:
    return UserError(f"{file} is not as DomainBed writes it ({reason}). Restore it, or move its folder away.")


def _lines(file: Path) -> list[Record]:
    content = file.read_bytes()
    lines = content.decode(json.detect_encoding(content), errors="replace").rstrip().splitlines()
    records = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(json.loads(line))
        except (ValueError, RecursionError):
            if number < len(lines):
                raise ValueError(f"line {number} is not JSON") from None
            warn(f"{file} ends in a half-written line, which was skipped.")
    return records


def _attempts(records: list[Record]) -> list[list[Record]]:
    """A restarted job appends its steps again. Of each job, keep the latest attempt among those that got furthest."""
    attempts: list[list[Record]] = []
    for record in records:
        last = attempts[-1][-1] if attempts else None
        if last is None or record["step"] <= last["step"]:
            attempts.append([])
        elif record["args"] != last["args"]:
            raise ValueError(f"its args change in the middle of a run, at step {record['step']}")
        attempts[-1].append(record)
    furthest = sorted(attempts, key=lambda attempt: attempt[-1]["step"])
    return list({_command(attempt[0]["args"]): attempt for attempt in furthest}.values())


def _command(args: Record) -> str:
    flags = [word for name in _FLAGS if args.get(name) is not None for word in (f"--{name}", str(args[name]))]
    return shlex.join(["python", "-m", "domainbed.scripts.train", *flags, "--test_envs", *map(str, args["test_envs"])])


def _data(record: Record) -> Data:
    name = str(record["args"]["dataset"])
    count = sum(key.startswith("env") and key.endswith("_out_acc") for key in record)
    kind, _, domains = _DATASETS.get(name, ("other", 0, ()))
    if len(domains) != count:
        kind, domains = "other", tuple(f"env{index}" for index in range(count))
    return Data(name, kind, "random", "", "", domains)


def _entry(file: Path, records: list[Record]) -> Entry:
    args, hparams, data = records[0]["args"], records[0].get("hparams", {}), _data(records[0])
    held_out = sorted(set(args["test_envs"]))
    if not set(held_out) < set(range(len(data.domains))):
        raise ValueError(f"test_envs {held_out} does not fit its {len(data.domains)} domains")
    targets = tuple(data.domains[index] for index in held_out)
    pair = len(targets) == 2
    sources = fixed_sources(data, tuple(name for name in data.domains if name not in targets), targets, pair)
    settings = {name: args[name] for name in _SETTINGS if args.get(name) is not None}
    settings |= {name: hparams[name] for name in _SWITCHES if name in hparams}
    label, overrides = str(args["algorithm"]), dict(json.loads(args.get("hparams") or "{}"))
    name = label.lower().replace("plusplus", "++")
    setup = Setup(data, name, label, PRESET, settings, overrides, name in ("arm", "mtl"), sources)
    trial, draw, seed = int(args["trial_seed"]), int(args["hparams_seed"]), int(args.get("seed", 0))
    entry = Entry(file.parent, setup, targets, trial, draw, seed, hparams, _command(args), pair)
    entry.steps = _steps(records, data, held_out)
    if (file.parent / "done").exists():
        _finish(entry, records)
    return entry


def _fraction(record: Record, key: str) -> float:
    value = record[key]
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{key} is {value!r} at step {record['step']}, not a fraction")
    return value


def _steps(records: list[Record], data: Data, held_out: list[int]) -> list[Step]:
    validation = [f"env{index}_out_acc" for index in range(len(data.domains)) if index not in held_out]
    targets = [(data.domains[index], f"env{index}_in_acc", f"env{index}_out_acc") for index in held_out]
    return [
        Step(
            int(record["step"]),
            mean([_fraction(record, key) for key in validation]),
            {name: _fraction(record, inside) for name, inside, _ in targets},
            {name: _fraction(record, outside) for name, _, outside in targets},
            None,
        )
        for record in records
    ]


def _finish(entry: Entry, records: list[Record]) -> None:
    best = max(entry.steps, key=lambda step: step.validation)  # `max` keeps the earliest of equals
    entry.status, entry.selected_step, entry.validation = "done", best.step, best.validation
    entry.test = {target: {"accuracy": accuracy} for target, accuracy in best.test.items()}
    if known := _DATASETS.get(entry.setup.data.name):
        entry.collapsed = best.validation <= _CHANCE_MARGIN / known[1]
    for record in records:
        if isinstance(loss := record.get("loss"), float) and not math.isfinite(loss):
            entry.error = f"Its loss was {loss} at step {record['step']}."
            break
