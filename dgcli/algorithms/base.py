"""What a method is. It turns a batch into named losses; the learner owns everything else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from dgcli.algorithms.lazy import F

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor
    from torch.optim import Optimizer

    from builders.manifest import Dataset
    from dgcli.algorithms.draws import Draws
    from dgcli.algorithms.learner import Learner
    from dgcli.models.network import Network

T = TypeVar("T")

Role = Literal["update", "risk", "penalty", "network", "prediction", "average"]
"""What a method changes, which decides what it combines with.

update      the whole step (`step`)
risk        how the classification loss is formed (`risk`)
penalty     adds losses (`losses`); any number combine
network     the forward pass (`architecture`, `around_step`)
prediction  how the trained network predicts
average     which weights are kept
"""


@dataclass(frozen=True)
class Needs:
    """Checked before any work starts."""

    sources: int = 1
    per_domain: bool = False
    """It treats each source's batch apart, so WILDS batches are drawn by group."""
    batch: int = 1
    """The fewest images from each source."""
    even_batch: bool = False
    pixels: bool = False
    inner_layers: bool = False
    batch_norm: bool = False
    texts: bool = False

    def describe(self) -> list[str]:
        named = {
            "two sources": self.sources > 1,
            "pixels": self.pixels,
            "inner layers": self.inner_layers,
            "batch norm": self.batch_norm,
            "texts": self.texts,
        }
        return [name for name, needed in named.items() if needed]


@dataclass(frozen=True)
class Task:
    """What a method may know of the data: the sources' training images, and nothing of the target."""

    dataset: Dataset
    pools: list[np.ndarray]
    """Each source's training samples."""
    example: Tensor
    """A blank batch of two inputs, for finding shapes."""


@dataclass(frozen=True)
class Batch:
    """Equally many samples from each of `domains`, one domain after another."""

    x: Tensor
    y: Tensor
    labels: np.ndarray
    """`y` on the host, for choices that would otherwise wait for the device."""
    indices: np.ndarray
    domains: list[int]
    draws: Draws

    def by_domain(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (len(self.domains), -1))


@dataclass(frozen=True)
class Outputs:
    batch: Batch
    features: Tensor
    logits: Tensor

    def domain_losses(self) -> Tensor:
        return self.batch.by_domain(F.cross_entropy(self.logits, self.batch.y, reduction="none")).mean(1)


@dataclass(frozen=True)
class Loss:
    value: Tensor
    weight: float = 1.0
    """0 only logs the value."""


Report = dict[str, "Tensor"]


@dataclass(frozen=True)
class NoHparams:
    pass


class Algorithm:
    name: ClassVar[str]
    label: ClassVar[str]
    """As tables print it. DomainBed's run seed is a hash of it."""
    paper: ClassVar[str] = ""
    summary: ClassVar[str] = ""
    role: ClassVar[Role] = "penalty"
    needs: ClassVar[Needs] = Needs()
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its own defaults for the common hyper-parameters and settings."""
    searches: ClassVar[Mapping[str, Any]] = {}
    """Its own search ranges for the common hyper-parameters; None keeps one fixed."""
    separate_passes: ClassVar[bool] = False
    """Each source goes through the network alone, which matters when batch norm is not frozen."""
    takes_losses: ClassVar[bool] = False
    """An update of its own that minimises `learner.objective`, so that other methods' losses can join it."""
    drives_optimizer: ClassVar[bool] = False
    """It swaps the shared optimiser for some steps, which a method with its own update would not follow."""
    transductive: ClassVar[bool] = False

    Hparams: ClassVar[type] = NoHparams
    """A frozen dataclass of `hparam` fields."""

    def __init__(self, hp: Any, learner: Learner) -> None:
        self.hp, self.learner, self.network = hp, learner, learner.network
        self.setup()

    @classmethod
    def needs_for(cls, hp: Any) -> Needs:
        return cls.needs

    @classmethod
    def check(cls, hp: Any, dataset: Dataset) -> None:
        """Refuse hyper-parameters that cannot work, before anything is loaded."""

    @classmethod
    def architecture(cls, hp: Any, per_domain: int) -> dict[str, Any]:
        """The fields of `Architecture` that this method sets, given each source's batch size."""
        return {}

    def setup(self) -> None:
        """Make modules and state, and hand each to `keep`."""

    def keep(self, name: str, state: T) -> T:
        """Move a module, tensor or dict to the device and into the checkpoint. Change it only in place."""
        return self.learner.keep(f"{self.name}.{name}", state)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Its own parameters, for the shared optimiser."""
        return []

    def make_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        """The shared optimiser. It is asked of the first method, which is the one with its own update if any has."""
        return self.learner.optimisation.make(groups, self.learner.common.lr, self.learner.common.weight_decay)

    def choose(self, indices: np.ndarray, draws: Draws) -> np.ndarray:
        """Change which samples a step loads. It may run ahead of training, so it must not read learnt state."""
        return indices

    def around_step(self, batch: Batch) -> AbstractContextManager[None]:
        return nullcontext()

    def losses(self, out: Outputs) -> dict[str, Loss]:
        return {}

    def risk(self, out: Outputs) -> Tensor:
        raise NotImplementedError

    def step(self, batch: Batch) -> Report:
        raise NotImplementedError


class Average(Algorithm):
    """A method that keeps a mean of the weights, while any other trains them."""

    role = "average"
    plain_validation: ClassVar[bool] = False

    @property
    def evaluated(self) -> Network:
        """The network that is validated, and from which a step is selected."""
        return self.network

    @property
    def evaluate_every(self) -> int | None:
        return None

    def after_step(self, batch: Batch) -> None:
        raise NotImplementedError

    def after_evaluation(self, validation_loss: float) -> bool:
        """Whether training should stop."""
        return False

    def conclude(self, training_inputs: Callable[[int], Iterable[Tensor]]) -> bool:
        """Whether it has put the final weights into the network, in place of a selected step."""
        return False
