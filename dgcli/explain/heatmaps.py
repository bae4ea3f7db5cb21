"""Grad-CAM (Selvaraju et al., 2017) for convolutional networks and vision transformers."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgcli.algorithms.hooks import hooked
from dgcli.inference.model import TrainedModel
from dgcli.models.backbones.base import Backbone


def heat_maps(model: TrainedModel, images: Tensor, classes: Tensor) -> Tensor | None:
    """N x S x S values of 0 to 1, or None for a backbone with no layer that keeps positions."""
    backbones = (
        [model.backbone.module] if model.backbone else [m for m in model.network.modules() if isinstance(m, Backbone)]
    )
    layers = [_last_spatial_layer(backbone) for backbone in backbones]
    if None in layers:
        return None
    activations: list[Tensor] = []

    def start_graph(output: Tensor) -> Tensor:
        activations.append(output.detach().requires_grad_())
        return activations[-1].clone()  # a later in-place step must not touch the leaf

    model.network.eval().requires_grad_(False)
    with torch.enable_grad(), hooked(filter(None, layers), start_graph):
        logits = model.logits_from_pixels(images)
        # Against the mean logit: adding one vector to every class's weights changes no decision, so it must not show.
        evidence = logits.gather(1, classes[:, None]).sum() - logits.mean(1).sum()
    gradients = torch.autograd.grad(evidence, activations)
    maps = [_weigh(a.detach().float(), g.float())[: len(images)] for a, g in zip(activations, gradients, strict=True)]
    heat = F.interpolate(torch.stack(maps).sum(0).relu()[:, None], images.shape[2:], mode="bicubic")[:, 0].relu()
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


def _last_spatial_layer(backbone: Backbone) -> nn.Module | None:
    """In a transformer only the class token leaves the last block, so the patches are taken as they enter it."""
    if stages := backbone.stages():
        return stages[-1]
    names = ("norm1", "ln_1", "layer_norm1", "layernorm_before", "layer4")
    return next((module for name, module in reversed(list(backbone.named_modules())) if name.endswith(names)), None)


def _weigh(activations: Tensor, gradients: Tensor) -> Tensor:
    if activations.ndim == 3:
        side = math.isqrt(activations.shape[1])  # the class and register tokens come first
        patches = (activations * gradients)[:, -side * side :].sum(2).view(-1, 1, side, side)
        # Attention gives each patch a gradient of its own; neighbours are pooled, as one patch alone is noisy.
        return F.avg_pool2d(patches.relu(), 3, 1, 1, count_include_pad=False)[:, 0]
    if activations.shape[1] == activations.shape[2] != activations.shape[3]:  # channels last, as in Swin
        activations, gradients = activations.permute(0, 3, 1, 2), gradients.permute(0, 3, 1, 2)
    return (activations * gradients.mean((2, 3), keepdim=True)).sum(1)
