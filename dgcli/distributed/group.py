"""The ranks that share one run, and the collective operations between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from dgcli.core.devices import is_out_of_memory
from dgcli.core.errors import DgcliError
from dgcli.core.log import say

T = TypeVar("T")

_LONG_TIMEOUT = timedelta(days=2)
"""For the waits in which the main rank downloads, caches or scores. Within training, torch's own limits hold."""


class LostRank(DgcliError):
    """Another rank has stopped or cannot be reached."""


@dataclass
class Group:
    """The ranks of a run, as one of them sees it. `Group()` is a process on its own.

    Every rank must call the same operations in the same order.
    """

    rank: int = 0
    size: int = 1
    device_group: Any = None
    host_group: Any = None
    """Gloo, so that agreeing on a stop never waits for the GPU, and a dead rank shows as a closed connection."""
    long_wait_group: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that writes the run."""
        return self.rank == 0

    def shard(self, count: int) -> slice:
        """Returns this rank's part of `count` rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def broadcast(self, value: T, *, long_wait: bool = False) -> T:
        """Returns the main rank's value. With `long_wait`, the others wait for it for up to two days."""
        if self.size == 1:
            return value
        values = [value]
        with self._explaining_failure():
            dist.broadcast_object_list(values, 0, self.long_wait_group if long_wait else self.host_group)
        return values[0]

    def maximum(self, *numbers: int) -> list[int]:
        """Returns the largest of each number over the ranks. For a flag, that is whether any rank has set it."""
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64)
        with self._explaining_failure():
            dist.all_reduce(values, dist.ReduceOp.MAX, self.host_group)
        return values.tolist()

    def sum(self, part: Tensor) -> Tensor:
        """Returns the sum of the ranks' tensors, with a gradient. Every rank must use the sum in the same way."""
        return _Sum.apply(self, part)

    def replicate(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Marks tensors that all ranks hold but use differently, so that their gradients are summed over the ranks."""
        return _Replicate.apply(self, *tensors)

    def gather(self, shard: Tensor, count: int) -> Tensor:
        """Returns all `count` rows, with a gradient, from each rank's `shard` of them."""
        rows = self.shard(count)
        padding = (0, 0) * (shard.ndim - 1) + (rows.start, count - rows.stop)
        return self.sum(F.pad(shard, padding))

    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        """Overwrites the tensors with the main rank's."""
        if not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with self._explaining_failure():
            dist.broadcast(flat, 0, self.device_group)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise LostRank(
                f"Another of this run's {self.size} processes has stopped or cannot be reached; its own output says "
                "why. The same command resumes from the last checkpoint."
            ) from error


class _Sum(torch.autograd.Function):
    """All-reduce. Its backward pass is `_Replicate`, and the reverse, so gradients of any order are right."""

    @staticmethod
    def forward(ctx: Any, group: Group, part: Tensor) -> Tensor:
        ctx.group = group
        total = part.clone(memory_format=torch.contiguous_format)
        with group._explaining_failure():
            dist.all_reduce(total, group=group.device_group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.group.replicate(gradient)[0]


class _Replicate(torch.autograd.Function):
    """The identity, whose backward pass sums all the gradients in one all-reduce."""

    @staticmethod
    def forward(ctx: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.set_materialize_grads(False)  # an unused parameter must stay without a gradient, or it would decay
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return None, *gradients
        flat = ctx.group.sum(torch.cat([gradient.flatten() for gradient in present]))
        totals = iter(flat.split([gradient.numel() for gradient in present]))
        return None, *(None if gradient is None else next(totals).view(gradient.shape) for gradient in gradients)


def _gpu_backend() -> str:
    if dist.is_nccl_available():
        return "nccl"
    if dist.get_rank() == 0:
        say("This build of PyTorch has no NCCL, as none for Windows has. The GPUs use Gloo, which is slower.")
    return "gloo"


@contextmanager
def joined_group(device: torch.device, **rendezvous: Any) -> Iterator[Group]:
    """Joins the other ranks. `rendezvous` is for `init_process_group`, which by default reads torchrun's variables."""
    was_initialized = dist.is_initialized()
    if not was_initialized:
        dist.init_process_group("gloo", **rendezvous)
    group = Group(dist.get_rank(), dist.get_world_size())
    group.host_group = dist.new_group(backend="gloo")
    group.long_wait_group = dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
    group.device_group = dist.new_group(backend=_gpu_backend()) if device.type == "cuda" else group.host_group
    try:
        yield group
    finally:
        _end_gloo_threads(group)
    if not was_initialized:  # not after an error: NCCL would wait for work that a dead rank will never join
        dist.destroy_process_group()


def _end_gloo_threads(group: Group) -> None:
    """Frees the group's Gloo backends, which waits for their threads to end.

    Such a thread takes the GIL to free a collective's tensors, some time after the collective has returned. If the
    interpreter is exiting by then, the process aborts.
    """
    backends = []
    for member in {group.host_group, group.long_wait_group, group.device_group}:
        if dist.get_backend(member) == "gloo":
            backends.append(member._get_backend(torch.device("cpu")))
            dist.destroy_process_group(member)
    group.host_group = group.long_wait_group = group.device_group = member = None
    # The backends go last. PyTorch 2.6 frees them without the GIL, but a process group with it, and would deadlock.
    backends.clear()
