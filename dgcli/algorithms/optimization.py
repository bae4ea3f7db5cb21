"""Optimizers, their schedule and loss scaling, for every method."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Optimization:
    def __init__(self, kind: str, device: torch.device, precision: str) -> None:
        self.kind, self.device = kind, device
        self.optimizers: list[Optimizer] = []
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "float16")
        self.before_step: Callable[[Sequence[Tensor]], None] = lambda parameters: None
        self._held: list[tuple[Tensor, Tensor, float]] = []

    def hold(self, parameters: Iterable[Tensor], strength: float) -> None:
        """L2-SP (Li et al., 2018): decay towards the present values, added to any method's gradients."""
        self._held += [(parameter, parameter.detach().clone(), strength) for parameter in parameters]

    def make(
        self,
        groups: Iterable[dict[str, Any]],
        lr: float,
        weight_decay: float,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> Optimizer:
        """Each group has `params`, and may have a `factor` on the learning rate and a `weight_decay` of its own."""
        trained = []
        for group in groups:
            learning_rate = lr * group.get("factor", 1)
            decay = weight_decay if group.get("weight_decay") is None else group["weight_decay"]
            if params := [parameter for parameter in group["params"] if parameter.requires_grad]:
                trained.append({"params": params, "lr": learning_rate, "base_lr": learning_rate, "weight_decay": decay})
        fused = self.device.type != "mps" or None
        optimizer: Optimizer
        if self.kind == "sgd":
            optimizer = torch.optim.SGD(trained, lr, momentum=0.9)
        else:
            optimizer = torch.optim.Adam(trained, lr, betas, fused=fused)
        self.optimizers.append(optimizer)
        return optimizer

    def scale_learning_rates(self, factor: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["base_lr"] * factor

    def minimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        """Gradients reach only these optimizers' parameters, and are dropped afterwards."""
        parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        self.scaler.scale(loss).backward(inputs=parameters)
        self._step(optimizers, parameters)

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor], *, retain: bool = False) -> list[Tensor]:
        scaled = torch.autograd.grad(self.scaler.scale(loss), parameters, retain_graph=retain, materialize_grads=True)
        if not self.scaler.is_enabled():
            return list(scaled)
        scale = self.scaler.scale(torch.ones((), device=self.device))
        return [gradient / scale for gradient in scaled]

    def apply(self, optimizer: Optimizer, gradients: Sequence[Tensor]) -> None:
        parameters = parameters_of(optimizer)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(self.scaler.scale(gradient))
        self._step([optimizer], parameters)

    def _step(self, optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> None:
        self.before_step(parameters)
        for parameter, start, strength in self._held:
            if parameter.grad is not None:
                parameter.grad.add_(self.scaler.scale(parameter.detach() - start), alpha=strength)
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for parameter in parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [o.state_dict() for o in self.optimizers], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.scaler.load_state_dict(state["scaler"])


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
