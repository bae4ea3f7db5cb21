"""Settings that show only when runs are compared: no flag names them, but they must not share a row."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial

from dgcli.report.load.entries import Entry, canonical, grouped

_ALWAYS_SEARCHED = {"lr", "batch_size", "weight_decay", "resnet_dropout", "vit_dropout"}
_PATH = re.compile(r"path|dir|file|ckpt")

BOOKKEEPING = re.compile(
    r"dataset|algorithm|hparams|(real_)?test_envs?|(hparams_|trial_)?seed"  # what says which job it is
    r"|(data|out|output|work|log|save|results?|exp|tb)_?(dir|root|path|folder)|configs|tb_freq|show|evalmode|verbose"
    r"|(unique_|exp_?|experiment_|run_|job_|sweep_|host|project_)?name|(run|job|exp|slurm_job)_?id|timestamp|start_time"
    r"|(use_|no_)?(wandb|tensorboard)\w*|(gpu|device|cuda)s?(_ids?|_idx)?|local_rank|(n_|num_)?workers"
    r"|(skip_)?model_save|save_model\w*|prebuild_loader"
)
"""Names that other programs record and that have no bearing on accuracy."""


def separate(entries: list[Entry]) -> None:
    """Move into each run's overrides the hyper-parameters that its draw does not account for."""
    imported = [entry for entry in entries if entry.run is None]
    for family in grouped(imported, lambda entry: (entry.setup.data, entry.setup.algorithm)):
        _drop_paths_of_single_jobs(family)
    fixed: dict[Entry, set[str]] = defaultdict(set)
    drawn: dict[Hashable, set[str]] = defaultdict(set)
    for row in grouped(entries, lambda entry: entry.setup.key):
        unexplained = _settings_among(row)
        for alike in grouped(row, partial(_job, unexplained)):
            fixed |= dict.fromkeys(alike, unexplained | _disagreements(alike))
        if len({entry.pretrained_digest for entry in row}) > 1:
            for entry in row:
                entry.warnings.append("The backbone's pretrained weights were not the same in all of its runs.")
        if row[0].run is None:
            drawn[row[0].setup.data] |= _differing(row) - unexplained
    # A fork's own backbone, say, may be the same in all runs of a method, and yet not ERM's.
    for peers in grouped(imported, lambda entry: entry.setup.data):
        common = {name for entry in peers if entry.setup.algorithm == "erm" for name in entry.hparams}
        names = (_differing(peers) & common) - drawn[peers[0].setup.data] - _ALWAYS_SEARCHED
        fixed |= {entry: fixed[entry] | names for entry in peers}
    for entry, names in fixed.items():
        if found := {name: value for name in sorted(names) if (value := _value(entry, name)) is not None}:
            entry.setup = replace(entry.setup, overrides=found | entry.setup.overrides)


def _job(settings: set[str], entry: Entry) -> Hashable:
    """Two runs that share this would count as copies, so whatever else they differ in must part them too."""
    return entry.targets, entry.trial, entry.draw, *(canonical(_value(entry, name)) for name in settings)


def _value(entry: Entry, name: str) -> object:
    """Older runs of combined methods have one `lambda` where newer ones have `dann.lambda` and `fishr.lambda`."""
    return entry.hparams.get(name, entry.hparams.get(name.rpartition(".")[2]))


def _differing(entries: list[Entry]) -> set[str]:
    """The hyper-parameters with several values, among the runs whose setup does not state them already."""
    if all(entry.hparams == entries[0].hparams for entry in entries):
        return set()
    names = {name for entry in entries for name in entry.hparams}
    return {name for name in names if not BOOKKEEPING.fullmatch(name) and len(_values(entries, name)) > 1}


def _values(entries: Iterable[Entry], name: str) -> set[object]:
    values = (_value(e, name) for e in entries if name not in e.setup.settings and name not in e.setup.overrides)
    return {canonical(value) if isinstance(value, list | dict) else value for value in values} - {None}


def _settings_among(row: list[Entry]) -> set[str]:
    """The hyper-parameters with several values within a draw, unless the row's other draws search them."""
    seen: dict[str, set[object]] = defaultdict(set)
    # Draw 0 is the defaults in every job; other draws follow from the trial, and in some forks from the target.
    for same in grouped(row, lambda entry: entry.draw and (entry.draw, entry.trial, entry.targets)):
        for name in _disagreements(same):
            seen[name] |= _values(same, name)
    return {name for name in seen if len(_values(row, name) - seen[name]) <= (name not in _ALWAYS_SEARCHED)}


def _disagreements(entries: list[Entry]) -> set[str]:
    if len(entries) == 1:
        return set()
    names = _differing(entries)
    if entries[0].run is None:  # dgcli adds names from release to release, but in a fork a new one is new code
        recorded = [{name for name in entry.hparams if not BOOKKEEPING.fullmatch(name)} for entry in entries]
        names |= set.union(*recorded) - set.intersection(*recorded)
    return names


def _drop_paths_of_single_jobs(family: list[Entry]) -> None:
    """A path that names the job, as DiWA's initial weights for each target do, is no setting."""
    jobs = grouped(family, lambda entry: (entry.targets, entry.trial, entry.draw))
    for name in {name for entry in family for name, value in entry.setup.settings.items() if isinstance(value, str)}:
        paths = [{(entry.setup.settings.get(name), entry.targets) for entry in job} for job in jobs]
        used = set().union(*paths)
        one_for_each = max(map(len, paths)) == 1 and len(used) == len({path for path, _ in used})
        if _PATH.search(name) and one_for_each and len({targets for _, targets in used}) > 1:
            for entry in family:
                others = {key: value for key, value in entry.setup.settings.items() if key != name}
                entry.setup = replace(entry.setup, settings=others)
