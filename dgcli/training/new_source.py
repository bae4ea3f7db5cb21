"""For a model to deploy, which has no test: the accuracy to expect on a new source, by leaving each out in turn."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from dgcli.config.recipe import check_needs
from dgcli.core.devices import one_core_per_call
from dgcli.core.errors import DgcliError
from dgcli.core.log import say, warn
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import NewSource
from dgcli.training.loop import Loop
from dgcli.training.setup import TrainingSetup

_MOST_FOLDS = 6


def estimate_for_new_source(setup: TrainingSetup) -> NewSource | None:
    sources = setup.recipe.sources
    if setup.recipe.targets or setup.splits.test:
        return None
    if len(sources) < 2:
        say("The accuracy on a new source cannot be estimated from one source. Validation accuracy will overstate it.")
        return None
    if not setup.frozen:
        say(
            "The accuracy on a new source is not estimated, as that needs a run for each source. `dgcli sweep` does it."
        )
        return None
    accuracies: dict[str, float] = {}
    for first in range(min(len(sources), _MOST_FOLDS)):
        left_out = sources[first::_MOST_FOLDS]
        say(f"Estimating the accuracy on a new source: leaving out {', '.join(left_out)}")
        try:
            accuracies |= _without(setup, left_out)
        except DgcliError as error:
            warn(f"There is no estimate for a new source, since the run fails without {', '.join(left_out)}: {error}")
            return None
    return {
        "accuracy": float(np.mean([*accuracies.values()])),
        "left_out": {name: accuracies[name] for name in sources},
    }


def _without(whole: TrainingSetup, left_out: list[str]) -> dict[str, float]:
    recipe = replace(whole.recipe, sources=[s for s in whole.recipe.sources if s not in left_out], targets=left_out)
    check_needs(recipe, whole.dataset)
    setup = TrainingSetup(recipe, whole.dataset, whole.device, whole.workers, whole.pilot)
    with tempfile.TemporaryDirectory() as folder, one_core_per_call():
        loop = Loop(setup, RunFolder(Path(folder)), [])
        loop.fit()
    return loop.validator.accuracies(setup.network, setup.splits.test)
