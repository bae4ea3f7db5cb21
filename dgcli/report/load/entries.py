"""What a report keeps of a run, whichever program wrote it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dgcli.core.names import shown_label
from dgcli.dataset.protocols import PROTOCOLS, Metric, Protocol
from dgcli.report.values import canonical
from dgcli.runs.folder import RunFolder

METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auroc")
"""Those that `--metric` offers."""


@dataclass(frozen=True)
class Data:
    """One copy of a dataset."""

    name: str
    kind: str
    protocol: str
    variant: str
    fingerprint: str
    domains: tuple[str, ...]

    @property
    def rules(self) -> Protocol:
        """The protocol that divides and scores it."""
        return PROTOCOLS[self.protocol](self.kind)

    @property
    def by_metric(self) -> bool:
        """Whether its table has a column for each metric, in place of one for each domain."""
        return not self.rules.chooses_domains

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The metrics that are reported, the official one first."""
        return self.rules.metrics

    @property
    def columns(self) -> tuple[str, ...]:
        """The targets that a run can be tested on."""
        return self.rules.columns(self.domains)


class RowKey(NamedTuple):
    """A setup in hashable form. Runs with equal keys share a row."""

    data: Data
    algorithm: str
    preset: str
    values: str
    sources: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Setup:
    """What the runs of one table row share."""

    data: Data
    algorithm: str
    algorithm_label: str
    preset: str
    settings: dict[str, Any]
    overrides: dict[str, Any]
    transductive: bool = False
    saw_target: bool = False
    sources: tuple[str, ...] = ()
    """Empty when a run trains on every domain but its target."""
    code: dict[str, str] = field(default_factory=dict)
    """A digest for each method that is not as dgcli ships it."""
    set_by_method: frozenset[str] = frozenset()
    """The settings that its methods chose for themselves, as zero-shot does its backbone."""

    @property
    def method_label(self) -> str:
        return shown_label(self.algorithm_label)

    @cached_property
    def key(self) -> RowKey:
        values = canonical([self.settings, self.overrides, self.code])
        return RowKey(self.data, self.algorithm, self.preset, values, self.sources)

    @cached_property
    def training(self) -> dict[str, Any]:
        """The settings that bear on accuracy."""
        return {name: value for name, value in self.settings.items() if name != "refit_generator"}

    @property
    def own_recipe(self) -> frozenset[str]:
        """For a method that brings its own backbone, the settings that are a part of the method."""
        return self.set_by_method if "backbone" in self.set_by_method else frozenset()

    def is_trained_like(self, other: "Setup") -> bool:
        """Returns whether both have the same preset and settings, apart from a method's own recipe."""
        names = (self.training.keys() | other.training.keys()) - self.own_recipe - other.own_recipe
        return self.preset == other.preset and all(
            self.training.get(name) == other.training.get(name) for name in names
        )


class Step(NamedTuple):
    """One evaluation during training."""

    step: int
    validation: float
    test: dict[str, float]
    holdout: dict[str, float]
    """By target, the accuracy on the part that is kept aside for the oracle rule."""
    loss: float | None


@dataclass(eq=False)
class Entry:
    """One run: which job it was, and its results."""

    path: Path
    setup: Setup
    targets: tuple[str, ...]
    trial: int
    draw: int
    seed: int
    hparams: dict[str, Any]
    command: str
    pair: bool = False
    """Whether it holds out two domains, for the leave-one-out rule."""
    adapted: bool = False
    """Whether it was adapted from another run. A sweep does that for the selected draw alone."""
    status: str = "unfinished"
    """`unfinished`, `failed` or `done`."""
    error: str = ""
    collapsed: bool = False
    selected_step: int | None = None
    validation: float = 0.0
    test: dict[str, dict[str, float]] = field(default_factory=dict)
    """By target and metric, for the model that source validation kept."""
    steps: list[Step] = field(default_factory=list)
    average_holdout: dict[str, float] | None = None
    """For a model of averaged weights, which no step describes: its `Step.holdout`. Otherwise None."""
    pretrained_digest: str = ""
    searched_backbone: str = ""
    """What the model search chose: the backbone's name, and whether it was fine-tuned."""
    is_balanced: bool = False
    """Whether it was selected by balanced accuracy."""
    warnings: list[str] = field(default_factory=list)
    run: RunFolder | None = None
    """None for other programs' records."""

    @property
    def averaged(self) -> bool:
        """Whether its model is an average of weights, as SWAD's is."""
        return self.average_holdout is not None

    @property
    def selectable_steps(self) -> list[Step]:
        """The models that a rule may select. Averages all stand at step 0, so that those of different runs pair up."""
        if self.average_holdout is None:
            return self.steps
        test = {target: scores["accuracy"] for target, scores in self.test.items()}
        return [Step(step=0, validation=self.validation, test=test, holdout=self.average_holdout, loss=None)]


class Problem(NamedTuple):
    """Something about a run that a reader of the tables should know."""

    kind: str
    run: str
    message: str


def fixed_sources(data: Data, sources: tuple[str, ...], targets: tuple[str, ...], pair: bool) -> tuple[str, ...]:
    """Returns the value of `Setup.sources`: the sources in domain order if they set a run apart, and else nothing."""
    holds_out_one_domain = len(targets) == 1 and len(sources) + 1 == len(data.domains)
    if holds_out_one_domain or pair or not targets:
        return ()
    return tuple(name for name in data.domains if name in sources)
