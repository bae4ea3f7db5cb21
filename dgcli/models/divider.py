"""A batch's way through the featurizer: shared among processes, and in pieces within each.

Whatever follows the featurizer sees the whole batch on every process, so any loss and any use of autograd gives what
one large device would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dgcli.core.devices import seed_torch
from dgcli.core.group import Group
from dgcli.models.shared_batch_norm import SharedBatchNorm

if TYPE_CHECKING:
    from dgcli.models.network import Network


@dataclass(frozen=True)
class Probe:
    """A method's reach into the featurizer's inner layers."""

    around: Callable[[Tensor, slice], AbstractContextManager[list[Tensor]]]
    """Wraps the pass of some rows of the batch, and may fill a list with tensors that have a row for each."""
    results: list[list[Tensor]] = field(default_factory=list)
    """Those tensors for all rows, with their gradients: one list for each batch that has passed."""


def draws_at_random(featurizer: nn.Module) -> bool:
    return any(
        getattr(module, "drop_prob", 0) or (isinstance(module, nn.modules.dropout._DropoutNd) and module.p)
        for module in featurizer.modules()
    )


class _StatisticsKept:
    """Around a pass that is repeated, which batch norm must not count again."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        self.before = [buffer.clone() for buffer in self.module.buffers()]

    def __exit__(self, *_: object) -> None:
        for buffer, before in zip(self.module.buffers(), self.before, strict=True):
            buffer.data.copy_(before)


class Divider:
    def __init__(self) -> None:
        self.group: Group | None = None
        self.piece_size = 0
        self._probes: list[Probe] = []

    def __deepcopy__(self, memo: object) -> Self:
        """A mean of the weights is validated on the same processes, and in the same memory."""
        return self

    @contextmanager
    def probing(self, probe: Probe) -> Iterator[None]:
        self._probes.append(probe)
        try:
            yield
        finally:
            self._probes.pop()

    def with_context(self, network: Network, images: Tensor) -> Tensor:
        """ARM's context network normalizes its whole batch, so it has no pieces; but it need not keep activations."""
        if network.context is None or not self.piece_size:
            return network.with_context(images)
        contexts = nullcontext(), _StatisticsKept(network.context)
        return checkpoint(network.with_context, images, use_reentrant=False, context_fn=lambda: contexts)

    def features(self, network: Network, inputs: Tensor, probes: Sequence[Probe] | None = None) -> Tensor:
        probes, count = [*(self._probes if probes is None else probes)], len(inputs)
        if self.group is None or count < self.group.size:
            features, *measured = self._in_pieces(network, {}, inputs, slice(0, count), probes)
        else:
            own = self._own_share(self.group, network, inputs, probes)
            features, *measured = ([self.group.gathered(tensor, count) for tensor in tensors] for tensors in own)
        for probe, tensors in zip(probes, measured, strict=True):
            probe.results.append(tensors)
        return features[0]

    def _own_share(self, group: Group, network: Network, inputs: Tensor, probes: list[Probe]) -> list[list[Tensor]]:
        featurizer = network.featurizer
        trained = {name: p for name, p in featurizer.named_parameters() if p.requires_grad and torch.is_grad_enabled()}
        stand_ins = dict(zip(trained, group.fanned_out(*trained.values()), strict=True)) if trained else {}
        if inputs.requires_grad:
            (inputs,) = group.fanned_out(inputs)

        with ExitStack() as stack:
            if network.has_live_batch_norm:
                stack.enter_context(SharedBatchNorm(group, len(inputs)))
            if featurizer.training and draws_at_random(featurizer):  # or every process would drop the same units
                seed = int(torch.randint(2**31, ())) + group.rank
                stack.enter_context(torch.random.fork_rng([inputs.device] * inputs.is_cuda))
                seed_torch(seed, inputs.device)
            return self._in_pieces(network, stand_ins, inputs, group.share(len(inputs)), probes)

    def _in_pieces(
        self, network: Network, stand_ins: dict[str, Tensor], inputs: Tensor, rows: slice, probes: list[Probe]
    ) -> list[list[Tensor]]:
        """Gradient caching (Gao et al., 2021): no activation is kept, and the backward pass runs each piece again."""

        def one_pass(piece: Tensor, own: slice) -> list[list[Tensor]]:
            with ExitStack() as stack:
                measured = [stack.enter_context(probe.around(piece, own)) for probe in probes]
                return [[network.featurize(piece, stand_ins)], *measured]

        if not self.piece_size:
            return one_pass(inputs[rows], rows)
        starts = range(rows.start, rows.stop, self.piece_size)
        pieces = [slice(start, min(start + self.piece_size, rows.stop)) for start in starts]
        if torch.is_grad_enabled():
            done = [checkpoint(one_pass, inputs[own], own, use_reentrant=False) for own in pieces]
        else:
            done = [one_pass(inputs[own], own) for own in pieces]
        return [[torch.cat(parts) for parts in zip(*lists, strict=True)] for lists in zip(*done, strict=True)]
