"""Small linear fits in closed form."""

import torch
from torch import Tensor
from torch.nn import functional as F

_PENALTIES = torch.logspace(-4, 0.5, 10)


def affine(values: Tensor, weights: Tensor) -> Tensor:
    """The last row of `weights` is the bias."""
    return values @ weights[:-1] + weights[-1]


def principal_axes(values: Tensor, count: int, whitening: float = 0.0) -> Tensor:
    """Affine weights onto the `count` axes of most variance, whose variances then add up to 1."""
    centre = values.mean(0)
    variances, axes = torch.linalg.eigh(((values - centre).T @ (values - centre)).double() / len(values))
    variances, axes = variances[-count:].clamp(min=1e-4 * variances[-1] + 1e-12), axes[:, -count:]
    axes = (axes * variances ** (-whitening / 2) / (variances ** (1 - whitening)).sum().sqrt()).float()
    return torch.cat([axes, -centre[None] @ axes])


def ridge(values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Affine weights, and each row's prediction by a fit without it. Those predictions choose the penalty."""
    count, centre, mean = len(values), values.mean(0), targets.mean(0)
    variances, axes = torch.linalg.eigh(((values - centre).T @ (values - centre)).double())
    turned = (values - centre) @ axes.float()
    moments, fits = turned.T @ (targets - mean), []
    for penalty in _PENALTIES * count:
        inverse = 1 / (variances.float().clamp(min=0) + penalty)
        leverage = (turned.square() @ inverse + 1 / count).clamp(max=1 - 1e-4)
        errors = (targets - mean - turned @ (inverse[:, None] * moments)) / (1 - leverage[:, None])
        fits.append((float(errors.square().sum()), inverse, errors))
    _, inverse, errors = min(fits, key=lambda fit: fit[0])
    weights = axes.float() @ (inverse[:, None] * moments)
    return torch.cat([weights, (mean - centre @ weights)[None]]), targets - errors


def platt_scaling(scores: Tensor, truth: Tensor) -> Tensor:
    """The slope and bias that make log-odds of `scores`. A weak prior keeps them finite when nothing is mistaken."""
    values, weights = F.pad(scores.flatten()[:, None], (0, 1), value=1).double(), torch.zeros(2).double()
    for _ in range(12):
        chance = (values @ weights).sigmoid()
        curvature = (values.T * chance * (1 - chance)) @ values + 0.02 * torch.eye(2)
        weights -= torch.linalg.solve(curvature, values.T @ (chance - truth.flatten().double()) + 0.02 * weights)
    return weights.float()
