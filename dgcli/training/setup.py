"""Everything that one run trains with: its data, network and learner."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dgcli.algorithms.base import Batch
from dgcli.algorithms.draws import Draws
from dgcli.algorithms.learner import Learner
from dgcli.algorithms.sources import Sources
from dgcli.config.recipe import Recipe
from dgcli.core.devices import seed_torch
from dgcli.core.errors import UserError
from dgcli.core.group import Group
from dgcli.core.log import say
from dgcli.core.seeds import seed_hash, seeded_rng
from dgcli.core.threads import in_threads
from dgcli.data.augment import upload
from dgcli.data.loader import CachedImageInputs, ImageInputs, Inputs
from dgcli.data.sampling import DomainSampler, EpochSampler, Sampler, ShuffledSampler
from dgcli.data.transforms import Preprocessing
from dgcli.dataset.division import make_splits
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits, joined
from dgcli.models.backbone_names import backbone_parts
from dgcli.models.backbones import load_backbone
from dgcli.models.backbones.base import Backbone, BackboneSpec
from dgcli.models.class_names import ZERO_SHOT_SCALE, name_directions
from dgcli.models.frozen import FrozenBackbone
from dgcli.models.network import Adapter, Architecture, Network
from dgcli.models.saved import ModelSpec, make_featurizer
from dgcli.models.tensors import digest_weights
from dgcli.runs.records import Pilot
from dgcli.training.linear_head import starting_head
from dgcli.training.pieces import divide_batches
from dgcli.training.pilot import describe, run_pilot
from dgcli.training.shared_inputs import SharedInputs

_STANDARDIZING_SAMPLE = 20_000


class TrainingSetup:
    """Whatever can be refused is built before whatever takes long."""

    def __init__(
        self,
        recipe: Recipe,
        dataset: Dataset,
        device: torch.device,
        workers: int | None = None,
        pilot: Pilot | None = None,
        splits: Splits | None = None,
    ) -> None:
        """`pilot` is that of a run that resumes."""
        self.recipe, self.dataset, self.device, self.workers = recipe, dataset, device, workers
        settings = recipe.settings
        self.splits = splits or make_splits(
            dataset, recipe.sources, recipe.targets, recipe.request.trial, settings.holdout_fraction
        )
        if (recipe.domains_per_step or 0) > len(pools := list(self.splits.train.values())):
            raise UserError(f"{dataset.name} has {len(pools)} training groups. Lower groups_per_batch to that.")
        self.pilot = pilot or (run_pilot(dataset, self.splits, settings, device, workers) if settings.pilot else None)
        if self.pilot and not pilot:
            say(describe(self.pilot))
        self.frozen: FrozenBackbone | None = None
        self.group: Group | None = None
        self.warnings: list[str] = []
        self.network, self.spec = self._make_network()
        self.head_digest = digest_weights(self.network.classifier.state_dict())
        shape = (self.spec.backbone.features,) if self.frozen else (3, settings.image_size, settings.image_size)
        self.sources, self._dataset_rows = Sources.of(dataset, pools, shape), np.sort(joined(self.splits.train))
        self.sampler = self._make_sampler()
        self._seed_new_layers("methods")
        self.learner = Learner(self.network, recipe.methods, recipe.hparams, self.sources, settings.optimizer)
        self.training_inputs, self.inputs = self._open_inputs()
        self._start_from_features()
        if strength := self.pilot.chosen.l2_sp if self.pilot else settings.l2_sp:
            self.learner.optimization.hold(
                [*self.network.featurizer.parameters(), *self.network.classifier.parameters()], strength
            )

    @property
    def batch_size(self) -> int:
        return self.recipe.per_domain * (self.recipe.domains_per_step or len(self.splits.train))

    def divide(self, group: Group | None, piece_size: int | None = None) -> None:
        """Share each batch among the group, and cut it to this device's memory. `piece_size` overrules the recipe's."""
        self.group, self._own_inputs = group, (self.training_inputs, self.inputs)
        self.warnings = divide_batches(self.recipe, self.learner, self.batch_size, group, piece_size)
        if group:
            self.training_inputs, self.inputs = (
                SharedInputs(cast(ImageInputs, own), group) for own in self._own_inputs
            )

    def leave_group(self) -> None:
        self.group, (self.training_inputs, self.inputs) = None, self._own_inputs
        self.learner.divide(None, self.learner.divider.piece_size)

    def _seed_new_layers(self, part: str) -> None:
        # Once per part, since loading a pretrained model draws numbers and finding it in a cache does not.
        shared = self.recipe.settings.init_seed
        seed_torch(seed_hash(self.recipe.seed if shared is None else shared, part), self.device)

    def _make_sampler(self) -> Sampler:
        recipe, pools = self.recipe, self.sources.pools
        balance = self.sources.labels if recipe.hparams["class_balanced"] else None
        if recipe.has_second_pass:
            return ShuffledSampler(pools, recipe.per_domain, recipe.seed)
        if recipe.domains_per_step and not recipe.by_group:
            pools = [np.concatenate(pools)]
            if balance is None:
                return EpochSampler(pools[0], recipe.per_domain, recipe.seed)
        return DomainSampler(
            pools, recipe.per_domain, recipe.seed, balance_labels=balance, domains_per_step=recipe.domains_per_step
        )

    def _make_network(self) -> tuple[Network, ModelSpec]:
        settings = self.recipe.settings
        backbone = None
        if len(backbone_parts(settings.backbone)) > 1 and (not settings.frozen or settings.augmentation == "rxrx1"):
            raise UserError(
                f"{settings.backbone} joins backbones, which needs --frozen and an augmentation other than rxrx1. "
                "Change those, or name one backbone."
            )
        if settings.frozen:
            name = self.pilot.chosen.backbone if self.pilot else settings.backbone
            self.frozen = FrozenBackbone.named(
                name, settings.image_size, settings.pretrained, self.device, settings.precision
            )
            spec, digest = self.frozen.spec, self.frozen.digest
        else:
            self._seed_new_layers("backbone")
            backbone = load_backbone(settings.backbone, settings.image_size, pretrained=settings.pretrained)
            spec, digest = backbone.spec, digest_weights(backbone.state_dict())
        architecture = self._architecture(spec)
        self._seed_new_layers("network")
        network = Network(make_featurizer(architecture, backbone), architecture)
        if architecture.unit_features:
            with torch.no_grad():
                network.class_weights.copy_(ZERO_SHOT_SCALE * name_directions(spec, self.dataset.classes, self.device))
                network.classifier.bias.zero_()
        network.place(self.device, settings.precision)
        if backbone is not None:
            self._configure_backbone(backbone, network)
        preprocessing = Preprocessing(
            settings.image_size, settings.augmentation, spec.mean, spec.std, self.dataset.scale
        )
        return network, ModelSpec(
            self.dataset.classes, preprocessing, self.dataset.decoding, spec, digest, architecture, settings.precision
        )

    def _architecture(self, spec: BackboneSpec) -> Architecture:
        recipe, settings = self.recipe, self.recipe.settings
        architecture = Architecture(
            classes=len(self.dataset.classes),
            features=spec.features,
            frozen=settings.frozen,
            adapter_width=settings.adapter_width if settings.frozen else 0,
            dropout=recipe.hparams["resnet_dropout"],
            freeze_bn=settings.freeze_bn,
            lora_rank=settings.lora_rank,
            unit_features=settings.head_init == "class-names" and not self.pilot,
        )
        for method in recipe.methods:
            changes = method.architecture(method.hparams_from(recipe.hparams), recipe.per_domain)
            architecture = replace(architecture, **changes)
        return architecture

    def _configure_backbone(self, backbone: Backbone, network: Network) -> None:
        for method, needs in self.recipe.needs:
            lacks_layers = needs.inner_layers and len(backbone.stages()) < 3
            if lacks_layers or (needs.batch_norm and not network.batch_norms()):
                what = "the stages of a convolutional network" if lacks_layers else "batch norm"
                raise UserError(
                    f"{method.label} needs {what}, which {backbone.spec.name} lacks. Try a ResNet --backbone."
                )
        if self.recipe.execution.activation_checkpointing:
            backbone.checkpoint_activations()
        if self.recipe.execution.compile:
            backbone.compile()

    def _open_inputs(self) -> tuple[Inputs, Inputs]:
        """For training, and for evaluation."""
        splits, preprocessing, pack = self.splits, self.spec.preprocessing, self.recipe.settings.pack
        tracked = (splits.test, splits.test_holdout) if self.recipe.request.track_target else ()
        needed = joined(splits.train, splits.validation, *tracked)
        inputs: Inputs
        if self.frozen:
            rows, runtime = joined({"": needed}, splits.test), self.recipe.settings.runtime
            captioned = bool(self.dataset.captions)
            inputs = self.frozen.features(
                self.dataset, preprocessing, rows, self.workers, runtime, keep_patches=captioned
            )
            self.spec = replace(self.spec, runtimes=tuple(self.frozen.runtimes))
        elif pack == "native":
            inputs = CachedImageInputs(self.dataset, pack, needed, preprocessing, self.device, self.workers)
        else:
            inputs = ImageInputs(
                self.dataset.image_path, self.dataset.decoding, preprocessing, self.device, self.workers
            )
        if pack == "resized":  # scores stay those of the images that `predict` would see
            return CachedImageInputs(
                self.dataset, pack, joined(splits.train), preprocessing, self.device, self.workers
            ), inputs
        return inputs, inputs

    @torch.no_grad()
    def _start_from_features(self) -> None:
        network, adapter = self.network, self.network.featurizer
        if not isinstance(adapter, Adapter) or network.architecture.unit_features:
            return
        train = joined(self.splits.train)
        rows = train[:: -(-len(train) // _STANDARDIZING_SAMPLE)]
        adapter.standardize(features := self.inputs.load(rows))
        if self.pilot and self.recipe.settings.head_init != "random":
            network.classifier.weight.zero_()
            network.classifier.bias.zero_()
            if self.pilot.chosen.class_names:
                names = name_directions(self.spec.backbone, self.dataset.classes, self.device).to(self.device)
                labels = upload(np.asarray(self.dataset.samples.label)[rows], self.device)
                network.class_weights[:], network.classifier.bias[:] = starting_head(adapter, features, labels, names)

    def batch(self, step: int) -> Batch:
        return self._completed(self._loaded(step))

    def _completed(self, batch: Batch) -> Batch:
        inputs = self.training_inputs
        return replace(batch, x=inputs.exchanged(batch.x, len(batch.y))) if isinstance(inputs, SharedInputs) else batch

    def _loaded(self, step: int) -> Batch:
        """On several devices, with this process's share of the images."""
        seed, choice = self.recipe.seed, self.sampler(step)
        indices = choice.indices
        for method in self.learner.methods:
            indices = method.choose(indices, Draws(seed, step, "choose"))
        indices = indices.flatten()
        augmented = self.recipe.hparams["data_augmentation"] and not self.frozen
        inputs = self.training_inputs
        load = inputs.load_share if isinstance(inputs, SharedInputs) else inputs.load
        x = load(self._dataset_rows[indices], seeded_rng(seed, "augment", step) if augmented else None)
        labels = self.sources.labels[indices]
        return Batch(x, upload(labels, self.device), labels, indices, choice.domains, Draws(seed, step))

    def batches(self, steps: range, *, ahead: bool | None = None) -> Iterator[Batch]:
        """A GPU is fed from another thread. On a CPU, that thread would only take cores from training."""
        if self.device.type == "cuda" and not self.frozen if ahead is None else ahead:
            return map(self._completed, in_threads(self._batch_from_thread, steps, 1))
        return map(self.batch, steps)

    def _batch_from_thread(self, step: int) -> Batch:
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # the current GPU is set per thread
            return self._loaded(step)

    def training_images(self, count: int) -> Iterable[Tensor]:
        return (batch.x for batch in self.batches(range(min(count, self.recipe.settings.steps))))
