"""`Network`: the part of a model that methods train."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from dgcli.core.devices import autocast, memory_format
from dgcli.models.backbones.base import Backbone
from dgcli.models.backbones.patch_pooling import PatchPooling
from dgcli.models.captioning.explainer import Explainer
from dgcli.models.layers import keep_first_blocks
from dgcli.models.lora import add_lora
from dgcli.models.traced_head import TracedHead

if TYPE_CHECKING:
    from dgcli.distributed.sharding import Sharding

Pooling = Literal["backbone", "patches"]


@dataclass(frozen=True)
class Architecture:
    """Everything about a network that prediction needs, so that loading one involves no method."""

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
    depth: int = 0
    """How many of a transformer's blocks are kept, or 0 for all."""
    pooling: Pooling = "backbone"
    views: int = 1
    """How many flips and turns of an image a prediction is averaged over."""


class Network(nn.Module):
    """A featurizer, dropout and a linear head: from a batch's `x` to logits. Methods have it as `self.network`.

    When fine-tuning, `x` is normalized images and the featurizer is the backbone. In a frozen run, `x` is cached
    features and the featurizer is an `Adapter`. Mixed precision ends at the featurizer's output.
    """

    def __init__(self, featurizer: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.precision = "float32"
        self.featurizer = featurizer
        self.context = _context_network() if architecture.context else None
        head_inputs = architecture.features if architecture.summary == "none" else 2 * architecture.features
        self.classifier = nn.Linear(head_inputs, architecture.classes)
        self.own_head: TracedHead | None = None
        """A method's own `predict`, which takes the place of the linear head."""
        self.explainer: Explainer | None = None
        self.sharding: Sharding | None = None
        self.noise_like: Callable[[Tensor], Tensor] = torch.randn_like
        self.log_prior: Tensor | None = None
        """Added to the logits in training, so that the head need not learn the classes' shares (Menon et al., 2021)."""

    @property
    def device(self) -> torch.device:
        return self.classifier.weight.device

    @property
    def class_weights(self) -> Tensor:
        """Classes x features: what each feature adds to each logit."""
        return self.classifier.weight[:, : self.architecture.features]

    def weights_at(self, features: Tensor) -> Tensor:
        """Returns `class_weights` on the CPU, or for a head that is not linear, its slopes at one image's features."""
        if self.own_head is None:
            return self.class_weights.detach().cpu()
        return torch.func.jacrev(self.own_head)(features[None].to(self.device))[0, :, 0].cpu()

    @property
    def has_live_batch_norm(self) -> bool:
        """Whether batch norm updates its statistics in training."""
        return not self.architecture.freeze_bn and bool(self.batch_norms())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(self.features(inputs))

    def features(self, inputs: Tensor) -> Tensor:
        """Returns what the head sees, in the head's dtype."""
        views = self.architecture.views
        if views == 1 or self.training:
            return self._features_of_one_view(inputs)
        # The head is linear, so the mean of the features gives the mean of the logits.
        return self._features_of_one_view(_flips_and_turns(inputs, views)).unflatten(0, (views, -1)).mean(0)

    def _features_of_one_view(self, inputs: Tensor) -> Tensor:
        architecture = self.architecture
        adapts = architecture.batch_statistics and not self.training
        if adapts and len(inputs) == 1:  # batch norm refuses a lone value, and a copy has the same statistics
            return self._features_of_one_view(torch.cat([inputs, inputs]))[:1]
        with self._using_batch_statistics() if adapts else nullcontext():
            with autocast(inputs.device, self.precision):
                inputs = self.sharding.with_context(self, inputs) if self.sharding else self.with_context(inputs)
            features = self.sharding.features(self, inputs) if self.sharding else self.featurize(inputs)
        if architecture.unit_features and architecture.members == 1:
            features = F.normalize(features)
        if architecture.dropout:
            features = F.dropout(features, architecture.dropout, self.training)
        return features

    def logits(self, features: Tensor, summary: Tensor | None = None) -> Tensor:
        """Returns the head's output. MTL's head also sees a `summary` of the domain, by default the batch's mean."""
        if self.own_head is not None:
            return self.own_head(features)
        if self.architecture.summary == "noise":
            summary = self.noise_like(features)
        elif self.architecture.summary == "batch-mean" and summary is None:
            summary = features.mean(0)
        if summary is not None and self.architecture.summary != "none":
            features = torch.cat([features, summary.expand_as(features)], 1)
        logits = self.classifier(features)
        return logits + self.log_prior if self.training and self.log_prior is not None else logits

    def featurize(self, inputs: Tensor, parameters: dict[str, Tensor] | None = None) -> Tensor:
        """Runs the featurizer alone, with `parameters` in place of its own if any are given."""
        with autocast(inputs.device, self.precision):
            features = functional_call(self.featurizer, parameters, inputs) if parameters else self.featurizer(inputs)
        return features.to(self.classifier.weight.dtype)

    def with_context(self, images: Tensor) -> Tensor:
        """Returns the images with ARM's channel added, which is a mean over each support set. Others add nothing."""
        if self.context is None:
            return images
        support = self.architecture.support or len(images)
        size = support if len(images) % support == 0 else len(images)
        context = self.context(images).unflatten(0, (-1, size)).mean(1).repeat_interleave(size, 0)
        return torch.cat([images, context.to(images.dtype)], 1)

    def place(self, device: torch.device, precision: str) -> Self:
        """Moves the network to a device, and sets the precision of its backbone."""
        # An adapter is too small to gain from half precision.
        self.precision = "float32" if self.architecture.frozen else precision
        return self.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.architecture.freeze_bn:
            for norm in self.batch_norms():
                norm.eval()
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Loads the weights, and any `own_head` that they hold."""
        prefix = "own_head."
        of_head = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        self.own_head = TracedHead(of_head).to(self.device) if of_head else None
        if self.own_head is not None:
            self.own_head.check(self.architecture.features, self.architecture.classes)
        return super().load_state_dict(state_dict, strict, assign)

    def frozen_copy(self) -> Self:
        """Returns a copy that takes no gradients and is in evaluation mode, such as a teacher."""
        return copy.deepcopy(self).requires_grad_(False).eval()

    @torch.no_grad()
    def move_towards(self, other: Network, share: float) -> None:
        """Moves the weights that share of the way to another network's, as a moving average does."""
        torch._foreach_lerp_(self.float_tensors(), other.float_tensors(), share)

    def float_tensors(self) -> list[Tensor]:
        """Returns all that can be averaged: the parameters, and batch norm's statistics."""
        buffers = [buffer for name, buffer in self.named_buffers() if not name.startswith("own_head.")]
        return [tensor for tensor in (*self.parameters(), *buffers) if tensor.is_floating_point()]

    def batch_norms(self) -> list[_BatchNorm]:
        return [module for module in self.featurizer.modules() if isinstance(module, _BatchNorm)]

    @contextmanager
    def _using_batch_statistics(self) -> Iterator[None]:
        """Makes batch norm use each batch's statistics, and leave its stored ones alone."""
        norms = self.batch_norms()
        for norm in norms:
            norm.training = True
            norm.track_running_stats = False
        try:
            yield
        finally:
            for norm in norms:
                norm.training = False
                norm.track_running_stats = True


class Adapter(nn.Module):
    """A small residual layer over frozen features, which gives feature-level methods something to shape."""

    centre: Tensor
    scale: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("scale", torch.ones(()))
        self.expand = nn.Linear(features, width)
        self.project = nn.Linear(width, features)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def standardize(self, features: Tensor) -> None:
        """Fixes the input's centre and scale to those of these features, so that one `lr` suits every backbone."""
        self.centre.copy_(features.mean(0))
        self.scale.copy_((features - features.mean(0)).std().clamp(min=1e-8))

    def forward(self, features: Tensor) -> Tensor:
        features = (features - self.centre) / self.scale
        return features + self.project(F.relu(self.expand(features)))


class Ensemble(nn.ModuleList):
    """Several featurizers, whose features are concatenated."""

    def __init__(self, members: list[nn.Module], unit_features: bool) -> None:
        super().__init__(members)
        self.unit_features = unit_features

    def forward(self, inputs: Tensor) -> Tensor:
        features = [member(inputs) for member in self]
        if self.unit_features:
            features = [F.normalize(part) for part in features]
        return torch.cat(features, 1)


def make_featurizer(
    architecture: Architecture, backbone: Backbone | None, stored_names: Iterable[str] = ()
) -> nn.Module:
    """Returns the backbone, changed as the architecture asks, or without one, an adapter for frozen features.

    `stored_names` are those of the weights that will be loaded into it, which show where LoRA's layers were.
    """
    if backbone is None:
        return Adapter(architecture.features // architecture.members, architecture.adapter_width)
    backbone = reshaped(backbone, architecture.depth, architecture.pooling)
    if architecture.context:
        backbone.add_input_channel()
    if architecture.lora_rank:
        add_lora(backbone, architecture.lora_rank, stored_names)
    return backbone


def reshaped(backbone: Backbone, depth: int, pooling: Pooling) -> Backbone:
    """Returns the backbone with that depth and pooling. It is changed in place."""
    if depth:
        keep_first_blocks(backbone, depth)
    return PatchPooling(backbone) if pooling == "patches" else backbone


def _flips_and_turns(images: Tensor, views: int) -> Tensor:
    """Returns the images, and after them their other views: mirrored, then upside down too, then transposed too."""
    if views >= 2:
        images = torch.cat([images, images.flip(3)])
    if views >= 4:
        images = torch.cat([images, images.flip(2)])
    if views >= 8:
        images = torch.cat([images, images.transpose(2, 3)])
    return images


def _context_network() -> nn.Module:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 64, 5, padding=2), nn.BatchNorm2d(64), nn.ReLU()]

    return nn.Sequential(*block(3), *block(64), nn.Conv2d(64, 1, 5, padding=2))
