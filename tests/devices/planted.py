"""Methods that work on a CPU, each with a bug that only a GPU would show."""

import torch

from dgcli.algorithms.base import Loss
from dgcli.algorithms.roles import Penalty


class Mixes(Penalty):
    name = "mixes"

    def losses(self, out):
        return {"penalty": Loss((out.logits * torch.ones(out.logits.shape)).mean(), 0.1)}


class Waits(Penalty):
    name = "waits"

    def losses(self, out):
        return {"penalty": Loss(out.logits[out.batch.y == 0].mean(), 0.1)}


class WaitsInBackward(Penalty):
    name = "waits-in-backward"

    def losses(self, out):
        return {"penalty": Loss((out.logits.T @ out.logits).trace(), 0.1)}


class Lacks(Penalty):
    name = "lacks"

    def losses(self, out):
        kept = torch.zeros_like(out.logits).index_copy_(0, out.batch.y, out.logits.detach())
        return {"penalty": Loss((out.logits - kept).square().mean(), 0.1)}


class Doubles(Penalty):
    name = "doubles"

    def losses(self, out):
        return {"penalty": Loss(out.logits.double().square().mean().float(), 0.1)}
