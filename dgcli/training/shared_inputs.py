"""Loading for several processes: each decodes and augments its share of a batch, and they exchange the pixels."""

import numpy as np
from torch import Tensor

from dgcli.core.devices import memory_format
from dgcli.core.group import Group
from dgcli.data.loader import ImageInputs


class SharedInputs:
    def __init__(self, alone: ImageInputs, group: Group) -> None:
        self.alone, self.group, self.batch_size = alone, group, alone.batch_size

    def load(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        if len(indices) < self.group.size:
            return self.alone.load(indices, rng)
        return self.exchanged(self.load_share(indices, rng), len(indices))

    def load_share(self, indices: np.ndarray, rng: np.random.Generator | None) -> Tensor:
        """Any thread may do this, whereas the exchange must keep its place among the others of a step."""
        return self.alone.load_rows(indices, rng, self.group.share(len(indices)))

    def exchanged(self, share: Tensor, count: int) -> Tensor:
        return self.group.gathered(share, count).contiguous(memory_format=memory_format(share.device))
