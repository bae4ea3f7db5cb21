"""`Model`: a classifier from pixels to probabilities, which saves and loads itself."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.nn import functional as F

from dgcli.core.devices import autocast, has_precision
from dgcli.core.documents import Format
from dgcli.core.log import say
from dgcli.core.names import choose
from dgcli.core.runtime import Runtime
from dgcli.data.augment import from_bytes
from dgcli.data.loader import ImageInputs, Inputs
from dgcli.data.targeted import central_square
from dgcli.data.texts import Vocabulary
from dgcli.data.transforms import SMALLEST_CROP, VIEWS, Preprocessing
from dgcli.dataset.manifest import Dataset, Decoding
from dgcli.models.backbones import rebuild_backbone
from dgcli.models.backbones.base import Backbone, BackboneSpec, check_normalisation
from dgcli.models.backbones.joined import part_specs
from dgcli.models.captioning.explainer import Explainer
from dgcli.models.frozen import FeatureExtractor
from dgcli.models.hub import brief
from dgcli.models.network import Architecture, Ensemble, Network, make_featurizer
from dgcli.models.size_guard import SizeGuard
from dgcli.models.tensors import read_weights, write_weights

MODEL_FILE = "model.safetensors"
MODEL_FORMAT = Format("dgcli-model", 3, "Restore it from a copy, or delete the run's folder and train again.")
_IMAGE_SIZES = range(8, 4097)  # those of the setting image_size


class Model(nn.Module):
    """Takes N x size x size x RGB bytes, and returns the probability of each class.

    Attributes:
        network: The part that is trained.
        classes: The names of the outputs.
        preprocessing: How an image is cropped, resized and normalized.
        decoding: How the training images' files were read.
        backbone_spec: The backbone's name, library and configuration.
        backbone_digest: The digest of the backbone's weights before training.
        precision: The dtype in which the backbone computes.
        extractor: If the backbone is frozen, what loads it and caches its features.
    """

    def __init__(
        self,
        network: Network,
        *,
        classes: list[str],
        preprocessing: Preprocessing,
        decoding: Decoding,
        backbone_spec: BackboneSpec,
        backbone_digest: str,
        precision: str,
        extractor: FeatureExtractor | None = None,
    ) -> None:
        super().__init__()
        self.frozen_backbone: Backbone | None = None
        self.network = network
        self.classes = classes
        self.preprocessing = preprocessing
        self.decoding = decoding
        self.backbone_spec = backbone_spec
        self.backbone_digest = backbone_digest
        self.precision = precision
        self.extractor = extractor

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture

    @property
    def device(self) -> torch.device:
        return self.network.device

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits(self.features(self.crop(pixels))).softmax(1)

    def crop(self, pixels: Tensor) -> Tensor:
        """Returns the part of whole images that the model sees. Give them at `preprocessing.uncropped.size`."""
        if self.preprocessing.center_crop == 1:
            return pixels
        images = pixels.permute(0, 3, 1, 2)
        side = self.preprocessing.uncropped.size
        if images.shape[2] != side:
            images = F.interpolate(images.float(), (side, side), mode="bilinear", antialias=True)
        return central_square(images, self.preprocessing.size).permute(0, 2, 3, 1)

    def features(self, pixels: Tensor) -> Tensor:
        """Returns what the head sees, for images that have been cropped."""
        inputs = from_bytes(pixels, self.preprocessing)
        self.load_backbone()
        if self.frozen_backbone is not None:
            with autocast(inputs.device, self.precision):
                inputs = self.frozen_backbone(inputs).float()
        return self.network.features(inputs)

    def logits(self, features: Tensor) -> Tensor:
        return self.network.logits(features)

    def load_backbone(self) -> Self:
        """Brings a frozen backbone into memory. That waits until it is needed, since cached features need none."""
        if self.extractor and self.frozen_backbone is None:
            self.frozen_backbone = self.extractor.load_backbone()
        return self

    def backbones(self) -> list[Backbone]:
        """Returns the backbone, or each part of a joined one, or that of each member of an ensemble."""
        self.load_backbone()
        if self.frozen_backbone is not None:
            return self.frozen_backbone.parts()
        featurizer = self.network.featurizer
        members = featurizer if isinstance(featurizer, Ensemble) else [featurizer]
        return [member for member in members if isinstance(member, Backbone)]

    def preprocessing_for(self, dataset: Dataset) -> Preprocessing:
        """Returns the model's preprocessing, with the dataset's scale for deep pixels if the model has none."""
        return replace(self.preprocessing, scale=self.preprocessing.scale or dataset.scale)

    def network_inputs(self, dataset: Dataset, needed: np.ndarray) -> Inputs:
        """Returns what `network` takes for the samples in `needed`: cached features, or else normalized images."""
        preprocessing = self.preprocessing_for(dataset)
        if self.extractor:
            return self.extractor.features(dataset, preprocessing, needed)
        return ImageInputs(dataset.image_path, dataset.decoding, preprocessing, self.device)

    def save(self, folder: Path) -> None:
        """Writes the model, and any frozen backbone, into a run's folder."""
        if self.extractor:
            self.extractor.save(folder)
        explainer = self.network.explainer
        metadata = {
            "classes": self.classes,
            "preprocessing": asdict(self.preprocessing),
            "decoding": self.decoding,
            "backbone": asdict(self.backbone_spec),
            "backbone_digest": self.backbone_digest,
            "architecture": asdict(self.architecture),
            "precision": self.precision,
            "vocabulary": asdict(explainer.vocabulary) if explainer else None,
            "runtimes": self.extractor.runtimes if self.extractor else [],
        }
        write_weights(folder / MODEL_FILE, MODEL_FORMAT, self.network.state_dict(), {"card": metadata})

    @classmethod
    def load(cls, folder: Path, device: torch.device, precision: str | None = None) -> Self:
        """Reads the model that `save` wrote, in evaluation mode. It runs no stored code, and downloads nothing.

        Args:
            precision: "float32" overrides a half precision that the model was trained in.
        """
        file = folder / MODEL_FILE
        weights, description = read_weights(file, MODEL_FORMAT)
        try:
            metadata = description["card"]
            spec = _parse(BackboneSpec, metadata["backbone"])
            with SizeGuard.fitting(weights):
                network = _empty_network(metadata, spec, weights)
            network.load_state_dict(weights)
            model = cls(
                network,
                classes=_parse(list[str], metadata["classes"]),
                preprocessing=_parse(Preprocessing, metadata["preprocessing"]),
                decoding=_parse(Decoding, metadata["decoding"]),
                backbone_spec=spec,
                backbone_digest=_parse(str, metadata["backbone_digest"]),
                precision=_parse(str, metadata["precision"]),
            )
            runtimes = _parse(list[Runtime], metadata.get("runtimes", []))
            _check_consistency(model, runtimes)
        except Exception as error:  # each library has its own errors for a configuration that makes no sense
            raise MODEL_FORMAT.damaged(file, f"its network cannot be built: {brief(error)}") from None
        model.precision = _usable_precision(model.precision, precision, device)
        network.place(device, model.precision)
        if network.architecture.frozen:
            model.extractor = FeatureExtractor.load(folder, spec, model.backbone_digest, device, model.precision)
            if runtimes:
                model.extractor.runtimes = runtimes
        return model.eval()


def _parse(kind: Any, stored: object) -> Any:
    return TypeAdapter(kind).validate_python(stored)


def _empty_network(metadata: dict[str, Any], spec: BackboneSpec, weight_names: Iterable[str]) -> Network:
    architecture: Architecture = _parse(Architecture, metadata["architecture"])
    prefix = "featurizer." if architecture.members == 1 else "featurizer.0."
    stored_names = [name.removeprefix(prefix) for name in weight_names if name.startswith(prefix)]
    members = []
    for _ in range(architecture.members):
        backbone = None if architecture.frozen else rebuild_backbone(spec, architecture.depth)
        members.append(make_featurizer(architecture, backbone, stored_names))
    featurizer = members[0] if len(members) == 1 else Ensemble(members, architecture.unit_features)
    network = Network(featurizer, architecture)
    if metadata.get("vocabulary"):
        vocabulary = _parse(Vocabulary, metadata["vocabulary"])
        network.explainer = Explainer(vocabulary, architecture.features, architecture.classes)
    return network


def _check_consistency(model: Model, runtimes: list[Runtime]) -> None:
    """Raises `ValueError` for stored values that no tensor's shape checks, and that prediction would fail on."""
    architecture = model.architecture
    preprocessing = model.preprocessing
    check_normalisation(preprocessing.mean, preprocessing.std)
    if preprocessing.size not in _IMAGE_SIZES:
        raise ValueError(
            f"its image size, {preprocessing.size:,}, is not between {_IMAGE_SIZES[0]} and {_IMAGE_SIZES[-1]:,}"
        )
    if not SMALLEST_CROP <= preprocessing.center_crop <= 1 or architecture.views not in VIEWS:
        raise ValueError(f"its center_crop is {preprocessing.center_crop}, and its views {architecture.views}")
    if len(model.classes) != architecture.classes:
        raise ValueError(f"it names {len(model.classes):,} classes for {architecture.classes:,} outputs")
    if not 0 <= architecture.dropout <= 1 or (architecture.support or 0) < 0:
        raise ValueError(f"its dropout is {architecture.dropout}, and its support {architecture.support}")
    parts = part_specs(model.backbone_spec)
    for part in parts:
        fixed_size = part.config.get("vision_cfg", part.config).get("image_size")  # open_clip's, or timm's
        if fixed_size not in (None, preprocessing.size):
            raise ValueError(f"its image size is {preprocessing.size}, and its backbone's {fixed_size}")
    if runtimes and len(runtimes) != len(parts):
        raise ValueError(f"it has {len(runtimes)} runtimes for {len(parts)} backbones")


def _usable_precision(trained_in: str, asked: str | None, device: torch.device) -> str:
    precision = choose(asked or trained_in, dict.fromkeys(["float32", trained_in]), "precision for this run")
    if has_precision(device, precision):
        return precision
    say(f"The run used {precision}, which this device lacks; it is computed in float32.")
    return "float32"
