"""The classifier: a featurizer, dropout and a linear head. Mixed precision ends at the features."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from dgcli.core.devices import autocast, memory_format
from dgcli.models.captioning.explainer import Explainer
from dgcli.models.divider import Divider


@dataclass(frozen=True)
class Architecture:
    """Everything about a network that prediction needs, so that loading one involves no algorithm."""

    classes: int
    features: int
    frozen: bool = False
    adapter_width: int = 0
    dropout: float = 0.0
    freeze_bn: bool = True
    lora_rank: int = 0
    unit_features: bool = False
    """Features are scaled to length 1, as a head made from class names expects."""
    summary: Literal["none", "batch-mean", "noise"] = "none"
    """What MTL's head sees beside each feature."""
    context: bool = False
    """ARM's extra input channel."""
    batch_statistics: bool = False
    """Batch norm uses the statistics of the batch in prediction too."""
    support: int | None = None
    """How many images are predicted together, when a prediction depends on the others."""
    members: int = 1
    """The number of networks in an ensemble, whose features stand side by side."""


class Adapter(nn.Module):
    """A small residual layer over frozen features, which gives feature-level methods something to shape."""

    centre: Tensor
    scale: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("scale", torch.ones(()))
        self.expand, self.project = nn.Linear(features, width), nn.Linear(width, features)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def standardize(self, features: Tensor) -> None:
        """Fix the input's centre and scale, so that one learning rate suits every backbone."""
        self.centre.copy_(features.mean(0))
        self.scale.copy_((features - features.mean(0)).std().clamp(min=1e-8))

    def forward(self, features: Tensor) -> Tensor:
        features = (features - self.centre) / self.scale
        return features + self.project(F.relu(self.expand(features)))


class SideBySide(nn.ModuleList):
    def __init__(self, members: list[nn.Module], unit_features: bool) -> None:
        super().__init__(members)
        self.unit_features = unit_features

    def forward(self, inputs: Tensor) -> Tensor:
        features = [member(inputs) for member in self]
        return torch.cat([F.normalize(z) if self.unit_features else z for z in features], 1)


def context_network() -> nn.Module:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 64, 5, padding=2), nn.BatchNorm2d(64), nn.ReLU()]

    return nn.Sequential(*block(3), *block(64), nn.Conv2d(64, 1, 5, padding=2))


class Network(nn.Module):
    def __init__(self, featurizer: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.precision = "float32"
        self.featurizer = featurizer
        self.context = context_network() if architecture.context else None
        self.classifier = nn.Linear(
            architecture.features * (1 + (architecture.summary != "none")), architecture.classes
        )
        self.explainer: Explainer | None = None
        self.divider: Divider | None = None
        self.noise_like: Callable[[Tensor], Tensor] = torch.randn_like

    @property
    def device(self) -> torch.device:
        return self.classifier.weight.device

    def place(self, device: torch.device, precision: str) -> Self:
        # The adapter is too small to gain from half precision.
        self.precision = "float32" if self.architecture.frozen else precision
        return self.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]

    def float_tensors(self) -> list[Tensor]:
        """All that can be averaged: the parameters, and batch norm's statistics."""
        return [tensor for tensor in (*self.parameters(), *self.buffers()) if tensor.is_floating_point()]

    def batch_norms(self) -> list[_BatchNorm]:
        return [module for module in self.featurizer.modules() if isinstance(module, _BatchNorm)]

    @property
    def has_live_batch_norm(self) -> bool:
        return not self.architecture.freeze_bn and bool(self.batch_norms())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.architecture.freeze_bn:
            for norm in self.batch_norms():
                norm.eval()
        return self

    def features(self, inputs: Tensor) -> Tensor:
        adapting = self.architecture.batch_statistics and not self.training
        if adapting and len(inputs) == 1:  # batch norm refuses a lone value, and a copy has the same statistics
            return self.features(torch.cat([inputs, inputs]))[:1]
        with self._batch_statistics() if adapting else nullcontext():
            with autocast(inputs.device, self.precision):
                inputs = self.divider.with_context(self, inputs) if self.divider else self.with_context(inputs)
            features = self.divider.features(self, inputs) if self.divider else self.featurize(inputs)
        if self.architecture.unit_features and self.architecture.members == 1:
            features = F.normalize(features)
        return F.dropout(features, self.architecture.dropout, self.training) if self.architecture.dropout else features

    def featurize(self, inputs: Tensor, stand_ins: dict[str, Tensor] | None = None) -> Tensor:
        """The featurizer alone, with `stand_ins` for its parameters if there are any."""
        with autocast(inputs.device, self.precision):
            features = functional_call(self.featurizer, stand_ins, inputs) if stand_ins else self.featurizer(inputs)
        return features.to(self.classifier.weight.dtype)

    def logits(self, features: Tensor, summary: Tensor | None = None) -> Tensor:
        if self.architecture.summary == "none":
            return self.classifier(features)
        if self.architecture.summary == "noise":
            summary = self.noise_like(features)
        summary = features.mean(0) if summary is None else summary
        return self.classifier(torch.cat([features, summary.expand_as(features)], 1))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(self.features(inputs))

    @property
    def class_weights(self) -> Tensor:
        """C x D: what each feature adds to each logit."""
        return self.classifier.weight[:, : self.architecture.features]

    def with_context(self, images: Tensor) -> Tensor:
        if self.context is None:
            return images
        support = self.architecture.support or len(images)
        size = support if len(images) % support == 0 else len(images)
        context = self.context(images).unflatten(0, (-1, size)).mean(1).repeat_interleave(size, 0)
        return torch.cat([images, context.to(images.dtype)], 1)

    @contextmanager
    def _batch_statistics(self) -> Iterator[None]:
        """Only batch norm changes mode, and it leaves its stored statistics alone."""
        norms = self.batch_norms()
        for norm in norms:
            norm.training, norm.track_running_stats = True, False
        try:
            yield
        finally:
            for norm in norms:
                norm.training, norm.track_running_stats = False, True
