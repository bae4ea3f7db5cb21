"""From a config to its trainer: the model search chooses what the config leaves open, or a run that has begun says."""

from dataclasses import replace

import torch
from torch import Tensor

from dgcli.auto.planner import Averaging
from dgcli.auto.search import search_models
from dgcli.config.resolve import resolve
from dgcli.config.run_config import RunConfig
from dgcli.core.progress import progress
from dgcli.dataset.splits import Splits, joined
from dgcli.distributed.group import Group
from dgcli.inference.outputs import all_outputs
from dgcli.models.tensors import snapshot
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import Candidate
from dgcli.training.losses import Diverged
from dgcli.training.splitting import find_near_copies, split_dataset
from dgcli.training.trainer import Trainer


def planned_trainer(
    config: RunConfig,
    device: torch.device,
    workers: int | None,
    begun: RunFolder | None,
    micro_batch_size: int | None = None,
) -> Trainer:
    """Returns the trainer of a new run or, with `begun`, of one that keeps the plan and the splits that it stored."""
    near_copies = begun.near_copies() if begun else None
    if near_copies is None:
        near_copies = find_near_copies(config)
    splits = split_dataset(config, near_copies)
    search = begun.record.model_search if begun else None
    if begun and search:
        stored = begun.record.settings | begun.record.hparams
        config = config.with_values({name: stored[name] for name in begun.record.replaced})
    elif config.model_search:

        def run_trial(trial: RunConfig, its_splits: Splits, averagings: list[Averaging]) -> list[Tensor] | None:
            trainer = Trainer(trial, device, workers=workers, near_copies=near_copies, splits=its_splits)
            trainer.distribute(Group(), micro_batch_size)
            return _trial_logits(trainer, averagings)

        search = search_models(config, splits, device, workers, run_trial)
        config = _with_recipe(config, search.chosen)
    return Trainer(config, device, workers=workers, search=search, near_copies=near_copies, splits=splits)


def _with_recipe(config: RunConfig, chosen: Candidate) -> RunConfig:
    """Returns the config with what the model search chose.

    A recipe takes the preset's place, so a random draw, a method's own defaults and the flags still apply.
    """
    if chosen.kind == "frozen":
        return replace(config, frozen=True)
    of_methods = {name for method in config.methods for name in method.defaults}
    recipe = {name: value for name, value in chosen.settings.items() if name not in of_methods}
    if any(method.transductive for method in config.methods):
        recipe.pop("views", None)
    # These may be those of a sweep's row, and not the preset's.
    recipe |= {name: getattr(config, name) for name in ("selection_metric", "split", "holdout_fraction")}
    tuned = resolve(
        config.request, config.dataset, preset=config.preset, precision=config.precision, preset_changes=recipe
    )
    return config.with_values(tuned.values)  # which keeps the overrides that identify the run


def _trial_logits(trainer: Trainer, averagings: list[Averaging]) -> list[Tensor] | None:
    """Trains to the last step, without validating, and returns the validation logits under each averaging."""
    steps = range(trainer.config.steps)
    try:
        with trainer.advising_on_memory(), progress("Trial", len(steps)) as meter:
            for step, batch in zip(steps, trainer.batches.iterate(steps), strict=True):
                trainer.step(step, batch)
                meter.advance()
    except Diverged:
        return None
    network = trainer.model.network
    tuned = snapshot(network.state_dict())
    all_logits = []
    for wise_ft, views in averagings:
        network.load_state_dict(tuned)
        trainer.average_weights_and_views(wise_ft, views)
        _, logits = all_outputs(network, trainer.batches.inputs, joined(trainer.splits.validation), None)
        all_logits.append(logits)
    return all_logits if all(logits.isfinite().all() for logits in all_logits) else None
