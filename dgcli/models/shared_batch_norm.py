"""Batch norm over the rows of all processes. torch's SyncBatchNorm needs GPUs, and would replace the model's layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dgcli.core.group import Group


class SharedBatchNorm(TorchFunctionMode):
    def __init__(self, group: Group, images: int) -> None:
        super().__init__()
        self.group, self.images = group, images

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        return (self._normalize if func is F.batch_norm and kwargs["training"] else func)(*args, **kwargs)

    def _normalize(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        own_variance, own_mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
        # In float64, since the difference of two moments loses the digits that they share.
        own = torch.stack([own_mean.double(), own_variance.double() + own_mean.double().square()])
        rows = self.group.share(self.images)
        share = (rows.stop - rows.start) / self.images
        mean, square = self.group.fanned_out(self.group.summed(own * share))[0]
        variance = (square - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            count = values.numel() / values.shape[1] / share
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        by_channel = [part.to(values.dtype).view(-1, *[1] * (values.ndim - 2)) for part in (shift, scale)]
        return torch.addcmul(by_channel[0], values, by_channel[1]).to(inputs.dtype)
