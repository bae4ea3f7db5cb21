"""Estimating the accuracy on a new source for a model without a test, by leaving each source out in turn."""

import math
from dataclasses import replace
from statistics import fmean

from dgcli.auto.budget import ESTIMATE_SHARE
from dgcli.config.checks import check_methods
from dgcli.config.run_config import RunConfig
from dgcli.core.errors import DgcliError
from dgcli.core.log import say, warn
from dgcli.runs.records import NewSource, Scores
from dgcli.training.trainer import Trainer

_MOST_FOLDS = 6


def estimate_for_new_source(trainer: Trainer) -> NewSource | None:
    """Returns the estimate, or None if the run has a test or the estimate cannot be made quickly."""
    config = trainer.config
    if config.targets or trainer.splits.test:
        return None
    if len(config.sources) < 2:
        say("The accuracy on a new source cannot be estimated from one source. Validation accuracy will overstate it.")
        return None
    if not config.frozen and not trainer.search:
        say(
            "The accuracy on a new source is not estimated, as that needs a run for each source. `dgcli sweep` does it."
        )
        return None
    folds = min(len(config.sources), _MOST_FOLDS)
    if not config.frozen:
        steps = math.ceil(ESTIMATE_SHARE * config.steps / folds)
        config = replace(config, steps=steps, eval_every=steps, warmup_steps=min(config.warmup_steps, steps // 10))
        say(f"The estimate for a new source rests on runs of {steps} steps, so it is likely to be low.")
    scores: dict[str, Scores] = {}
    for fold in range(folds):
        left_out = config.sources[fold::_MOST_FOLDS]
        say(f"Estimating the accuracy on a new source: leaving out {', '.join(left_out)}")
        try:
            scores |= _scores_without(trainer, config, left_out)
        except DgcliError as error:
            warn(f"There is no estimate for a new source, since the run fails without {', '.join(left_out)}: {error}")
            return None
    return {
        "accuracy": fmean(part["accuracy"] for part in scores.values()),
        "balanced_accuracy": fmean(part["balanced_accuracy"] for part in scores.values()),
        "left_out": {name: scores[name]["accuracy"] for name in config.sources},
    }


def _scores_without(original: Trainer, config: RunConfig, left_out: list[str]) -> dict[str, Scores]:
    """Trains the config without these sources, and returns its scores on each of them."""
    sources = [name for name in config.sources if name not in left_out]
    config = replace(config, sources=sources, targets=left_out)
    check_methods(config)
    trainer = Trainer(
        config, original.device, workers=original.workers, search=original.search, near_copies=original.near_copies
    )
    trainer.fit()
    return trainer.validator.scores(trainer.model.network, trainer.splits.test)
