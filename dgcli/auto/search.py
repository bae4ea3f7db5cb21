"""The model search, from its cheapest candidates to its dearest.

1. Probes on a small network choose how much of the image to show it, and set the score that others must beat.
2. Large frozen backbones are probed on a few images. If one is far ahead, or nearly always right, it is chosen.
3. Otherwise probes choose the augmentation, and short fine-tunings race the networks, without one source.
4. The winner gets the time that is left, unless a frozen backbone is clearly better. With one source, it must itself
   be clearly better.
"""

from typing import Any

import torch

from dgcli.auto import candidates, frozen_stage
from dgcli.auto.budget import Budget
from dgcli.auto.sample import draw_sample
from dgcli.auto.scoreboard import Score, Scoreboard, describe
from dgcli.auto.tunables import tunables
from dgcli.auto.tuning_stage import RunTrial, TuningStage
from dgcli.config.run_config import RunConfig
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.dataset.splits import Splits
from dgcli.runs.records import Candidate, ModelSearch

_ERROR_LEFT_BY_TUNING = 0.5
_MOST_GAIN_FROM_TUNING = 0.25
"""In the time that it has, fine-tuning is not expected to halve its probe's error, or to gain more than this."""
_GAIN_AFTER_A_TRIAL = 0.03
"""What the run is expected to add to its trial, which is far shorter and lacks a source."""


def search_models(
    config: RunConfig, splits: Splits, device: torch.device, workers: int | None, run_trial: RunTrial | None = None
) -> ModelSearch:
    """Runs the search, shows what it tries, and returns what it chose. Only a frozen run needs no `run_trial`."""
    sample = draw_sample(config.dataset, splits)
    board = Scoreboard(config, sample, device, workers, Budget.of(config.minutes, device, config.precision))
    metric = "balanced accuracy" if config.is_balanced else "accuracy"
    held_out = "each source left out in turn" if sample.by_source else "parts of the one source left out in turn"
    say(f"Model search: {metric} on source images, with {held_out}")

    tuning = TuningStage(board, tunables(config)) if run_trial and not config.frozen else None
    chosen, verdict = _choose(board, tuning, run_trial)
    reason = f"{verdict}, with {held_out}"
    say(f"Model search: chose {describe(chosen)}, because {reason}.")
    warnings = [
        f"The model search went without {name}, since {name} cannot be loaded: {cause}"
        for name, cause in board.unloadable.items()
    ]
    return ModelSearch(
        chosen=chosen,
        reason=reason,
        images=max(candidate.images for candidate in board.tried),
        candidates=board.tried,
        augmentations=tuning.label_checks if tuning else {},
        warnings=list(dict.fromkeys(warnings + board.warnings)),
    )


def recipe_for(network: candidates.Tunable, config: RunConfig, splits: Splits, device: torch.device) -> dict[str, Any]:
    """Returns the settings to distil into one network with, among them its augmentation and its steps."""
    budget = Budget.of(config.minutes, device, config.precision)
    tuning = TuningStage(Scoreboard(config, draw_sample(config.dataset, splits), device, None, budget), [network])
    probe = tuning.first_probe()
    assert probe, "a backbone that the config names is loaded, or raises"
    return probe.settings | tuning.augmentation(probe) | tuning.planner.longest_schedule(probe)


def _choose(board: Scoreboard, tuning: TuningStage | None, run_trial: RunTrial | None) -> tuple[Candidate, str]:
    """Returns the recipe, and why it won."""
    first = tuning.first_probe() if tuning else None
    screened = frozen_stage.screen(board, first.score if first else None) if board.config.frozen is not False else []
    frozen = max(screened, key=lambda score: score.accuracy, default=None)
    if tuning is None or first is None or run_trial is None:
        if frozen is None:
            raise _nothing_to_load(board)
        return frozen_stage.choose(board, screened).candidate, "no dearer backbone or head was clearly better"
    if frozen and _suffices(board, frozen, first.score):
        verdict = "frozen features are enough" if frozen.accuracy >= frozen_stage.ENOUGH else "it is far ahead"
        return frozen_stage.choose(board, screened).candidate, verdict

    winner = tuning.race(first, run_trial)
    if winner is None:
        if frozen is None:
            raise UserError(
                "Every fine-tuning that the model search tried diverged. Lower lr with --set, or add --frozen."
            )
        return frozen_stage.choose(board, screened).candidate, "every fine-tuning diverged"
    if frozen is None:
        return tuning.planner.plan(winner), "no dearer network was clearly better"
    frozen_error, tuned_error = board.errors(frozen, winner.score)
    figures = f"({1 - tuned_error:.1%} against {1 - frozen_error:.1%} frozen, on the images that both were scored on)"
    if winner.score.candidate.kind == "trial" and board.sample.by_source:
        stays_frozen = board.is_clearly_better(frozen, than=winner.score, by=_GAIN_AFTER_A_TRIAL)
    else:
        # Without time for a trial, there will be little for training. Within one source, a tie says nothing of a
        # shift, under which fine-tuning loses what pretraining knew (Kumar et al., 2022).
        stays_frozen = not board.is_clearly_better(winner.score, than=frozen)
    if stays_frozen:
        return frozen_stage.choose(board, screened).candidate, f"fine-tuning was not clearly better {figures}"
    standing = "leads" if tuned_error < frozen_error else "is close after a short trial"
    return tuning.planner.plan(winner), f"fine-tuning {standing} {figures}"


def _suffices(board: Scoreboard, frozen: Score, probe: Score) -> bool:
    frozen_error, probe_error = board.errors(frozen, probe)
    reachable = max(_ERROR_LEFT_BY_TUNING * probe_error, probe_error - _MOST_GAIN_FROM_TUNING)
    return frozen.accuracy >= frozen_stage.ENOUGH or frozen_error < reachable


def _nothing_to_load(board: Scoreboard) -> UserError:
    wanted = [] if board.config.frozen is False else [names[0] for names in candidates.FROZEN]
    if not board.config.frozen:
        wanted += dict.fromkeys(network.backbone for network in candidates.TUNABLE[:2])
    repositories = [name.removeprefix("hf:") if name.startswith("hf:") else f"timm/{name}" for name in wanted]
    commands = ", ".join(f"`hf download {repository}`" for repository in repositories)
    cause = next(iter(board.unloadable.values()), "")
    return UserError(
        f"None of the model search's backbones can be loaded: {cause} On a machine with a network, run {commands}, "
        "and copy its Hugging Face cache (HF_HOME) here. Or give a --backbone."
    )
