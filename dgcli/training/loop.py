"""The training loop: update, evaluate, select, save."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from builders.base.errors import DgcliError
from builders.base.progress import progress, say
from dgcli.algorithms.base import Report
from dgcli.data.sampling import steps_per_epoch
from dgcli.data.seeds import generator, seed_hash
from dgcli.data.splits import joined
from dgcli.models.devices import seed_torch
from dgcli.models.tensors import Weights, snapshot
from dgcli.runs.folder import Run
from dgcli.runs.settings import Settings
from dgcli.training.checkpoint import Checkpoints, deferring_interrupts
from dgcli.training.job import Job
from dgcli.training.validation import Validator

_CHECK_EVERY = 50
_DECAY = 0.96


class Diverged(DgcliError):
    pass


@dataclass
class State:
    """The loop's own part of a checkpoint."""

    log: list[dict[str, Any]] = field(default_factory=list)
    losses: dict[str, list[float]] = field(default_factory=dict)
    """Since the last evaluation."""
    best: dict[str, Any] | None = None
    best_weights: Weights | None = None
    seconds: float = 0.0
    stopped: bool = False


def rate_factor(settings: Settings, step: int, epoch_steps: int) -> float:
    if step < settings.warmup_steps:
        return step / settings.warmup_steps
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps))) / 2
    return _DECAY ** (step // epoch_steps) if settings.schedule == "decay" else 1.0


class Loop:
    def __init__(self, job: Job, run: Run) -> None:
        self.job, self.run, self.learner, self.settings = job, run, job.learner, job.recipe.settings
        self.validator = Validator(job.dataset, job.inputs)
        self.checkpoints = Checkpoints(run.checkpoint_file)
        self.state = State()
        self._reports: list[Report] = []
        self._clock = time.monotonic()
        batch = job.recipe.per_domain * (job.recipe.domains_per_step or len(job.splits.train))
        self._epoch_steps = steps_per_epoch(len(joined(job.splits.train)), batch)

    def fit(self, on_progress: Callable[[int, int], None] | None = None) -> dict[str, Any]:
        """Train to the end, and leave the selected weights in the network. Returns their validation figures."""
        self._resume()
        steps, first = self.settings.steps, self.learner.updates
        self._clock = time.monotonic()
        with deferring_interrupts() as interrupted, progress("Training", steps, first) as meter:
            for batch in self.job.batches(range(first, first if self.state.stopped else steps)):
                step = self.learner.updates
                seed_torch(seed_hash(self.job.recipe.seed, step), self.job.device)
                self.learner.optimisation.scale_rates(rate_factor(self.settings, step, self._epoch_steps))
                self._reports.append(self.learner.update(batch))
                if len(self._reports) == _CHECK_EVERY:
                    self._collect_losses()
                if self._evaluates_after(step):
                    meter.note = f"validation {100 * self._evaluate(step):.1f}%"
                if self.checkpoints.due or interrupted.is_set():
                    self._save()
                if interrupted.is_set():
                    say(f"Stopped and saved after step {step}. The same command goes on from there.")
                    raise KeyboardInterrupt
                meter.advance()
                if on_progress:
                    on_progress(step + 1, steps)
                if self.state.stopped:
                    break
        return self._select()

    def _evaluates_after(self, step: int) -> bool:
        average = self.learner.average
        every = (average and average.evaluate_every) or self.settings.eval_every
        return (step + bool(self.settings.epochs)) % every == 0 or step == self.settings.steps - 1

    def _collect_losses(self) -> None:
        """The only place where training waits for the device."""
        series = defaultdict(list)
        for report in self._reports:
            for name, value in report.items():
                series[name].append(value.float())
        self._reports = []
        for name, tensors in series.items():
            values = torch.stack(tensors).tolist()
            self._check_finite(f"The loss {name!r}", values)
            self.state.losses.setdefault(name, []).extend(values)

    def _check_finite(self, what: str, values: list[float]) -> None:
        if bad := [value for value in values if not math.isfinite(value)]:
            raise Diverged(
                f"{what} became {bad[0]} by step {self.learner.updates - 1}. Lower lr (now "
                f"{self.job.recipe.hparams['lr']:g}) or the method's weight, or try --set precision=float32."
            )

    def _evaluate(self, step: int) -> float:
        self._collect_losses()
        job, state, average = self.job, self.state, self.learner.average
        network = average.evaluated if average else job.network
        augmented = self.settings.augment_validation and job.recipe.hparams["data_augmentation"]
        plain = not augmented or (average and average.plain_validation)
        rng = None if plain else generator(job.recipe.seed, "validation", step)
        entry = {"step": step, **self.validator.validate(network, job.splits.validation, rng)}
        self._check_finite("The validation loss", [entry["validation_loss"]])
        entry["losses"] = {name: math.fsum(values) / len(values) for name, values in sorted(state.losses.items())}
        if job.recipe.request.track_target:
            entry["test"] = self.validator.accuracies(network, job.splits.test)
            entry["test_holdout"] = self.validator.accuracies(network, job.splits.test_holdout)
        entry["seconds"] = self.elapsed()
        state.losses = {}
        state.log.append(entry)
        self.run.append_log(entry)
        if state.best is None or entry["validation_score"] > state.best["validation_score"]:
            state.best, state.best_weights = entry, snapshot(network.state_dict())
        state.stopped = bool(average and average.after_evaluation(entry["validation_loss"]))
        return entry["validation_score"]

    def _select(self) -> dict[str, Any]:
        average, state = self.learner.average, self.state
        seed_torch(self.job.recipe.seed, self.job.device)
        if average and average.conclude(self.job.training_images):
            return {
                "step": state.log[-1]["step"],
                **self.validator.validate(self.job.network, self.job.splits.validation),
            }
        assert state.best and state.best_weights, "the last step is always evaluated"
        self.job.network.load_state_dict(state.best_weights)
        return state.best

    def elapsed(self) -> float:
        now = time.monotonic()
        self.state.seconds, self._clock = self.state.seconds + now - self._clock, now
        return round(self.state.seconds, 3)

    def _save(self) -> None:
        self._collect_losses()
        self.elapsed()
        self.checkpoints.save(
            {"seed": self.job.recipe.seed, "loop": vars(self.state), "learner": self.learner.state_dict()}
        )

    def _resume(self) -> None:
        if saved := self.checkpoints.load():
            try:
                if saved["seed"] != self.job.recipe.seed:
                    raise ValueError("it belongs to another run")
                self.learner.load_state_dict(saved["learner"])
                self.state = State(**saved["loop"])
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise self.checkpoints.damaged(str(error)[:200]) from None
            say(f"Resuming from step {self.learner.updates}")
        # Lines written after the checkpoint are about to be written again.
        self.run.write_log(self.state.log)
