"""Optimizers, their schedule and loss scaling, for every method."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dgcli.algorithms.method_files import MethodError

_GROUP_KEYS = {"params", "param_names", "name", "factor", "base_lr", "scheduled_lr"}
"""What a parameter group may hold beside the options of its optimizer."""


class Optimization:
    """Creates and steps a run's optimizers, so that each gets the schedule, loss scaling and checkpoints.

    Args:
        lr_factors: Layer-wise decay: a factor on the learning rate of some parameters.
        clip_norm: The largest norm of the gradient in a step, or 0 for any.
    """

    def __init__(
        self,
        kind: str,
        device: torch.device,
        precision: str,
        *,
        lr_factors: Mapping[Tensor, float] | None = None,
        clip_norm: float = 0.0,
    ) -> None:
        self.kind = kind
        self.lr_factors = lr_factors or {}
        self.clip_norm = clip_norm
        self.device = device
        self.optimizers: list[Optimizer] = []
        self.adopted: dict[str, Optimizer | LRScheduler] = {}
        """The optimizers and schedulers that methods made without `make`, by name."""
        self._factor = 1.0
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "float16")
        self.before_step: Callable[[Sequence[Tensor]], None] = lambda parameters: None
        """Called with the parameters once they have their gradients."""
        self._l2_sp: list[tuple[Tensor, Tensor, float]] = []

    def add_l2_sp(self, parameters: Iterable[Tensor], strength: float) -> None:
        """Makes every step decay these parameters towards their present values (L2-SP; Li et al., 2018)."""
        self._l2_sp += [(parameter, parameter.detach().clone(), strength) for parameter in parameters]

    def make(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> Optimizer:
        """Creates an optimizer for the groups' trainable parameters.

        Each group has `params`, and may have an `lr` or a `factor` on `lr`, and any option of the optimizer.
        """
        trained = []
        for group in groups:
            params = [parameter for parameter in group["params"] if parameter.requires_grad]
            options = {"lr": lr * group.get("factor", 1), "weight_decay": weight_decay}
            options |= {key: value for key, value in group.items() if key != "factor" and value is not None}
            spares_vectors = self.kind == "adamw" and group.get("weight_decay") is None
            for part in self.split_by_layer({**options, "params": params}, spares_vectors=spares_vectors):
                trained.append({**part, "base_lr": part["lr"], "scheduled_lr": part["lr"]})
        fused = None if self.device.type == "mps" else True
        optimizer: Optimizer
        if self.kind == "sgd":
            optimizer = torch.optim.SGD(trained, lr, momentum=0.9)
        elif self.kind == "adam":
            optimizer = torch.optim.Adam(trained, lr, betas, fused=fused)
        elif self.kind == "adamw":
            optimizer = torch.optim.AdamW(trained, lr, betas, fused=fused)
        else:
            raise ValueError(f"There is no branch for optimizer={self.kind}.")
        _check_group_keys(optimizer, trained)
        self.optimizers.append(optimizer)
        return optimizer

    def split_by_layer(self, group: dict[str, Any], *, spares_vectors: bool = False) -> Iterator[dict[str, Any]]:
        """Yields the group in parts that each have their layer's learning rate. The parameters keep their order.

        With `spares_vectors`, biases and the gains of norms get no weight decay.
        """

        def treatment(parameter: Tensor) -> tuple[float, bool]:
            return self.lr_factors.get(parameter, 1), spares_vectors and parameter.ndim <= 1

        for (factor, is_spared), parameters in groupby(group["params"], treatment):
            part = {**group, "params": list(parameters), "lr": group["lr"] * factor}
            yield part | {"weight_decay": 0.0} if is_spared else part

    def adopt(self, name: str, made: Optimizer | LRScheduler) -> None:
        """Gives an optimizer that a method made itself the schedule and checkpoints, and a scheduler the latter."""
        if not self.knows(made):
            self.adopted[name] = made

    def knows(self, made: Optimizer | LRScheduler) -> bool:
        return made in self.optimizers or made in self.adopted.values()

    def all_optimizers(self) -> list[Optimizer]:
        return self.optimizers + [made for made in self.adopted.values() if isinstance(made, Optimizer)]

    def scale_learning_rates(self, factor: float) -> None:
        """Sets every learning rate to `factor` times its initial value."""
        self._factor = factor
        for optimizer in self.all_optimizers():
            self._schedule(optimizer)

    def _schedule(self, optimizer: Optimizer) -> None:
        """Applies the schedule's factor. Without a schedule, a method may change learning rates itself."""
        for group in optimizer.param_groups:
            base_lr = group.setdefault("base_lr", group["lr"])
            last_lr = group.get("scheduled_lr", group["lr"])
            if group["lr"] != last_lr:
                group["set_by_method"] = True
            if not group.get("set_by_method"):
                group["lr"] = base_lr if self._factor == 1 else base_lr * self._factor
            elif self._factor != 1 or last_lr != base_lr:
                raise MethodError(
                    "A method changes a learning rate, and so does the run's schedule. Leave that to one of them, for "
                    "example with --set schedule=constant --set warmup_steps=0."
                )
            else:
                group["base_lr"] = group["lr"]
            group["scheduled_lr"] = group["lr"]

    def minimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        """Backpropagates the loss to these optimizers' parameters only, steps them, and clears the gradients."""
        for optimizer in optimizers:
            if not self.knows(optimizer):  # one that was made for this step alone
                self._schedule(optimizer)
        parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        self.scaler.scale(loss).backward(inputs=parameters)
        self._step(optimizers, parameters)

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor], *, retain: bool = False) -> list[Tensor]:
        """Returns the loss's gradients with the loss scaling undone, and zeros for unused parameters."""
        scaled = torch.autograd.grad(self.scaler.scale(loss), parameters, retain_graph=retain, materialize_grads=True)
        if not self.scaler.is_enabled():
            return list(scaled)
        scale = self.scaler.scale(torch.ones((), device=self.device))
        return [gradient / scale for gradient in scaled]

    def apply(self, optimizer: Optimizer, gradients: Sequence[Tensor]) -> None:
        """Steps the optimizer with gradients that a method has computed, one for each of its parameters."""
        parameters = parameters_of(optimizer)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(self.scaler.scale(gradient))
        self._step([optimizer], parameters)

    def _step(self, optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> None:
        self.before_step(parameters)
        for parameter, start, strength in self._l2_sp:
            if parameter.grad is not None:
                parameter.grad.add_(self.scaler.scale(parameter.detach() - start), alpha=strength)
        if self.clip_norm:
            for optimizer in optimizers:
                self.scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, self.clip_norm)
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for parameter in parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "adopted": {name: made.state_dict() for name, made in self.adopted.items()},
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        for name, saved in state.get("adopted", {}).items():
            self.adopted[name].load_state_dict(saved)
        self.scaler.load_state_dict(state["scaler"])


def apply_group_keys(optimizer: Optimizer) -> None:
    """Honours or refuses the groups' keys that an optimizer from a method's `make_optimizer` would ignore."""
    for group in optimizer.param_groups:
        if "factor" in group and group["lr"] == optimizer.defaults.get("lr"):  # or the method has applied it
            group["lr"] *= group.pop("factor")
    if type(optimizer).__module__.startswith("torch.optim"):  # another class may read keys that it has no default for
        _check_group_keys(optimizer, optimizer.param_groups)


def _check_group_keys(optimizer: Optimizer, groups: Iterable[dict[str, Any]]) -> None:
    schedulers_keys = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
    for group in groups:
        allowed = {*_GROUP_KEYS, *optimizer.defaults, *(schedulers_keys if "initial_lr" in group else ())}
        for key in group:
            if key not in allowed:
                raise MethodError(
                    f"A parameter group has the key {key!r}, which {type(optimizer).__name__} would ignore. "
                    f"Choose from: params, factor, {', '.join(optimizer.defaults)}."
                )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Returns an optimizer's parameters, group after group."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
