"""The `Learner`, which turns a batch into an optimizer step.

`Learner.update` enters each method's `around_step`, and then runs:

1. `forward`: the features and logits of the batch.
2. `objective`: the classification loss, or a `Risk` in its place, plus every method's weighted `losses`.
3. `minimize`: the backward pass and the optimizer's step.

An `Update` method replaces these three with its `step`. Last comes each method's `after_step`.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dgcli.algorithms.base import Algorithm, Batch, LoggedValues, Loss, Outputs
from dgcli.algorithms.hparams import Common, build
from dgcli.algorithms.method_files import MethodError, return_value_error
from dgcli.algorithms.optimization import Optimization, apply_group_keys, parameters_of
from dgcli.algorithms.parameter_groups import join_groups
from dgcli.algorithms.roles import Average, Risk, Update
from dgcli.algorithms.sources import Sources
from dgcli.data.augment import upload
from dgcli.distributed.sharding import Sharding
from dgcli.models.hub import brief
from dgcli.models.network import Network
from dgcli.models.traced_head import TracedHead

T = TypeVar("T")


class Learner:
    """A network, the methods that train it, and all the state that resuming needs.

    Attributes:
        common: The hyper-parameters that every method has.
        global_step: The number of batches that it has trained on, so 0 in the first step.
        total_steps: The number that the run is to train on.
        optimizer: The optimizer that the network and the methods' parameters share.
        kept: The state that methods have handed to `keep`, by name.
        train_head_only: While it is set, `features` computes no gradients.
    """

    def __init__(
        self,
        network: Network,
        algorithms: Sequence[type[Algorithm]],
        hparams: Mapping[str, Any],
        sources: Sources,
        optimizer: str = "adam",
        *,
        total_steps: int,
        lr_factors: Mapping[Tensor, float] | None = None,
        clip_norm: float = 0.0,
    ) -> None:
        self.network = network.train()
        self.sources = sources
        self.common = build(Common, hparams)
        self.device = network.device
        self.dtype = network.classifier.weight.dtype
        self.sharding = network.sharding = Sharding()
        self.optimization = Optimization(
            optimizer, self.device, network.precision, lr_factors=lr_factors, clip_norm=clip_norm
        )
        self.optimization.before_step = partial(self.sharding.sync_gradients, network)
        self.global_step = 0
        self.total_steps = total_steps
        self.train_head_only = False
        self.kept: dict[str, Any] = {}
        self._had_weight: dict[str, bool] = {}  # for each method that has returned losses

        # A method's `setup` runs here, and may use everything above.
        self.methods = [algorithm(algorithm.hparams_from(hparams), self) for algorithm in algorithms]
        groups, self._group_warnings = join_groups(self.network_groups(), self.methods)
        self.optimizer = self._make_optimizers(groups)

        # By role and not by class: a plug-in may set `role` on a plain `Algorithm`.
        by_role = {method.role: method for method in self.methods}
        self._custom_update = cast(Update | None, by_role.get("update"))
        self._risk = cast(Risk | None, by_role.get("risk"))
        self.average = cast(Average | None, by_role.get("average"))
        self._separate_passes = self._needs_separate_passes()

    def _make_optimizers(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Returns the shared optimizer, and adopts every optimizer that a method has made itself."""
        optimization = self.optimization
        wanted = {parameter for group in groups[2:] for parameter in group["params"] if parameter.requires_grad}
        maker = next((method for method in self.methods if method.makes_optimizer()), self.methods[0])
        shared = maker.make_optimizer(groups)
        if not isinstance(shared, Optimizer):
            raise return_value_error(maker.make_optimizer, "one torch optimizer")
        if shared not in optimization.optimizers:
            apply_group_keys(shared)
            self._apply_layer_decay(shared)
            optimization.adopt("shared", shared)
        for name, made in self._methods_optimizers():
            optimization.adopt(name, made)
        trained = [group["params"] for optimizer in optimization.all_optimizers() for group in optimizer.param_groups]
        if wanted.difference(*trained):
            raise return_value_error(maker.make_optimizer, "an optimizer for all the groups that it is given")
        return shared

    def _apply_layer_decay(self, optimizer: Optimizer) -> None:
        """Splits the groups of an optimizer that a method has made itself."""
        if not self.optimization.lr_factors:
            return
        groups = optimizer.param_groups
        if any("initial_lr" in group for group in groups):
            raise MethodError("A method's own scheduler would undo layer_decay. Use --set layer_decay=1.")
        groups[:] = [part for group in groups for part in self.optimization.split_by_layer(group)]

    def _methods_optimizers(self) -> Iterator[tuple[str, Optimizer | LRScheduler]]:
        """Yields the optimizers and schedulers that the methods hold, alone or in a list or dict, each with a name."""
        for method in self.methods:
            for attribute, value in vars(method).items():
                values = list(value.values()) if isinstance(value, dict) else value
                for position, held in enumerate(values if isinstance(values, list | tuple) else [value]):
                    if isinstance(held, Optimizer | LRScheduler):
                        yield f"{method.name}.{attribute}.{position}", held

    def _refuse_late_optimizers(self) -> None:
        for name, made in self._methods_optimizers():
            if not self.optimization.knows(made):
                raise MethodError(
                    f"{name.rpartition('.')[0]} was made during a step, so it would miss the schedule and the "
                    "checkpoints. Make it in setup()."
                )

    def _needs_separate_passes(self) -> bool:
        if not self.network.has_live_batch_norm and self.network.context is None:
            return False  # no image affects another, so one pass gives the same features
        if any(method.role == "network" and not method.separate_passes for method in self.methods):
            return False  # mixing styles between sources needs them in one pass, whatever another method prefers
        return any(method.separate_passes for method in self.methods)

    def update(self, batch: Batch) -> LoggedValues:
        """Trains on one batch, and returns the values to log, which are still on the device."""
        if not self.network.training:
            self.network.train()
        with ExitStack() as stack:
            for method in self.methods:
                stack.enter_context(method.around_step(batch))
            if self._custom_update:
                logged = _checked_step(self._custom_update, batch)
            else:
                loss, logged = self.objective(self.forward(batch))
                self.minimize(loss)
        if self.global_step == 0:
            self._refuse_late_optimizers()
        self.global_step += 1
        for method in self.methods:
            method.after_step(batch)
        return {name: value.detach() for name, value in logged.items()}

    def forward(self, batch: Batch) -> Outputs:
        features = self.features(batch)
        return Outputs(batch, features, self.network.logits(features))

    def features(self, batch: Batch) -> Tensor:
        """Returns the batch's features, from one pass or from a pass for each source."""
        with torch.set_grad_enabled(not self.train_head_only):
            if self._separate_passes:
                return torch.cat([self.network.features(x) for x in batch.by_domain(batch.x)])
            return self.network.features(batch.x)

    def with_target(self, features: Tensor, batch: Batch) -> Tensor:
        """Returns the sources' features, and after them those of the batch's unlabelled target if it has one."""
        if batch.target is None:
            return features
        with torch.set_grad_enabled(features.requires_grad):
            return torch.cat([features, self.network.features(batch.target)])

    def objective(self, out: Outputs) -> tuple[Tensor, LoggedValues]:
        """Returns the classification loss plus every method's weighted losses, and the values to log."""
        total = _checked_risk(self._risk, out) if self._risk else F.cross_entropy(out.logits, out.batch.y)
        logged = {"nll": total}
        for method in self.methods:
            for name, loss in _checked_losses(method, out).items():
                logged[f"{method.name}.{name}"] = loss.value
                self._had_weight.setdefault(method.name, False)
                if loss.weight:
                    self._had_weight[method.name] = True
                    total = total + loss.weight * loss.value
        return total, {"loss": total, **logged}

    def minimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        """Backpropagates the loss, and steps these optimizers, or the shared one if none is given."""
        self.optimization.minimize(loss, *(optimizers or [self.optimizer]))

    minimise = minimize  # the manual shows both spellings

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Returns the loss's gradient for each parameter of the shared optimizer."""
        return self.optimization.gradients(loss, parameters_of(self.optimizer))

    def apply_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Steps the shared optimizer, with a list like that from `gradients`."""
        self.optimization.apply(self.optimizer, gradients)

    @staticmethod
    def norm(gradients: Sequence[Tensor]) -> Tensor:
        """Returns the Euclidean norm of all the tensors' values together."""
        return torch.nn.utils.get_total_norm(gradients)

    @contextmanager
    def shifted_weights(self, offsets: Sequence[Tensor]) -> Iterator[None]:
        """Adds a list like that from `gradients` to the weights, for a pass that is to leave no trace.

        The weights, batch norm's statistics and the methods' kept state are as before when the block ends.
        """
        parameters = parameters_of(self.optimizer)
        tensors = [*parameters, *(buffer for module in self._modules() for buffer in module.buffers())]
        tensors += [state for state in self.kept.values() if isinstance(state, Tensor)]
        saved_tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]
        saved_dicts = [(state, copy.deepcopy(state)) for state in self.kept.values() if isinstance(state, dict)]
        with torch.no_grad():
            torch._foreach_add_(parameters, list(offsets))
        yield
        for tensor, saved in saved_tensors:
            tensor.detach().copy_(saved)
        for state, saved_dict in saved_dicts:
            state.clear()
            state.update(saved_dict)

    @contextmanager
    def evaluating(self) -> Iterator[Network]:
        """Gives the network to validate: a method's average or the trained one, with any method's own `predict`."""
        network = self.average.evaluated if self.average else self.network
        predicting = next((method for method in self.methods if method.predicts()), None)
        if predicting:
            network.own_head = self._trace(predicting)
        try:
            yield network
        finally:
            network.own_head = None

    def _trace(self, method: Algorithm) -> TracedHead:
        architecture = self.network.architecture
        modules = self._modules()
        modes = [module.training for module in modules]
        for module in modules:
            module.eval()
        try:
            with torch.no_grad():
                features = self.network.class_weights.new_ones(2, architecture.features)
                head = TracedHead.trace(method.predict, features)
            head.check(architecture.features, architecture.classes)
        except Exception as error:  # from the method's code, or from any of the tracer's stages
            raise MethodError(
                f"{type(method).__name__}.predict cannot be saved with the model: {brief(error)}. It must turn "
                f"N x {architecture.features} features into N x {architecture.classes} logits by tensor operations "
                "alone, with no branch on their values."
            ) from error
        for module, mode in zip(modules, modes, strict=True):
            module.train(mode)
        return head

    def _modules(self) -> list[nn.Module]:
        return [self.network, *(state for state in self.kept.values() if isinstance(state, nn.Module))]

    def network_groups(self) -> list[dict[str, Any]]:
        """Returns two parameter groups: the featurizer, and the head with ARM's context network, if any."""
        network = self.network
        head = list(network.classifier.parameters())
        if network.context:
            head += network.context.parameters()
        return [{"params": network.featurizer.parameters()}, {"params": head, "factor": self.common.head_lr_factor}]

    def keep(self, name: str, state: T) -> T:
        """Returns the state on the device, and adds it to `state_dict` under this name."""
        if isinstance(state, Optimizer | LRScheduler):
            self.optimization.adopt(name, state)
            return state
        if isinstance(state, Tensor) and state.requires_grad:
            state.data = state.data.to(self.device, self.dtype)  # in place, since an optimizer needs a leaf
        elif isinstance(state, nn.Module) or (isinstance(state, Tensor) and state.is_floating_point()):
            state = cast(T, state.to(self.device, self.dtype))
        elif isinstance(state, Tensor):
            state = cast(T, state.to(self.device))
        self.kept[name] = state
        return state

    def tensor(self, values: np.ndarray | list[int]) -> Tensor:
        """Copies host values to the device, without waiting for it. Floats take the network's dtype."""
        array = np.asarray(values)
        return upload(array, self.device, self.dtype if array.dtype.kind == "f" else None)

    def warnings(self) -> list[str]:
        """Returns, after training, a message for anything that kept a method from taking effect."""
        unweighted = [
            f"No loss of {method.label} ever had a weight above 0, so it did not act."
            for method in self.methods
            if method.role == "penalty" and self._had_weight.get(method.name) is False
        ]
        return unweighted + self._group_warnings + [text for method in self.methods for text in method.warnings()]

    def reset_optimizer(self) -> None:
        self.optimizer.state.clear()

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.global_step,
            "weighted": self._had_weight,
            "network": self.network.state_dict(),
            "optimisation": self.optimization.state_dict(),
            "kept": {name: s.state_dict() if isinstance(s, nn.Module) else s for name, s in self.kept.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.global_step = state["updates"]
        self._had_weight = state["weighted"]
        self.network.load_state_dict(state["network"])
        self.optimization.load_state_dict(state["optimisation"])
        for name, kept in self.kept.items():
            if isinstance(kept, nn.Module):
                kept.load_state_dict(state["kept"][name])
            elif isinstance(kept, Tensor):
                kept.detach().copy_(state["kept"][name])
            else:
                kept.clear()
                kept.update(state["kept"][name])


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _checked_losses(method: Algorithm, out: Outputs) -> Mapping[str, Loss]:
    losses = method.losses(out)
    if isinstance(losses, Mapping) and all(isinstance(x, Loss) and _is_scalar(x.value) for x in losses.values()):
        return losses
    expected = 'scalar tensors with their weights, as in {"penalty": Loss(values.mean(), 0.1)}'
    raise return_value_error(method.losses, expected)


def _checked_risk(method: Risk, out: Outputs) -> Tensor:
    risk = method.risk(out)
    if _is_scalar(risk):
        return risk
    raise return_value_error(method.risk, "a scalar tensor")


def _checked_step(method: Update, batch: Batch) -> LoggedValues:
    logged = method.step(batch)
    if isinstance(logged, Mapping) and all(map(_is_scalar, logged.values())):
        return logged
    raise return_value_error(method.step, 'scalar tensors to log, as in {"loss": loss}')
