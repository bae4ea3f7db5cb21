"""Which images `evaluate` scores. Those that a model has seen are never counted as test."""

from collections.abc import Sequence
from typing import NamedTuple

from dgcli.core.errors import UserError
from dgcli.core.names import choose
from dgcli.dataset.division import copies_among, describe_copies, seen_digests, without
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.dataset.splits import Parts, Splits, Splitter
from dgcli.runs.folder import RunFolder
from dgcli.runs.seen import read_seen


class ToScore(NamedTuple):
    parts: Parts
    kinds: dict[str, str]
    """`test` and `all` count as test. `validation`, and `new` (a source's images that were added later), do not."""
    warnings: list[str]


def own_parts(dataset: Dataset, splits: Splits, domains: Sequence[str]) -> ToScore:
    protocol = protocol_of(dataset)
    held_out = protocol.held_out(dataset, splits)
    offered = held_out.validation | held_out.test
    names = [choose(name, offered, f"domain of {dataset.name}") for name in domains] or held_out.default
    tests = {name: offered[name] for name in names if name in held_out.test}
    copies = copies_among(dataset, tests, seen_digests(dataset, splits)) if protocol.chooses_domains else {}
    parts = without({name: offered[name] for name in names}, copies)
    warnings = [*splits.warnings, *describe_copies(dataset, tests, copies)]
    return _not_empty(
        ToScore(parts, {name: "test" if name in tests else "validation" for name in parts}, warnings), dataset
    )


def foreign_parts(dataset: Dataset, run: RunFolder, domains: Sequence[str]) -> ToScore:
    names = [choose(name, dataset.domains, f"domain of {dataset.name}") for name in domains] or dataset.domains
    splitter, sources = Splitter(dataset), run.record.sources
    whole = {name: splitter.whole_test(name) for name in names}
    if (seen := read_seen(run)) is None:
        doubtful = [name for name in names if name in sources and dataset.name == run.record.dataset["name"]]
        parts = {name: rows for name, rows in whole.items() if name not in doubtful}
        fate = f"Its sources ({', '.join(doubtful)}) are left out." if doubtful else "They could be among these."
        warning = f"{run.path} did not record its training images, and its dataset has changed or gone. {fate}"
        return _not_empty(ToScore(parts, dict.fromkeys(parts, "all"), [warning]), dataset)
    copies = copies_among(dataset, whole, seen)
    parts = without(whole, copies)
    # A source is known by its images, since it may have been renamed, and its test split may hold none of them.
    known = copies_among(dataset, {name: splitter.rows(name) for name in parts}, seen)
    old = {name for name, rows in known.items() if name in sources or 2 * len(rows) > len(splitter.rows(name))}
    kinds = {name: "new" if name in old and old != set(parts) else "all" for name in parts}
    return _not_empty(ToScore(parts, kinds, describe_copies(dataset, whole, copies)), dataset)


def _not_empty(chosen: ToScore, dataset: Dataset) -> ToScore:
    if not chosen.parts:
        raise UserError(f"{' '.join(chosen.warnings)} That leaves nothing of {dataset.name} to score. Add new images.")
    return chosen
