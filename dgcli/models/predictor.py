"""A trained model as one module, from pixels to probabilities."""

import torch
from torch import Tensor, nn

from dgcli.core.devices import autocast
from dgcli.data.augment import from_bytes
from dgcli.data.transforms import Preprocessing
from dgcli.models.backbones.base import Backbone
from dgcli.models.network import Network


class Predictor(nn.Module):
    """Takes N x size x size x 3 bytes. `frozen` is the backbone under the network's adapter, if it has one."""

    def __init__(
        self, preprocessing: Preprocessing, frozen: Backbone | None, network: Network, precision: str = "float32"
    ) -> None:
        super().__init__()
        self.preprocessing, self.precision = preprocessing, precision
        self.frozen, self.network, self.architecture = frozen, network, network.architecture
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.network.device

    def backbones(self) -> list[Backbone]:
        """Each part of a joined backbone, or each member's in an ensemble."""
        return [module for module in self.modules() if isinstance(module, Backbone) and module.parts() == [module]]

    def features(self, pixels: Tensor) -> Tensor:
        """What the head sees."""
        inputs = from_bytes(pixels, self.preprocessing)
        if self.frozen is not None:
            with autocast(inputs.device, self.precision):
                inputs = self.frozen(inputs).float()
        return self.network.features(inputs)

    def logits(self, features: Tensor) -> Tensor:
        return self.network.logits(features)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.probabilities(self.logits(self.features(pixels)))
