"""`Algorithm`, the base class of every method, and the values that a method receives and returns."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np

from dgcli.algorithms.hparams import build
from dgcli.algorithms.lazy import F

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from dgcli.algorithms.draws import Draws
    from dgcli.algorithms.learner import Learner

T = TypeVar("T")

Role = Literal["update", "risk", "penalty", "network", "prediction", "average"]
"""What a method changes, which decides what it combines with. Each has a base class in `roles`."""


@dataclass(frozen=True)
class Needs:
    """What a method requires of a run. It is checked before any work starts."""

    sources: int = 1
    """The fewest source domains."""
    per_domain: bool = False
    """The method treats each source's images apart, so WILDS batches are drawn by group."""
    batch: int = 1
    """The fewest images from each source."""
    even_batch: bool = False
    pixels: bool = False
    """The images themselves, and not cached features."""
    second_view: bool = False
    """The same images under another draw of the augmentation, in `Batch.second_view`."""
    inner_layers: bool = False
    batch_norm: bool = False
    """Batch norm that is not frozen."""
    texts: bool = False
    second_pass: bool = False
    """Training is repeated with the validation images, and both passes sample without replacement."""
    target: bool = False
    """The target's images, without their labels, in `Batch.target`. The run is marked as having seen them."""

    @property
    def convolutions(self) -> bool:
        """Whether it needs a convolutional network."""
        return self.inner_layers or self.batch_norm

    @property
    def of_backbone(self) -> bool:
        """Whether it needs anything that cached features lack."""
        return self.pixels or self.second_view or self.convolutions

    def describe(self) -> list[str]:
        """Returns the needs that `dgcli list` shows."""
        named = {
            "two sources": self.sources > 1,
            "pixels": self.pixels,
            "a second view": self.second_view,
            "inner layers": self.inner_layers,
            "batch norm": self.batch_norm,
            "texts": self.texts,
        }
        return [name for name, needed in named.items() if needed]


@dataclass(frozen=True)
class Batch:
    """The samples of one step: equally many from each of `domains`, one domain after another."""

    x: Tensor
    y: Tensor
    labels: np.ndarray
    """`y` on the host, for choices that would otherwise wait for the device."""
    indices: np.ndarray
    """Each sample's index in `Sources`."""
    domains: list[int]
    draws: Draws
    target: Tensor | None = None
    """As many unlabelled samples of the target as of each source, if a method's `Needs` ask for them."""
    second_view: Tensor | None = None
    """`x` under another draw of the augmentation, if a method's `Needs` ask for it."""

    @property
    def domain_labels(self) -> np.ndarray:
        """Each sample's domain."""
        return np.repeat(self.domains, len(self.labels) // len(self.domains))

    def by_domain(self, values: Tensor) -> Tensor:
        """Reshapes per-sample values from (N, ...) to (domains, N / domains, ...)."""
        return values.unflatten(0, (len(self.domains), -1))


@dataclass(frozen=True)
class Outputs:
    """The result of the forward pass that all of a run's methods share."""

    batch: Batch
    features: Tensor
    logits: Tensor

    def domain_losses(self) -> Tensor:
        """Returns the mean cross-entropy of each domain in the batch."""
        losses = F.cross_entropy(self.logits, self.batch.y, reduction="none")
        return self.batch.by_domain(losses).mean(1)


@dataclass(frozen=True)
class Loss:
    """A scalar term of the objective. With a weight of 0 it is only logged."""

    value: Tensor
    weight: float = 1.0


@dataclass(frozen=True)
class Phase:
    """Something that a method starts only at `first_step`, because of the hyper-parameter `setting`."""

    what: str
    setting: str
    first_step: int


LoggedValues = dict[str, "Tensor"]


@dataclass(frozen=True)
class NoHparams:
    pass


class Algorithm:
    """A training method. Most only turn a batch's outputs into named `losses`, and the `Learner` does the rest.

    See docs/methods.md for an example, and `roles` for the other parts of training that a method can take over.
    """

    name: ClassVar[str]
    label: ClassVar[str]
    """The name in tables. DomainBed's run seed is a hash of it."""
    full_name: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    """The paper's authors and year."""
    title: ClassVar[str] = ""
    url: ClassVar[str] = ""
    summary: ClassVar[str] = ""
    """The idea, in the paper's terms."""
    role: ClassVar[Role] = "penalty"
    needs: ClassVar[Needs] = Needs()
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The method's defaults for the common hyper-parameters and settings."""
    searches: ClassVar[Mapping[str, Any]] = {}
    """The method's search ranges for the common hyper-parameters; None keeps one fixed."""
    separate_passes: bool = False
    """Each source goes through the network alone, which matters when batch norm is not frozen."""
    takes_losses: ClassVar[bool] = True
    """False for an `Update` whose `step` never calls `learner.objective`, so that other methods cannot join it."""
    swaps_optimizer: ClassVar[bool] = False
    """The method replaces the shared optimizer for some steps, which an `Update` would ignore."""
    uses_layer_hooks: ClassVar[bool] = False
    """The method reaches inner layers through a `LayerHook`, and so works on several ranks and in micro-batches."""
    transductive: ClassVar[bool] = False
    """A prediction depends on the other test images in its batch."""

    Hparams: ClassVar[type] = NoHparams
    """A frozen dataclass of `hparam` fields."""

    def __init__(self, hp: Any, learner: Learner) -> None:
        self.hp = hp
        self.learner = learner
        self.network = learner.network
        self.setup()

    @classmethod
    def hparams_from(cls, values: Mapping[str, Any]) -> Any:
        """Builds the method's `Hparams` from a run's values, where a shared name has a prefix: `dann.lambda`."""
        prefix = f"{cls.name}."
        prefixed = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        return build(cls.Hparams, {**values, **prefixed})

    @classmethod
    def phases(cls, hp: Any) -> list[Phase]:
        """Returns what the method starts late. A run that ends or selects a step before that gets a warning."""
        return []

    @classmethod
    def needs_for(cls, hp: Any) -> Needs:
        """Returns `needs`. Override it if they depend on the hyper-parameters."""
        return cls.needs

    @classmethod
    def check(cls, hp: Any, has_captions: bool) -> None:
        """Raises `UserError` for hyper-parameters that cannot work. It runs before anything is loaded."""

    @classmethod
    def architecture(cls, hp: Any, per_domain: int) -> dict[str, Any]:
        """Returns the fields of `Architecture` that this method sets, given each source's batch size."""
        return {}

    def setup(self) -> None:
        """Creates the method's modules and state, and hands each to `keep`."""

    def keep(self, name: str, state: T) -> T:
        """Returns a module, tensor, dict or optimizer on the device, and checkpoints it. Change it only in place."""
        return self.learner.keep(f"{self.name}.{name}", state)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Returns groups for the shared optimizer, of the method's parameters or the network's.

        Beside `params`, a group may have an `lr` or a `factor` on the run's, and any option of the optimizer.
        """
        return []

    @classmethod
    def makes_optimizer(cls) -> bool:
        """Returns whether the method overrides `make_optimizer`."""
        return cls.make_optimizer is not Algorithm.make_optimizer

    def make_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Creates the shared optimizer. At most one of a run's methods may override this."""
        common = self.learner.common
        return self.learner.optimization.make(groups, common.lr, common.weight_decay)

    def choose(self, indices: np.ndarray, draws: Draws) -> np.ndarray:
        """Returns the samples to load for a step. It may run ahead of training, so it must not read learnt state."""
        return indices

    def around_step(self, batch: Batch) -> AbstractContextManager[None]:
        """Returns a context that encloses the whole step, such as one that hooks layers."""
        return nullcontext()

    def losses(self, out: Outputs) -> dict[str, Loss]:
        """Returns the terms to add to the classification loss, by their names in the log."""
        return {}

    def after_step(self, batch: Batch) -> None:
        """Follows each update of the weights, for example to move a teacher towards them."""

    def predict(self, features: Tensor) -> Tensor:
        """Returns logits in place of the linear head's, outside training. One of a run's methods may override this."""
        return self.network.logits(features)

    @classmethod
    def predicts(cls) -> bool:
        """Returns whether the method overrides `predict`."""
        return cls.predict is not Algorithm.predict

    def warnings(self) -> list[str]:
        """Returns, after training, a message for anything that kept the method from taking effect."""
        return []
