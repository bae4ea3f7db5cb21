"""A frozen backbone: its weights, kept once for all runs, and its cached features."""

import os
import shutil
import threading
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from dgcli.core.devices import autocast, one_core_per_call
from dgcli.core.documents import Format
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.files import digest_of, locked, remove_partials, replacing
from dgcli.core.log import warn
from dgcli.core.paths import cache_dir
from dgcli.core.process import usable_cores
from dgcli.data.cache import RowCache, image_pieces
from dgcli.data.loader import FeatureInputs, ImageInputs
from dgcli.data.transforms import Preprocessing
from dgcli.dataset.manifest import Dataset
from dgcli.models.backbones import identity_of, load_backbone, rebuild_backbone
from dgcli.models.backbones.base import Backbone, BackboneSpec
from dgcli.models.tensors import read_description, read_weights, write_weights

BACKBONE_FORMAT = Format("dgcli-backbone", 1, "Restore it from a copy, or delete the run's folder and train again.")

_MOST_THREADS = 32

_verified: set[tuple[Path, int, int]] = set()


class FrozenBackbone:
    """The network itself is loaded only when some image has no cached features."""

    def __init__(self, file: Path, device: torch.device, precision: str) -> None:
        self.file, self.device, self.precision = file, device, precision
        description = read_description(file, BACKBONE_FORMAT)
        try:
            self.spec = TypeAdapter(BackboneSpec).validate_python(description["spec"])
            self.digest: str = description["digest"]
        except (KeyError, ValueError) as error:
            raise BACKBONE_FORMAT.damaged(file, str(error)) from None

    @classmethod
    def named(
        cls, name: str, image_size: int, pretrained: bool, device: torch.device, precision: str
    ) -> "FrozenBackbone":
        file = cache_dir() / "backbones" / f"{digest_of([identity_of(name), image_size, pretrained])[:24]}.safetensors"
        with locked(file.with_suffix(".lock"), f"the backbone {name}", wait=True):
            if not _is_whole(file):
                remove_partials(file.parent, file.name)
                torch.manual_seed(0)  # a backbone without pretrained weights is the same in every run
                backbone = load_backbone(name, image_size, pretrained=pretrained)
                write_weights(file, BACKBONE_FORMAT, backbone.state_dict(), {"spec": asdict(backbone.spec)})
        return cls(file, device, precision)

    @cached_property
    def module(self) -> Backbone:
        weights, _ = read_weights(self.file, BACKBONE_FORMAT)
        with torch.random.fork_rng([]):
            backbone = rebuild_backbone(self.spec)
        try:
            backbone.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"{self.file} does not fit this version of {self.spec.library} ({str(error)[:200]}). "
                "Install the version that wrote it, or for a new run, `dgcli cache --clear backbones`."
            ) from None
        return backbone.requires_grad_(False).eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __call__(self, images: Tensor) -> Tensor:
        with autocast(self.device, self.precision):
            return self.module(images).float()

    def features(
        self, dataset: Dataset, preprocessing: Preprocessing, needed: np.ndarray, workers: int | None = None
    ) -> FeatureInputs:
        on_cpu, loading = self.device.type == "cpu", threading.Lock()
        images = ImageInputs(dataset.image_path, dataset.decoding, preprocessing, self.device, 1 if on_cpu else workers)

        @torch.no_grad()
        def extract(piece: np.ndarray) -> np.ndarray:
            with loading:
                self.module  # noqa: B018 (the first thread loads it for all)
            features = self(images.load(piece)).cpu().numpy()
            if not np.isfinite(features).all():
                raise DgcliError(f"{self.spec.name} overflows in {self.precision}. Use --set precision=float32.")
            return features

        key = [dataset.fingerprint, dataset.decoding, self.digest, asdict(preprocessing), self.precision]
        cache = RowCache("features", key, image_pieces(dataset), (self.spec.features,), np.float32)
        # Every core, even inside a sweep's one-core worker: the others are waiting for this cache.
        threads = min(workers or usable_cores(), _MOST_THREADS) if on_cpu else 1
        with one_core_per_call():
            return FeatureInputs(cache.filled(needed, extract, "Extracting features", threads), self.device)

    def share(self, destination: Path) -> None:
        """Give a run its own copy, which costs no disk where a hard link is possible."""
        with replacing(destination, durable=False) as scratch:
            try:
                os.link(self.file, scratch)
            except OSError:
                shutil.copyfile(self.file, scratch)


def _is_whole(file: Path) -> bool:
    if not file.exists():
        return False
    state = (file, file.stat().st_mtime_ns, file.stat().st_size)
    if state not in _verified:
        try:
            read_weights(file, BACKBONE_FORMAT)
        except UserError:
            warn(f"The cache {file} is damaged, and is being rebuilt.")
            return False
        _verified.add(state)
    return True
