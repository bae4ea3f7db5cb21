"""Selects the images that `evaluate` scores. Images that the model has seen never count as test."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.names import choose
from dgcli.data.near_copies import near_copies_between
from dgcli.dataset.division import among, describe_seen, without
from dgcli.dataset.fingerprint import content_digests
from dgcli.dataset.links import Links
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.dataset.splits import Parts, Splits, Splitter, joined
from dgcli.runs.datasets import dataset_of, splits_of
from dgcli.runs.folder import RunFolder
from dgcli.runs.seen import read_seen, read_site_digests


class ImagesToScore(NamedTuple):
    """The images to score, by domain."""

    parts: Parts
    kinds: dict[str, str]
    """`test` and `all` count as test. `validation`, and `new` (a source's images that were added later), do not."""
    warnings: list[str]


def held_out_of_run(dataset: Dataset, splits: Splits, domains: Sequence[str]) -> ImagesToScore:
    """Selects from the test and validation splits of the dataset that the run was trained on."""
    protocol = protocol_of(dataset)
    held_out = protocol.held_out(dataset, splits)
    available = held_out.validation | held_out.test
    names = [choose(name, available, f"domain of {dataset.name}") for name in domains] or held_out.default
    tests = {name: available[name] for name in names if name in held_out.test}
    parts = {name: available[name] for name in names}
    warnings = list(splits.warnings)
    if splits.links:
        is_seen = splits.links.linked_to(joined(splits.train, splits.validation))
        unseen = without(tests, is_seen)
        parts = {name: unseen.get(name, rows) for name, rows in parts.items() if name in unseen or name not in tests}
        warnings += describe_seen(dataset, tests, is_seen)
    _require_images(dataset, parts, warnings)
    return ImagesToScore(parts, {name: "test" if name in tests else "validation" for name in parts}, warnings)


def held_out_of_other_dataset(dataset: Dataset, run: RunFolder, domains: Sequence[str]) -> ImagesToScore:
    """Selects the test images of any other dataset, without those that the run was trained or validated on."""
    names = [choose(name, dataset.domains, f"domain of {dataset.name}") for name in domains] or dataset.domains
    splitter = Splitter(dataset)
    tests = {name: splitter.whole_test(name) for name in names}
    seen = read_seen(run)
    if seen is None:
        return _held_out_by_name(dataset, run, tests)
    is_seen = seen_images(dataset, run, seen)
    parts = without(tests, is_seen)
    warnings = describe_seen(dataset, tests, is_seen)
    _require_images(dataset, parts, warnings)

    # A source is recognised by all its images: it may have been renamed, and its test split may hold no seen one.
    all_rows = {name: splitter.rows(name) for name in parts}
    sources = {
        name
        for name, seen_rows in among(all_rows, has_digest(dataset, seen)).items()
        if name in run.record.sources or 2 * len(seen_rows) > len(all_rows[name])
    }
    has_new_domain = sources != set(parts)
    return ImagesToScore(
        parts, {name: "new" if name in sources and has_new_domain else "all" for name in parts}, warnings
    )


def seen_images(dataset: Dataset, run: RunFolder, digests: np.ndarray) -> np.ndarray:
    """Returns a mask of any dataset's images that are linked to those of the run's images that have these digests.

    Near copies are found from the run's own dataset, or if that has changed or gone, from what this one has of it.
    """
    is_seen = has_digest(dataset, digests)
    if not protocol_of(dataset).has_published_splits:
        origin = dataset
        with suppress(UserError):
            origin = dataset_of(run)
        originals = np.flatnonzero(has_digest(origin, digests))
        if not np.isin(digests, content_digests(origin, originals)[originals]).all():
            warn(f"Some training images of {run.path} have changed or gone, so their near copies are not found.")
        is_seen[near_copies_between(dataset, np.flatnonzero(~is_seen), origin, originals)] = True
    return Links(dataset).linked_to(np.flatnonzero(is_seen))


def site_images(dataset: Dataset, run: RunFolder, *, labelled: bool) -> np.ndarray:
    """Returns a mask of the images linked to the labelled, or the unlabelled, ones that a run was adapted to."""
    if not run.record.adapted:
        return np.zeros(len(dataset.samples), bool)
    is_used = has_digest(dataset, read_site_digests(run, labelled=labelled))
    is_used[near_copies_between(dataset, np.flatnonzero(~is_used), dataset, np.flatnonzero(is_used))] = True
    return Links(dataset).linked_to(np.flatnonzero(is_used))


def without_site_labels(dataset: Dataset, run: RunFolder, parts: Parts) -> tuple[Parts, list[str]]:
    """Returns the parts without the images whose labels a run was adapted to, and a warning for each that shrank."""
    is_labelled = site_images(dataset, run, labelled=True)
    warnings = describe_seen(dataset, parts, is_labelled, seen="labelled images that the model was adapted to")
    unseen = without(parts, is_labelled)
    if parts:
        _require_images(dataset, unseen, warnings)
    return unseen, warnings


def seen_unlabelled(dataset: Dataset, run: RunFolder, parts: Parts) -> dict[str, int]:
    """Returns how many images of each part the model has learnt from without their labels."""
    is_seen = site_images(dataset, run, labelled=False)
    if run.record.saw_target:
        with suppress(UserError):
            own = dataset_of(run)
            rows = joined(splits_of(run, own).test)
            is_seen |= has_digest(dataset, content_digests(own, rows)[rows])
    return {name: int(is_seen[rows].sum()) for name, rows in parts.items()}


def has_digest(dataset: Dataset, digests: np.ndarray) -> np.ndarray:
    """Returns a mask of the images whose content has one of the digests."""
    return np.asarray(np.isin(content_digests(dataset, np.arange(len(dataset.samples))), digests).any(1))


def _held_out_by_name(dataset: Dataset, run: RunFolder, tests: Parts) -> ImagesToScore:
    """Leaves out the domains that are named like the run's sources, for a run whose training images are unknown."""
    sources = run.record.sources if dataset.name == run.record.dataset["name"] else []
    left_out = [name for name in tests if name in sources]
    parts = {name: rows for name, rows in tests.items() if name not in left_out}
    outcome = f"Its sources ({', '.join(left_out)}) are left out." if left_out else "They could be among these."
    warnings = [f"{run.path} did not record its training images, and its dataset has changed or gone. {outcome}"]
    _require_images(dataset, parts, warnings)
    return ImagesToScore(parts, dict.fromkeys(parts, "all"), warnings)


def _require_images(dataset: Dataset, parts: Parts, warnings: list[str]) -> None:
    if not parts:
        raise UserError(f"{' '.join(warnings)} That leaves nothing of {dataset.name} to score. Add new images.")
