"""How a dataset is used: its splits, its batches, the metric that selects a model, and its table's columns."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from dgcli.core.errors import UserError
from dgcli.core.names import choose, find
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Parts, Splits, Splitter, joined

Metric = Literal["accuracy", "macro_f1", "worst_region_accuracy"]

_CUB_GROUPS = 3


class HeldOut(NamedTuple):
    """What `evaluate` can score on a run's own dataset."""

    test: Parts
    validation: Parts
    default: list[str]


class Protocol:
    """DomainBed's: each domain is held out in turn, and a seeded 80/20 split of each source gives validation."""

    chooses_domains: ClassVar[bool] = True
    """Whether users name sources and targets. If not, a table has a column for each metric, not for each domain."""
    batch_per_source: ClassVar[bool] = True
    """Whether `batch_size` counts the images of one source. If not, it counts all, and training goes by epochs."""
    has_target_holdout: ClassVar[bool] = True
    """Whether part of each target is kept for the oracle rule."""
    preset_section: ClassVar[str | None] = None
    """The section that stands for a whole preset, where the preset has it."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """Those that are reported. The first selects the model."""
        return ("accuracy",)

    def columns(self, domains: Sequence[str]) -> tuple[str, ...]:
        return tuple(domains)

    def choose_domains(
        self, dataset: Dataset, sources: Sequence[str], targets: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """The sources and the targets that a request means, each in the dataset's order."""
        deploying = [name.lower() for name in targets] == ["none"] and not find("none", dataset.domains)
        sources, targets = _named(sources, dataset), [] if deploying else _named(targets, dataset)
        if both := [name for name in sources if name in targets]:
            raise UserError(f"{both[0]!r} is both a source and a target. A target must stay unseen: drop it from one.")
        if not targets and not deploying:
            others = [name for name in dataset.domains if name not in sources]
            targets = others if sources else others[1:][-1:]
        sources = sources or [name for name in dataset.domains if name not in targets]
        if not sources:
            raise UserError(
                f"Holding out {', '.join(targets)} leaves nothing to train on. Use --target none to train on all."
            )
        return sources, targets

    def divide(self, splitter: Splitter, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        train, validation = splitter.hold_out({name: splitter.rows(name) for name in sources})
        tests, warnings = splitter.unseen({name: splitter.rows(name) for name in targets}, joined(train, validation))
        return Splits(train, validation, *splitter.hold_out(tests), warnings)

    def groups_per_step(self, compares_groups: bool, groups_per_batch: int) -> int | None:
        """How many groups a batch is drawn from: None for every source, and 1 for all images as one pool."""
        return None

    def held_out(self, dataset: Dataset, splits: Splits) -> HeldOut:
        splitter = Splitter(dataset)
        set_apart = {name: rows for name in splits.train if len(rows := splitter.test_rows(name))}
        unused = {name: splitter.whole_test(name) for name in dataset.domains if name not in splits.train}
        default = list(splits.test or set_apart or splits.validation)
        others = {name: rows for name, rows in (set_apart | unused).items() if name not in splits.test}
        others = splitter.unseen(others, joined(splits.train, splits.validation))[0]
        return HeldOut(others | splits.test, splits.validation, default)

    def leaderboard_file(self, split: str, trial: int) -> str | None:
        """The name under which a leaderboard takes the predictions for a split."""
        return None


class GivenSplits(Protocol):
    """Each image is marked as train, validation or test."""

    has_target_holdout = False

    def divide(self, splitter: Splitter, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        train = {name: splitter.rows(name, "train") for name in sources}
        validation = {name: splitter.rows(name, "validation") for name in sources}
        if not len(joined(validation)):
            train, validation = splitter.hold_out(train)
        tests = {name: splitter.whole_test(name) for name in targets}
        if len(splitter.dataset.domains) == 1:  # there is no other domain to test on
            tests = {name: rows for name in sources if len(rows := splitter.test_rows(name))}
        tests, warnings = splitter.unseen(tests, joined(train, validation))
        return Splits(train, validation, tests, warnings=warnings)


class CubDG(Protocol):
    """Each of three groups of photos is seen in one style only; a lone source takes all three."""

    has_target_holdout = False

    def divide(self, splitter: Splitter, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        def part(prefix: str) -> Parts:
            parts = {}
            for position, name in enumerate(sources):
                groups = range(position, _CUB_GROUPS, len(sources)) or [position % _CUB_GROUPS]
                parts[name] = splitter.rows(name, *(f"{prefix}{group}" for group in groups))
            return parts

        return Splits(part("train"), part("valid"), {name: splitter.rows(name, "test") for name in targets})


class Wilds(Protocol):
    """Official splits and metrics. A domain is a training group, such as one camera."""

    chooses_domains = batch_per_source = has_target_holdout = False
    preset_section = "wilds"

    @property
    def metrics(self) -> tuple[Metric, ...]:
        official: dict[str, Metric] = {"iwildcam": "macro_f1", "fmow": "worst_region_accuracy"}
        return (official[self.kind], "accuracy") if self.kind in official else ("accuracy",)

    def columns(self, domains: Sequence[str]) -> tuple[str, ...]:
        return ("test",)

    def choose_domains(
        self, dataset: Dataset, sources: Sequence[str], targets: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        if sources or tuple(targets) not in ((), ("test",)):
            raise UserError(f"{dataset.name} has official splits. Leave out --source and --target.")
        return [], ["test"]

    def divide(self, splitter: Splitter, sources: Sequence[str], targets: Sequence[str]) -> Splits:
        rows, validation, test = (np.flatnonzero(splitter.split == name) for name in ("train", "val", "test"))
        groups = splitter.domain[rows]
        train = {splitter.dataset.domains[group]: rows[groups == group] for group in np.unique(groups)}
        return Splits(train, {"val": validation}, {"test": test})

    def groups_per_step(self, compares_groups: bool, groups_per_batch: int) -> int | None:
        return groups_per_batch if compares_groups else 1

    def held_out(self, dataset: Dataset, splits: Splits) -> HeldOut:
        split = np.asarray(dataset.samples.split)
        test, validation = (
            {name: np.flatnonzero(split == name) for name in (official, f"id_{official}") if name in split}
            for official in ("test", "val")
        )
        return HeldOut(test, validation, list(splits.test))

    def leaderboard_file(self, split: str, trial: int) -> str | None:
        return f"{self.kind}_split:{split}_seed:{trial}_epoch:best_pred.csv"


PROTOCOLS = {"random": Protocol, "given": GivenSplits, "cub-dg": CubDG, "wilds": Wilds}


def protocol_of(dataset: Dataset) -> Protocol:
    return PROTOCOLS[dataset.protocol](dataset.kind)


def _named(names: Sequence[str], dataset: Dataset) -> list[str]:
    chosen = {choose(name, dataset.domains, f"domain of {dataset.name}") for name in names}
    return [name for name in dataset.domains if name in chosen]
