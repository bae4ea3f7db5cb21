"""What a way to adapt may look at."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dgcli.adaptation.site import Site
from dgcli.core.progress import progress
from dgcli.core.seeds import seeded_rng
from dgcli.data.batching import in_batches
from dgcli.inference.batches import fitting_inputs
from dgcli.inference.calibration import Calibration
from dgcli.inference.outputs import all_outputs
from dgcli.models.model import Model
from dgcli.runs.folder import RunFolder

_BATCH_SIZE = 64


@dataclass
class Head:
    """The weights of a linear classifier, on the CPU."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


@dataclass
class Evidence:
    """A model, how it behaved on its sources, and what it sees in a site's images.

    Attributes:
        features: What the head sees of each of the site's images, on the CPU.
    """

    run: RunFolder
    model: Model
    calibration: Calibration
    site: Site
    features: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self._inputs = fitting_inputs(self.model, self.site.dataset, self.site.rows)
        self.read_features()

    def read_features(self) -> None:
        """Computes `features`. Call it again after a change to the backbone."""
        with progress("Reading the site", len(self.site.rows)) as meter:
            self.features, _ = all_outputs(self.model.network, self._inputs, self.site.rows, None, meter)

    def batches(self) -> Iterator[Tensor]:
        """Yields the network's inputs for all the site's images, shuffled, since a folder is often sorted by class."""
        rows = seeded_rng(0, "site").permutation(self.site.rows)
        with progress("Adapting", len(rows)) as meter:
            for batch in in_batches(rows, _BATCH_SIZE):
                if len(batch) > 1:  # batch norm needs two
                    yield self._inputs.load(batch)
                meter.advance(len(batch))

    @property
    def head(self) -> Head:
        classifier = self.model.network.classifier
        return Head(classifier.weight.detach().cpu().clone(), classifier.bias.detach().cpu().clone())

    @head.setter
    def head(self, head: Head) -> None:
        self.model.network.classifier.load_state_dict(vars(head))

    @property
    def logits(self) -> Tensor:
        return self.head(self.features)

    @property
    def source_shares(self) -> Tensor:
        """The class shares that the model's probabilities assume."""
        classes = len(self.model.classes)
        labels = self.calibration.labels
        if self.calibration.balanced or labels is None:
            return torch.full((classes,), 1 / classes)
        return (labels.bincount(minlength=classes) + 1) / (len(labels) + classes)
