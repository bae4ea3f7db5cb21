"""The two sources of a run's batches: pixels when fine-tuning, and cached features when the backbone is frozen."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dgcli.algorithms.base import Batch
from dgcli.algorithms.draws import Draws
from dgcli.algorithms.learner import Learner
from dgcli.algorithms.sources import Sources
from dgcli.config.run_config import RunConfig
from dgcli.core.devices import one_core_per_call
from dgcli.core.seeds import seeded_rng
from dgcli.core.threads import in_threads
from dgcli.data.augment import upload
from dgcli.data.loader import CachedImageInputs, ImageInputs, Inputs, OwnAugmentation
from dgcli.data.sampling import DomainSampler, EpochSampler, Sampler, ShuffledSampler
from dgcli.dataset.splits import Splits, joined
from dgcli.distributed.group import Group
from dgcli.distributed.inputs import ShardedInputs
from dgcli.models.model import Model


class Batches(ABC):
    """The batch of each step, which depends only on the run's seed and the step's number.

    Attributes:
        size: The number of images in a batch, from all its sources.
        inputs: What validation and scoring load their samples from.
    """

    inputs: Inputs

    def __init__(self, config: RunConfig, model: Model, splits: Splits, learner: Learner, workers: int | None) -> None:
        self.config = config
        self.device = model.device
        self.learner = learner
        self.sampler = _make_sampler(config, learner.sources)
        self.size = config.images_per_domain * (config.groups_per_step or len(splits.train))
        self._training_rows = np.sort(joined(splits.train))
        self._target_rows = joined(splits.test) if config.sees_target else None
        self._has_second_view = any(needs.second_view for needs in config.needs.values())
        self._open(model, splits, workers)

    @staticmethod
    @abstractmethod
    def input_shape(model: Model) -> tuple[int, ...]:
        """Returns the shape of one sample in a batch's `x`."""

    @abstractmethod
    def _open(self, model: Model, splits: Splits, workers: int | None) -> None:
        """Fills the caches that the run reads, and sets `inputs`."""

    @abstractmethod
    def _load(self, rows: np.ndarray, step: int, purpose: str = "augment") -> Tensor:
        """Returns `x` for these positions in the dataset. The step and the purpose seed any augmentation."""

    @abstractmethod
    def share_with(self, group: Group) -> None:
        """Divides the work of loading among the group."""

    def threads(self) -> AbstractContextManager[object]:
        """Returns a context that sets how many CPU threads a step should use."""
        return nullcontext()

    def at(self, step: int) -> Batch:
        """Returns the batch of a step."""
        return self._assemble(step)

    def iterate(self, steps: range) -> Iterator[Batch]:
        return map(self.at, steps)

    def first_inputs(self, count: int) -> Iterator[Tensor]:
        """Yields the `x` of the run's first batches, from which a mean of weights gets batch norm's statistics."""
        return (batch.x for batch in self.iterate(range(min(count, self.config.steps))))

    def class_shares(self) -> np.ndarray:
        """Returns each class's expected share of a batch."""
        sources = self.learner.sources
        is_one_pool = self.config.groups_per_step and not self.config.compares_domains
        shares = []
        for pool in [np.concatenate(sources.pools)] if is_one_pool else sources.pools:
            counts = np.bincount(sources.labels[pool], minlength=len(sources.classes))
            weights = np.sign(counts) if self.config.hparams["class_balanced"] else counts
            shares.append(weights / weights.sum())
        return np.mean(shares, 0)

    def _assemble(self, step: int) -> Batch:
        seed = self.config.seed
        choice = self.sampler(step)
        indices = choice.indices
        for method in self.learner.methods:
            indices = method.choose(indices, Draws(seed, step, "choose"))
        indices = indices.flatten()
        labels = self.learner.sources.labels[indices]
        rows = self._training_rows[indices]
        return Batch(
            x=self._load(rows, step),
            y=upload(labels, self.device),
            labels=labels,
            indices=indices,
            domains=choice.domains,
            draws=Draws(seed, step),
            target=self._load_target(step),
            second_view=self._load(rows, step, "second view") if self._has_second_view else None,
        )

    def _load_target(self, step: int) -> Tensor | None:
        if self._target_rows is None:
            return None
        rows = seeded_rng(self.config.seed, "target", step).choice(self._target_rows, self.config.images_per_domain)
        return self._load(rows, step, "augment target")


class FeatureBatches(Batches):
    """Batches of a frozen backbone's cached features, which are never augmented."""

    @staticmethod
    def input_shape(model: Model) -> tuple[int, ...]:
        return (model.backbone_spec.features,)

    def _open(self, model: Model, splits: Splits, workers: int | None) -> None:
        assert model.extractor
        dataset = self.config.dataset
        rows = joined({"training": _rows_read_in_training(self.config, splits)}, splits.test)
        model.extractor.choose_runtimes(self.config.runtime, dataset)
        will_explain = bool(dataset.captions)
        self.inputs = model.extractor.features(dataset, model.preprocessing, rows, workers, keep_patches=will_explain)

    def _load(self, rows: np.ndarray, step: int, purpose: str = "augment") -> Tensor:
        return self.inputs.load(rows)

    def share_with(self, group: Group) -> None:
        assert group.size == 1, "a frozen run uses one device"

    def threads(self) -> AbstractContextManager[object]:
        # An adapter's steps are too small to share out: more threads only wait, and on a busy machine for long.
        return one_core_per_call()


class PixelBatches(Batches):
    """Batches of augmented images, from their files or from the image cache.

    Attributes:
        prefetch: Whether another thread loads the next batch. On a CPU, it would only take cores from training.
    """

    @staticmethod
    def input_shape(model: Model) -> tuple[int, ...]:
        return 3, model.preprocessing.size, model.preprocessing.size

    def _open(self, model: Model, splits: Splits, workers: int | None) -> None:
        dataset = self.config.dataset
        kind = self.config.image_cache
        from_files = ImageInputs(dataset.image_path, dataset.decoding, model.preprocessing, self.device, workers)
        self.training_images = self.evaluation_images = from_files
        if kind == "native":
            rows = _rows_read_in_training(self.config, splits)
            cached = CachedImageInputs(dataset, kind, rows, model.preprocessing, self.device, workers)
            self.training_images = self.evaluation_images = cached
        elif kind == "resized":  # for training only, so that scores stay those of the images that `predict` would see
            rows = joined(splits.train, splits.test if self.config.sees_target else {})
            self.training_images = CachedImageInputs(dataset, kind, rows, model.preprocessing, self.device, workers)
        for images in (self.training_images, self.evaluation_images):
            images.safe_augmentation = self.config.safe_augmentation
            images.augment = _augmentation(self.config)
        # The user's augmentation draws from the global generators, which a step uses too.
        self.prefetch = self.device.type == "cuda" and not self.config.augment_file
        self.share_with(Group())

    def share_with(self, group: Group) -> None:
        self._training = ShardedInputs(self.training_images, group)
        self.inputs = ShardedInputs(self.evaluation_images, group)

    def at(self, step: int) -> Batch:
        return self._exchange(self._assemble(step))

    def iterate(self, steps: range) -> Iterator[Batch]:
        if self.prefetch:
            return map(self._exchange, in_threads(self._assemble_in_thread, steps, 1))
        return map(self.at, steps)

    def _load(self, rows: np.ndarray, step: int, purpose: str = "augment") -> Tensor:
        is_augmented = self.config.hparams["data_augmentation"]
        rng = seeded_rng(self.config.seed, purpose, step) if is_augmented else None
        return self._training.load_shard(rows, rng)

    def _exchange(self, batch: Batch) -> Batch:
        if batch.target is not None:
            batch = replace(batch, target=self._training.exchange(batch.target, self.config.images_per_domain))
        if batch.second_view is not None:
            batch = replace(batch, second_view=self._training.exchange(batch.second_view, len(batch.y)))
        return replace(batch, x=self._training.exchange(batch.x, len(batch.y)))

    def _assemble_in_thread(self, step: int) -> Batch:
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # the current GPU is set per thread
            return self._assemble(step)


def _augmentation(config: RunConfig) -> list[str] | OwnAugmentation | None:
    if config.augment == "default":
        return None
    return config.augment_file or config.augment.split("+")


def _rows_read_in_training(config: RunConfig, splits: Splits) -> np.ndarray:
    tracked = (splits.test, splits.test_holdout) if config.request.track_target or config.sees_target else ()
    return joined(splits.train, splits.validation, *tracked)


def _make_sampler(config: RunConfig, sources: Sources) -> Sampler:
    pools = sources.pools
    balance_labels = sources.labels if config.hparams["class_balanced"] else None
    if config.has_second_pass:
        return ShuffledSampler(pools, config.images_per_domain, config.seed)
    if config.groups_per_step and not config.compares_domains:  # WILDS's loader that ignores the groups
        pools = [np.concatenate(pools)]
        if balance_labels is None:
            return EpochSampler(pools[0], config.images_per_domain, config.seed)
    return DomainSampler(
        pools,
        config.images_per_domain,
        config.seed,
        balance_labels=balance_labels,
        domains_per_step=config.groups_per_step,
    )
