"""`Trainer`: builds the model of a run, and trains it."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch

from dgcli.algorithms.base import Batch
from dgcli.algorithms.learner import Learner
from dgcli.algorithms.sources import Sources
from dgcli.config import no_effect
from dgcli.config.run_config import RunConfig
from dgcli.core.devices import seed_torch
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.sample_sizes import HEAD_IMAGES
from dgcli.core.seeds import seed_hash, seeded_rng
from dgcli.data.augment import upload
from dgcli.data.sampling import steps_per_epoch
from dgcli.dataset.splits import Splits, joined
from dgcli.distributed import micro_batches
from dgcli.distributed.group import Group, LostRank
from dgcli.models.network import Network
from dgcli.models.tensors import digest_weights, snapshot
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import LogLine, ModelSearch, Validation
from dgcli.training import initial_model
from dgcli.training.batches import Batches, FeatureBatches, PixelBatches
from dgcli.training.checkpoint import Checkpoints, TrainingState, deferring_interrupts
from dgcli.training.listeners import Listener
from dgcli.training.losses import LossBuffer, check_losses, check_validation_loss
from dgcli.training.schedule import learning_rate_factor
from dgcli.training.splitting import find_near_copies, split_dataset
from dgcli.training.validation import Validator

_HEAD_IMAGES_PER_CLASS = 8
_SECOND_PASS_WARNING = (
    "The second pass trained on the validation images. The validation accuracy is the first pass's, and confidences "
    "and abstentions, which are fitted on those images, will be too sure."
)


class BatchTooSmall(UserError):
    """Batch norm would get a single value, so the run cannot take its first step."""


@dataclass(frozen=True)
class Selection:
    """The model that a run ends with: its step, and its scores on the validation images."""

    step: int | None
    validation: Validation
    final_average: bool = False
    """Whether it is a mean of weights or views that no line of the log describes."""
    warnings: Sequence[str] = ()


class Trainer:
    """Builds the model, batches and learner of a run. `fit` then steps, validates, saves, and selects the weights.

    The `Learner` holds the methods and the optimizer, and turns one batch into one update.

    Args:
        config: It holds the model search's recipe already, if there is one: see `planning`.
        workers: The number of threads that load images.
        search: What the model search chose, which includes a frozen run's backbone and head.
        near_copies: Those that the run was split by, if they are known.
        splits: The images to use, in place of the config's own.
    """

    def __init__(
        self,
        config: RunConfig,
        device: torch.device,
        *,
        workers: int | None = None,
        search: ModelSearch | None = None,
        near_copies: np.ndarray | None = None,
        splits: Splits | None = None,
    ) -> None:
        self.config = config
        self.device = device
        self.workers = workers
        self.group = Group()
        self.is_in_second_pass = False
        self.near_copies = find_near_copies(config) if near_copies is None else near_copies
        self.search = search
        self.warnings = list(search.warnings) if search else []
        self._build(splits or split_dataset(config, self.near_copies))

    def _build(self, splits: Splits) -> None:
        """Makes all that starts afresh. The inputs come last, so that a refusal comes before their slow caching."""
        config = self.config
        self.splits = splits
        self.model = initial_model.build(config, self.search, self.device)
        network = self.model.network
        self.head_digest = digest_weights(network.classifier.state_dict())

        batch_source: type[Batches] = FeatureBatches if config.frozen else PixelBatches
        sources = Sources.of(config.dataset, list(splits.train.values()), batch_source.input_shape(self.model))
        initial_model.seed_new_layers(config, "methods", self.device)
        self.learner = Learner(
            network,
            config.methods,
            config.hparams,
            sources,
            config.optimizer,
            total_steps=config.steps,
            lr_factors=initial_model.layer_lr_factors(network, config.layer_decay),
            clip_norm=config.clip_norm,
        )
        self.batches = batch_source(config, self.model, splits, self.learner, self.workers)

        initial_model.fit_to_features(self.model, config, self.search, self.batches.inputs, joined(splits.train))
        l2_sp = self.search.chosen.l2_sp if self.search else config.l2_sp
        if l2_sp:
            parameters = [*network.featurizer.parameters(), *network.classifier.parameters()]
            self.learner.optimization.add_l2_sp(parameters, l2_sp)
        if config.linear_probe:
            images = max(HEAD_IMAGES, _HEAD_IMAGES_PER_CLASS * len(config.dataset.classes))
            steps = range(min(math.ceil(images / self.batches.size), config.steps))
            initial_model.probe_head(network, self.batches.iterate(steps), config.is_balanced)
        if config.is_balanced:
            network.log_prior = _log_prior(self.batches.class_shares(), self.device)
        self._initial_weights = [tensor.detach().clone() for tensor in network.float_tensors() if config.wise_ft]
        self.state = TrainingState()
        self._losses = LossBuffer()
        self._listeners: Sequence[Listener] = ()
        self._epoch_steps = steps_per_epoch(len(joined(splits.train)), self.batches.size)
        self._clock = time.monotonic()

    @property
    def validator(self) -> Validator:
        return Validator(self.config.dataset, self.batches.inputs, balanced=self.config.is_balanced)

    def fit(
        self, run: RunFolder | None = None, logs: Sequence[Listener] = (), progress: Sequence[Listener] = ()
    ) -> Selection:
        """Trains to the last step, and leaves the selected weights in the model.

        Args:
            run: Where checkpoints are saved, and resumed from. None keeps none.
            logs: Listeners that record the run.
            progress: Listeners that show progress. They follow a second pass too.

        Raises:
            Diverged: If a loss is not finite.
            KeyboardInterrupt: After saving a checkpoint, if the process is asked to stop.
        """
        with self.batches.threads():
            self._run_steps(self.config.steps, Checkpoints(run.checkpoint_file) if run else None, [*logs, *progress])
            selection = self._select()
            if self.config.has_second_pass:
                checkpoints = Checkpoints(run.second_checkpoint_file) if run else None
                selection = self._train_again(selection, checkpoints, progress)
        return selection

    def _run_steps(self, steps: int, checkpoints: Checkpoints | None, listeners: Sequence[Listener]) -> None:
        """The training loop: step, validate, save."""
        self._listeners = listeners
        self._resume(checkpoints)
        first_step = self.learner.global_step
        remaining = range(0) if self.state.stopped else range(first_step, steps)
        self._clock = time.monotonic()
        with deferring_interrupts() as interrupted, ExitStack() as stack:
            for listener in listeners:
                listener.on_start(first_step, steps, self.state.log)
                stack.callback(listener.on_end)
            for step, batch in zip(remaining, self.batches.iterate(remaining), strict=True):
                self.step(step, batch)
                if self._validates_after(step):
                    self.validate(step)
                # On several devices, all must save and stop after the same step.
                saves, stops = self.group.maximum(bool(checkpoints and checkpoints.due), interrupted.is_set())
                if saves:
                    self._save(checkpoints)
                if stops:
                    break
                for listener in listeners:
                    listener.on_step(step + 1, steps)
                if self.state.stopped:
                    break
            self._save(checkpoints)  # after the last step too, since scoring the target can take long
        (was_interrupted,) = self.group.maximum(interrupted.is_set())
        if was_interrupted:
            say(f"Stopped and saved after step {self.learner.global_step - 1}. The same command resumes from there.")
            raise KeyboardInterrupt

    def step(self, step: int, batch: Batch) -> None:
        """Sets the step's seed and learning rate, and has the learner update the network."""
        learner = self.learner
        seed_torch(seed_hash(self.config.seed, step), self.device)
        factor = learning_rate_factor(self.config, step, self._epoch_steps)
        learner.optimization.scale_learning_rates(factor * getattr(learner.average, "learning_rate_factor", 1))
        try:
            losses = learner.update(batch)
        except ValueError as error:
            if step > 0 or "more than 1 value per channel" not in str(error):
                raise
            raise BatchTooSmall(
                f"{self.config.label} would give batch norm a single value, which has no variance. "
                "Raise --batch-size or --image-size."
            ) from None
        self._losses.add(step, losses)
        if self._losses.is_full:
            self._read_losses()

    def validate(self, step: int) -> None:
        """Scores the network on the validation images, logs that, and keeps its weights if they are the best yet."""
        self._read_losses()
        with self.learner.evaluating() as network:
            self._validate(network, step)

    def _validate(self, network: Network, step: int) -> None:
        config = self.config
        state = self.state
        average = self.learner.average
        validator = self.validator

        is_augmented = config.augment_validation and config.hparams["data_augmentation"]
        if average and average.plain_validation:
            is_augmented = False
        rng = seeded_rng(config.seed, "validation", step) if is_augmented else None
        validation = self.group.broadcast(validator.validate(network, self.splits.validation, rng))
        check_validation_loss(validation.validation_loss, step, config)

        fields = dict(validation)
        if config.request.track_target:
            fields["test"] = validator.accuracies(network, self.splits.test)
            fields["test_holdout"] = validator.accuracies(network, self.splits.test_holdout)
        mean_losses = {name: math.fsum(values) / len(values) for name, values in sorted(state.losses.items())}
        line = LogLine(step=step, losses=mean_losses, seconds=self.elapsed(), **fields)
        state.losses = {}
        state.log.append(line)
        for listener in self._listeners:
            listener.on_evaluation(line)
        least = max(earlier.validation_score for earlier in state.log) - config.selection_margin
        is_close = config.selection_margin and line.validation_score >= least
        if state.best is None or is_close or line.validation_score > state.best.validation_score:
            state.best = line
            state.best_weights = snapshot(network.state_dict())
        state.stopped = bool(average and average.after_evaluation(line.validation_loss))

    def _validates_after(self, step: int) -> bool:
        if self.is_in_second_pass:  # no image is left to validate on
            return False
        average = self.learner.average
        every = average.evaluate_every if average and average.evaluate_every else self.config.eval_every
        # DomainBed validates after steps 0, 300, 600 and so on, and WILDS after the last step of each epoch.
        position = step + 1 if self.config.epochs else step
        return position % every == 0 or step == self.config.steps - 1

    def _select(self) -> Selection:
        """Puts the final weights into the network: a method's average, or else those that validated best."""
        state = self.state
        network = self.model.network
        average = self.learner.average
        seed_torch(self.config.seed, self.device)
        is_average = bool(average and average.finalize(self.batches.first_inputs))
        assert state.best and state.best_weights, "the last step is always validated"
        if not is_average:
            network.load_state_dict(state.best_weights)
        step = state.log[-1].step if is_average else state.best.step
        self.average_weights_and_views(self.config.wise_ft, self.config.views)
        if self.config.wise_ft or self.config.views > 1:
            is_average = True
        validation = self.validator.validate(network, self.splits.validation) if is_average else state.best
        warnings = [*no_effect.after_selection(self.config, step), *self.learner.warnings()]
        return Selection(step, validation, is_average, warnings)

    @torch.no_grad()
    def average_weights_and_views(self, wise_ft: float, views: int) -> None:
        """Mixes that share of the initial weights into the network (Wortsman et al., 2022), and sets its views."""
        network = self.model.network
        if wise_ft:
            torch._foreach_lerp_(network.float_tensors(), self._initial_weights, wise_ft)
        network.architecture = replace(network.architecture, views=views)

    def _train_again(
        self, first: Selection, checkpoints: Checkpoints | None, listeners: Sequence[Listener]
    ) -> Selection:
        """ERM++'s second pass: from the start, with the validation images too, on the first pass's schedule."""
        first_learner = self.learner
        first_splits = self.splits
        steps = first_learner.global_step
        seconds = self.elapsed()
        say(f"Second pass: {steps} steps from the start, on the training and validation images")
        self.is_in_second_pass = True
        self._build(with_validation_images(first_splits))
        self.splits = first_splits
        self.state.seconds = seconds
        self.distribute(self.group, first_learner.sharding.micro_batch_size)
        average = self.learner.average
        assert average and first_learner.average
        average.replay(first_learner.average)
        self._run_steps(steps, checkpoints, listeners)
        self.model.network.load_state_dict(average.evaluated.state_dict())
        self.average_weights_and_views(self.config.wise_ft, self.config.views)
        return Selection(steps - 1, first.validation, True, [*self.learner.warnings(), _SECOND_PASS_WARNING])

    def _read_losses(self) -> None:
        """Fetches the buffered losses from the device, logs them, and checks that they are finite."""
        losses = self._losses.drain()
        for values in losses.values():
            for name, value in values.items():
                self.state.losses.setdefault(name, []).append(value)
        for listener in self._listeners:
            listener.on_losses(losses)
        check_losses(losses, self.config)

    def _save(self, checkpoints: Checkpoints | None) -> None:
        self._read_losses()
        self.elapsed()
        if checkpoints:
            checkpoints.save(
                {"seed": self.config.seed, "loop": self.state.to_dict(), "learner": self.learner.state_dict()}
            )

    def _resume(self, checkpoints: Checkpoints | None) -> None:
        saved = self.group.broadcast(checkpoints.load() if checkpoints else None)
        if saved is None:
            return
        try:
            if saved["seed"] != self.config.seed:
                raise ValueError("it belongs to another run")
            self.learner.load_state_dict(saved["learner"])
            self.state = TrainingState(**saved["loop"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise (checkpoints.damaged(str(error)) if checkpoints else LostRank(str(error))) from None
        say(f"Resuming from step {self.learner.global_step}")

    def elapsed(self) -> float:
        """Returns the seconds spent in training, over all the sittings of the run."""
        now = time.monotonic()
        self.state.seconds += now - self._clock
        self._clock = now
        return round(self.state.seconds, 3)

    def distribute(self, group: Group, micro_batch_size: int | None = None) -> None:
        """Shares each batch among the group, and splits it to fit this device. A size overrules the config's."""
        size = self.config.micro_batch_size if micro_batch_size is None else micro_batch_size
        self.group = group
        self.batches.share_with(group)
        if self.config.linear_probe and group.size > 1:  # each rank has fitted it, and rounding may differ
            group.copy_from_main([weight.detach() for weight in self.model.network.classifier.parameters()])
        warnings = micro_batches.shard_batches(self.learner, group, self.config, self.batches.size, size)
        self.warnings = [*warnings, *self.warnings]

    def leave_group(self) -> None:
        """Lets this process go on alone, as it does to score the model."""
        self.group = self.learner.sharding.group = Group()
        self.batches.share_with(self.group)

    def advising_on_memory(self) -> AbstractContextManager[None]:
        """Returns a context in which running out of memory raises an error that says what would fit."""
        return micro_batches.advising_on_memory(self.learner, self.config, self.batches.size)


def _log_prior(shares: np.ndarray, device: torch.device) -> torch.Tensor | None:
    """Returns what offsets the imbalance that sampling leaves, as when a source lacks a class, or else None."""
    present = shares > 0
    relative = np.where(present, shares * present.sum(), 1)
    return None if np.allclose(relative, 1) else upload(np.log(relative), device, torch.float32)


def with_validation_images(splits: Splits) -> Splits:
    """Returns the splits with each source's validation images among its training images too."""
    train = {name: np.append(rows, splits.validation.get(name, rows[:0])) for name, rows in splits.train.items()}
    return replace(splits, train=train)
