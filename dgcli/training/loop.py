"""The training loop: update, evaluate, select, save."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ConfigDict

from dgcli.algorithms.base import Batch, LoggedValues
from dgcli.config import no_effect
from dgcli.config.settings import Settings
from dgcli.core.devices import seed_torch
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import say
from dgcli.core.seeds import seed_hash, seeded_rng
from dgcli.data.sampling import steps_per_epoch
from dgcli.dataset.splits import joined
from dgcli.models.tensors import Weights, snapshot
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import LogLine
from dgcli.training.checkpoint import Checkpoints, deferring_interrupts
from dgcli.training.listeners import Listener
from dgcli.training.results import Selection
from dgcli.training.setup import TrainingSetup
from dgcli.training.validation import Validator

T = TypeVar("T")

_CHECK_EVERY = 50
_DECAY = 0.96


class Diverged(DgcliError):
    seconds = 0.0


class UnfitBatch(UserError):
    pass


class State(BaseModel):
    """The loop's own part of a checkpoint."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    log: list[LogLine] = []
    losses: dict[str, list[float]] = {}
    """Since the last evaluation."""
    best: LogLine | None = None
    best_weights: Weights | None = None
    seconds: float = 0.0
    stopped: bool = False

    def as_checkpoint(self) -> dict[str, Any]:
        log = [line.model_dump(exclude_unset=True) for line in self.log]
        return {**dict(self), "log": log, "best": self.best and self.best.model_dump(exclude_unset=True)}


def learning_rate_factor(settings: Settings, step: int, epoch_steps: int) -> float:
    if step < settings.warmup_steps:
        return step / settings.warmup_steps
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps))) / 2
    return _DECAY ** (step // epoch_steps) if settings.schedule == "decay" else 1.0


class Loop:
    def __init__(self, setup: TrainingSetup, run: RunFolder, listeners: Sequence[Listener]) -> None:
        self.listeners = listeners
        self.setup, self.learner, self.settings = setup, setup.learner, setup.recipe.settings
        self.validator = Validator(setup.dataset, setup.inputs)
        self.checkpoints = Checkpoints(run.checkpoint_file)
        self.state, self.steps = State(), self.settings.steps
        self._reports: list[LoggedValues] = []
        self._clock = time.monotonic()
        self._epoch_steps = steps_per_epoch(len(joined(setup.splits.train)), setup.batch_size)

    def fit(self) -> Selection:
        """Train to the end, and leave the selected weights in the network."""
        self._resume()
        steps, first = self.steps, self.learner.updates
        self._clock = time.monotonic()
        with deferring_interrupts() as interrupted, ExitStack() as stack:
            for listener in self.listeners:
                listener.on_start(first, steps, self.state.log)
                stack.callback(listener.on_end)
            for batch in self.setup.batches(range(first, first if self.state.stopped else steps)):
                step = self.learner.updates
                self._update(step, batch)
                if self._evaluates_after(step):
                    self._evaluate(step)
                due, stopping = self._agreed(self.checkpoints.due and self._writes, interrupted.is_set())
                if due:
                    self._save()
                if stopping:
                    break
                for listener in self.listeners:
                    listener.on_step(step + 1, steps)
                if self.state.stopped:
                    break
            self._save()  # after the last step too, since scoring the target can take long
        if self._agreed(interrupted.is_set())[0]:
            say(f"Stopped and saved after step {self.learner.updates - 1}. The same command resumes from there.")
            raise KeyboardInterrupt
        return self._select()

    @property
    def _writes(self) -> bool:
        return self.setup.group is None or self.setup.group.leads

    def _agreed(self, *flags: bool) -> Sequence[int]:
        """Each is true for all processes if it is for any, so that they stop and save after the same step."""
        return self.setup.group.largest(*flags) if self.setup.group else flags

    def _from_leader(self, value: T) -> T:
        return self.setup.group.from_leader(value) if self.setup.group else value

    def _update(self, step: int, batch: Batch) -> None:
        seed_torch(seed_hash(self.setup.recipe.seed, step), self.setup.device)
        factor, average = learning_rate_factor(self.settings, step, self._epoch_steps), self.learner.average
        self.learner.optimization.scale_learning_rates(factor * getattr(average, "learning_rate_factor", 1))
        try:
            self._reports.append(self.learner.update(batch))
        except ValueError as error:
            if step or "more than 1 value per channel" not in str(error):
                raise
            raise UnfitBatch(
                f"{self.setup.recipe.label} would give batch norm a single value, which has no variance. "
                "Raise --batch-size or --image-size."
            ) from None
        if len(self._reports) == _CHECK_EVERY:
            self._collect_losses()

    def _evaluates_after(self, step: int) -> bool:
        average = self.learner.average
        every = (average and average.evaluate_every) or self.settings.eval_every
        return (step + bool(self.settings.epochs)) % every == 0 or step == self.settings.steps - 1

    def _collect_losses(self) -> None:
        """The only place where training waits for the device."""
        first = self.learner.updates - len(self._reports)
        series: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
        for step, report in enumerate(self._reports, first):
            for name, value in report.items():
                series[name][step] = value.float().reshape(())
        self._reports, bad = [], []
        losses: dict[int, dict[str, float]] = defaultdict(dict)
        for name, by_step in series.items():
            values = torch.stack(list(by_step.values())).tolist()
            bad += [(s, name == "loss", name, v) for s, v in zip(by_step, values, strict=True) if not math.isfinite(v)]
            self.state.losses.setdefault(name, []).extend(values)
            for step, value in zip(by_step, values, strict=True):
                losses[step][name] = value
        for listener in self.listeners:
            listener.on_losses(dict(sorted(losses.items())))
        if bad:  # the first to go, and a term before the sum that it spoils
            step, _, name, value = min(bad, key=lambda entry: entry[:2])
            raise self._diverged(f"The loss {name!r}", value, step)

    def _diverged(self, what: str, value: float, step: int) -> Diverged:
        remedy = f"Lower lr (now {self.setup.recipe.hparams['lr']:g}) or the method's weight"
        if step == 0 and what != "The validation loss":
            remedy = "That is before any update, so check how the term is computed and its hyper-parameters"
        half = ", or try --set precision=float32" if self.setup.network.precision != "float32" else ""
        error = Diverged(f"{what} became {value} at step {step}. {remedy}{half}.")
        error.seconds = self.elapsed()
        return error

    def _evaluate(self, step: int) -> None:
        self._collect_losses()
        setup, state, average = self.setup, self.state, self.learner.average
        network = average.evaluated if average else setup.network
        augmented = self.settings.augment_validation and setup.recipe.hparams["data_augmentation"]
        plain = not augmented or (average and average.plain_validation)
        rng = None if plain else seeded_rng(setup.recipe.seed, "validation", step)
        validation = self._from_leader(self.validator.validate(network, setup.splits.validation, rng))
        if not math.isfinite(validation.validation_loss):
            raise self._diverged("The validation loss", validation.validation_loss, step)
        losses = {name: math.fsum(values) / len(values) for name, values in sorted(state.losses.items())}
        targets = {"test": setup.splits.test, "test_holdout": setup.splits.test_holdout}
        tracked: dict[str, Any] = {
            k: self.validator.accuracies(network, v) for k, v in targets.items() if setup.recipe.request.track_target
        }
        line = LogLine(step=step, **dict(validation), losses=losses, **tracked, seconds=self.elapsed())
        state.losses = {}
        state.log.append(line)
        for listener in self.listeners:
            listener.on_evaluation(line)
        if state.best is None or line.validation_score > state.best.validation_score:
            state.best, state.best_weights = line, snapshot(network.state_dict())
        state.stopped = bool(average and average.after_evaluation(line.validation_loss))

    def _select(self) -> Selection:
        setup, average, state = self.setup, self.learner.average, self.state
        seed_torch(setup.recipe.seed, setup.device)
        averaged = bool(average and average.conclude(setup.training_images))
        if averaged:
            step, validation = state.log[-1].step, self.validator.validate(setup.network, setup.splits.validation)
        else:
            assert state.best and state.best_weights, "the last step is always evaluated"
            setup.network.load_state_dict(state.best_weights)
            step, validation = state.best.step, state.best
        warnings = no_effect.after_selection(setup.recipe, step)
        return Selection(step, validation, averaged, [*warnings, *self.learner.warnings()])

    def elapsed(self) -> float:
        now = time.monotonic()
        self.state.seconds, self._clock = self.state.seconds + now - self._clock, now
        return round(self.state.seconds, 3)

    def _save(self) -> None:
        self._collect_losses()
        self.elapsed()
        if self._writes:
            loop, learner = self.state.as_checkpoint(), self.learner.state_dict()
            self.checkpoints.save({"seed": self.setup.recipe.seed, "loop": loop, "learner": learner})

    def _resume(self) -> None:
        if saved := self._from_leader(self.checkpoints.load() if self._writes else None):
            try:
                if saved["seed"] != self.setup.recipe.seed:
                    raise ValueError("it belongs to another run")
                self.learner.load_state_dict(saved["learner"])
                self.state = State(**saved["loop"])
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise self.checkpoints.damaged(str(error)[:200]) from None
            say(f"Resuming from step {self.learner.updates}")
