"""Building the model that a run starts from."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dgcli.algorithms.base import Batch
from dgcli.auto.probes import linear_probe, zero_shot_head
from dgcli.config.run_config import RunConfig
from dgcli.core.devices import seed_torch
from dgcli.core.errors import UserError
from dgcli.core.seeds import seed_hash
from dgcli.data.augment import upload
from dgcli.data.loader import Inputs
from dgcli.data.transforms import Preprocessing
from dgcli.models.backbone_names import backbone_parts
from dgcli.models.backbones import load_backbone
from dgcli.models.backbones.base import Backbone
from dgcli.models.backbones.patch_pooling import PatchPooling
from dgcli.models.class_names import ZERO_SHOT_SCALE, name_directions
from dgcli.models.frozen import FeatureExtractor
from dgcli.models.layers import heights, tune_last_blocks
from dgcli.models.model import Model
from dgcli.models.network import Adapter, Architecture, Network, make_featurizer
from dgcli.models.tensors import digest_weights
from dgcli.models.winograd import use_winograd
from dgcli.runs.records import ModelSearch

_STANDARDIZING_SAMPLE = 20_000


def build(config: RunConfig, search: ModelSearch | None, device: torch.device) -> Model:
    """Returns the untrained model on the device: the backbone, and new layers seeded from the config."""
    dataset = config.dataset
    if len(backbone_parts(config.backbone)) > 1 and (not config.frozen or config.augmentation == "rxrx1"):
        raise UserError(
            f"{config.backbone} joins backbones, which needs --frozen and an augmentation other than rxrx1. "
            "Change those, or name one backbone."
        )
    backbone = None
    extractor = None
    if config.frozen:
        name = search.chosen.backbone if search else config.backbone
        extractor = FeatureExtractor.named(name, config.image_size, config.pretrained, device, config.precision)
        spec = extractor.spec
        digest = extractor.digest
    else:
        seed_new_layers(config, "backbone", device)
        backbone = load_backbone(config.backbone, config.image_size, pretrained=config.pretrained)
        spec = backbone.spec
        digest = digest_weights(backbone.state_dict())

    features = spec.features
    if backbone is not None and config.pooling == "patches":
        with torch.no_grad():
            features = PatchPooling(backbone)(torch.zeros(1, 3, config.image_size, config.image_size)).shape[1]
    architecture = _architecture(config, features)
    seed_new_layers(config, "network", device)
    network = Network(make_featurizer(architecture, backbone), architecture)
    if architecture.unit_features:
        with torch.no_grad():
            network.class_weights.copy_(ZERO_SHOT_SCALE * name_directions(spec, dataset, config.prompts, device))
            network.classifier.bias.zero_()
    network.place(device, config.precision)
    if backbone is not None:
        _prepare_for_fine_tuning(backbone, network, config)
    return Model(
        network,
        classes=dataset.classes,
        preprocessing=Preprocessing(
            config.image_size, config.augmentation, spec.mean, spec.std, dataset.scale, config.center_crop
        ),
        decoding=dataset.decoding,
        backbone_spec=spec,
        backbone_digest=digest,
        precision=config.precision,
        extractor=extractor,
    )


@torch.no_grad()
def fit_to_features(
    model: Model, config: RunConfig, search: ModelSearch | None, inputs: Inputs, training_rows: np.ndarray
) -> None:
    """Standardizes an adapter's input, and gives the head the start that the model search chose.

    A model without an adapter is left as it is.
    """
    network = model.network
    adapter = network.featurizer
    if not isinstance(adapter, Adapter) or network.architecture.unit_features:
        return
    rows = training_rows[:: math.ceil(len(training_rows) / _STANDARDIZING_SAMPLE)]
    features = inputs.load(rows)
    adapter.standardize(features)
    if search is None or config.head_init == "random":
        return
    network.classifier.weight.zero_()
    network.classifier.bias.zero_()
    if search.chosen.class_names:
        directions = name_directions(model.backbone_spec, config.dataset, config.prompts, model.device)
        labels = upload(np.asarray(config.dataset.samples.label)[rows], model.device)
        weights, bias = zero_shot_head(adapter, features, labels, directions.to(model.device), config.is_balanced)
        network.class_weights.copy_(weights)
        network.classifier.bias.copy_(bias)


def probe_head(network: Network, batches: Iterable[Batch], balanced: bool) -> None:
    """LP-FT (Kumar et al., 2022): fits the head to the features of some training batches.

    A random head would send large gradients into the backbone, and distort what pretraining put there.
    """
    features = []
    labels = []
    with torch.no_grad():
        for batch in batches:
            features.append(network.featurize(network.with_context(batch.x)).cpu())
            labels.append(torch.from_numpy(batch.labels))
    weights, bias = linear_probe(torch.cat(features), torch.cat(labels), network.architecture.classes, balanced)
    with torch.no_grad():
        network.classifier.weight.zero_()
        network.class_weights.copy_(weights)
        network.classifier.bias.copy_(bias)


def layer_lr_factors(network: Network, decay: float) -> dict[Tensor, float]:
    """Returns the factor on the learning rate of each of the backbone's parameters, or nothing without a decay."""
    if decay == 1:
        return {}
    assert isinstance(network.featurizer, Backbone)
    return {weight: decay**height for weight, height in heights(network.featurizer).items()}


def seed_new_layers(config: RunConfig, part: str, device: torch.device) -> None:
    """Seeds torch for one part of the model.

    Each part has a seed of its own, since loading a pretrained model draws numbers and finding it in a cache does not.
    """
    seed = config.seed if config.init_seed is None else config.init_seed
    seed_torch(seed_hash(seed, part), device)


def _architecture(config: RunConfig, features: int) -> Architecture:
    architecture = Architecture(
        classes=len(config.dataset.classes),
        features=features,
        frozen=bool(config.frozen),
        adapter_width=config.adapter_width if config.frozen else 0,
        dropout=config.hparams["resnet_dropout"],
        freeze_bn=config.freeze_bn,
        lora_rank=config.lora_rank,
        unit_features=config.head_init == "class-names" and not (config.frozen and config.model_search),
        depth=config.depth,
        pooling=config.pooling,
    )
    for method in config.methods:
        changes = method.architecture(method.hparams_from(config.hparams), config.images_per_domain)
        architecture = replace(architecture, **changes)
    return architecture


def _prepare_for_fine_tuning(backbone: Backbone, network: Network, config: RunConfig) -> None:
    """Checks that the backbone has the layers that the methods need, and applies the execution settings."""
    for method, needs in config.needs.items():
        if needs.inner_layers and len(backbone.stages()) < 3:
            missing = "the stages of a convolutional network"
        elif needs.batch_norm and not network.batch_norms():
            missing = "batch norm"
        else:
            continue
        raise UserError(f"{method.label} needs {missing}, which {backbone.spec.name} lacks. Try a ResNet --backbone.")
    if config.tuned_blocks:
        tune_last_blocks(backbone, config.tuned_blocks)
    if config.activation_checkpointing:
        backbone.checkpoint_activations()
    if config.compile:
        backbone.compile()
    else:
        use_winograd(backbone)
