"""ERM++'s second pass: the run again from its start, with the validation images too, on the first pass's schedule."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dgcli.core.log import say
from dgcli.dataset.splits import Splits
from dgcli.runs.folder import RunFolder
from dgcli.training.checkpoint import Checkpoints
from dgcli.training.listeners import Listener
from dgcli.training.loop import Loop
from dgcli.training.results import Selection
from dgcli.training.setup import TrainingSetup

_WARNING = (
    "The second pass trained on the validation images. The validation accuracy is the first pass's, and confidences "
    "and abstentions, which are fitted on those images, will be too sure."
)


def trained_on_validation(splits: Splits) -> Splits:
    return replace(splits, train={n: np.concatenate([rows, splits.validation[n]]) for n, rows in splits.train.items()})


class SecondPass(Loop):
    """No image is left to validate on, so it ends where the first pass did, with the average that it has by then."""

    def __init__(self, first: Loop, selection: Selection, run: RunFolder, listeners: Sequence[Listener]) -> None:
        before = first.setup
        say(f"Second pass: {first.learner.updates} steps from the start, on the training and validation images")
        splits = trained_on_validation(before.splits)
        super().__init__(
            TrainingSetup(before.recipe, before.dataset, before.device, before.workers, before.pilot, splits),
            run,
            listeners,
        )
        self.setup.divide(before.group, first.learner.divider.piece_size)
        self.checkpoints, self.steps = Checkpoints(run.second_checkpoint_file), first.learner.updates
        self.state.seconds, self._first_selection = first.elapsed(), selection
        assert self.learner.average and first.learner.average
        self.learner.average.replay(first.learner.average)

    def _evaluates_after(self, step: int) -> bool:
        return False

    def _select(self) -> Selection:
        assert self.learner.average
        self.setup.network.load_state_dict(self.learner.average.evaluated.state_dict())
        return Selection(self.steps - 1, self._first_selection.validation, True, [*self.learner.warnings(), _WARNING])
