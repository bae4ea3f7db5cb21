"""Loads the network's input for a batch of sample indices: images, or cached features."""

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dgcli.core.devices import free_memory
from dgcli.core.process import usable_cores
from dgcli.data.augment import crop_and_resize_batch, crop_and_resize_one, finish, normalize, to_unit_range, upload
from dgcli.data.batching import in_batches
from dgcli.data.image_cache import ImageCacheKind, open_image_cache
from dgcli.data.targeted import ShardDraws, augment_batch, central_square
from dgcli.data.transforms import Preprocessing, TransformDraws
from dgcli.dataset.images import open_rgb
from dgcli.dataset.manifest import Dataset, Decoding

T = TypeVar("T")

OwnAugmentation = Callable[[Tensor, int], Tensor]
"""Takes N x 3 x S x S values of 0 to 1 and a seed, and returns augmented images like them."""

_UPLOAD_IMAGES = 256
_GPU_SHARE = 0.25
"""The image cache stays on the GPU if it takes no more than this share of the free memory."""


class Inputs(Protocol):
    """A source of the network's input."""

    batch_size: int
    """A good size for evaluation."""

    def load(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        """Returns the input for these samples, on the device. It is augmented if `rng` is given."""
        ...


class Rows(Protocol):
    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class FeatureInputs:
    """Cached features of a frozen backbone."""

    batch_size = 1024

    def __init__(self, features: Rows, device: torch.device) -> None:
        self.features = features
        self.device = device

    def load(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return upload(self.features[indices], self.device)


class ImageInputs:
    """Images read from their files. The workers are threads: Pillow releases the GIL, and no process is left over."""

    safe_augmentation = False
    """Whether to leave out the augmentations that can change a label."""
    augment: Collection[str] | OwnAugmentation | None = None
    """What takes the place of the preprocessing's own augmentation: names from `AUGMENTATIONS`, or a function."""

    def __init__(
        self,
        path_of: Callable[[int], Path],
        decoding: Decoding,
        preprocessing: Preprocessing,
        device: torch.device,
        workers: int | None = None,
    ) -> None:
        self.path_of = path_of
        self.decoding = decoding
        self.preprocessing = preprocessing
        self.device = device
        self.batch_size = 32 if device.type == "cpu" else 128
        if workers is None:
            workers = torch.get_num_threads() if device.type == "cpu" else min(usable_cores(), 16)
        self._pool = ThreadPoolExecutor(workers) if workers > 1 else None

    def load(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> Tensor:
        return self.load_rows(indices, rng, slice(None))

    def load_rows(self, indices: np.ndarray, rng: np.random.Generator | None, rows: slice) -> Tensor:
        """Returns `load(indices, rng)[rows]`, without loading the other rows."""
        preprocessing = self.preprocessing
        if rng is None or self.augment is None:
            draws = TransformDraws(preprocessing, len(indices), rng, safe=self.safe_augmentation)[rows]
            return finish(self.cropped(indices[rows], draws), draws, preprocessing)
        if callable(self.augment):  # it gets the whole batch, since its draws cannot be divided among ranks
            images = central_square(self._uncropped(indices), preprocessing.size).contiguous()
            images = self.augment(images, int(rng.integers(2**31)))[rows]
        else:
            shard = ShardDraws(rng, len(indices), rows, self.device)
            images = augment_batch(self._uncropped(indices[rows]), self.augment, preprocessing.size, shard)
        return normalize(images, preprocessing)

    def _uncropped(self, indices: np.ndarray) -> Tensor:
        return to_unit_range(self.cropped(indices, TransformDraws(self.preprocessing.uncropped, len(indices), None)))

    def cropped(self, indices: np.ndarray, draws: TransformDraws) -> Tensor:
        """Returns the images cropped and resized as `draws` says, on the device and not yet normalized."""
        return self._crop_each(self._open, indices, draws)

    def _open(self, index: int) -> Image.Image:
        return open_rgb(self.path_of(index), self.decoding, self.preprocessing.scale)

    def _crop_each(self, image_at: Callable[[int], Image.Image], indices: np.ndarray, draws: TransformDraws) -> Tensor:
        crops = self._map(lambda row: crop_and_resize_one(image_at(indices[row]), draws, row), range(len(indices)))
        return upload(np.stack(list(crops)), self.device).permute(0, 3, 1, 2)

    def _map(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
        return self._pool.map(function, items) if self._pool else map(function, items)


class CachedImageInputs(ImageInputs):
    """Images read from the image cache. A batch with any image outside `needed` is read from the files."""

    def __init__(
        self,
        dataset: Dataset,
        kind: ImageCacheKind,
        needed: np.ndarray,
        preprocessing: Preprocessing,
        device: torch.device,
        workers: int | None = None,
    ) -> None:
        super().__init__(dataset.image_path, dataset.decoding, preprocessing, device, workers)
        self.pixels = open_image_cache(dataset, kind, preprocessing.uncropped, needed, self._map)
        self.needed = needed
        self.position = np.full(len(dataset.samples), -1)
        self.position[needed] = np.arange(len(needed))
        self.on_device: Tensor | None = None
        size = len(needed) * self.pixels.values[0].nbytes
        if device.type == "cuda" and size <= _GPU_SHARE * free_memory(device):
            self.keep_on_device()

    def keep_on_device(self) -> None:
        """Copies the needed images to the device, so that a step uploads no pixels."""
        shape = (len(self.needed), *self.pixels.values.shape[1:])
        self.on_device = torch.empty(shape, dtype=torch.uint8, device=self.device)
        chunks = self.on_device.split(_UPLOAD_IMAGES)
        for chunk, indices in zip(chunks, in_batches(self.needed, _UPLOAD_IMAGES), strict=True):
            chunk.copy_(torch.from_numpy(self.pixels[indices]))

    def cropped(self, indices: np.ndarray, draws: TransformDraws) -> Tensor:
        positions = self.position[indices]
        if (positions < 0).any():
            return super().cropped(indices, draws)
        if self.on_device is not None:
            return crop_and_resize_batch(self.on_device[upload(positions, self.device)], draws)
        if self.device.type == "cpu":
            return self._crop_each(lambda index: Image.fromarray(self.pixels[index]), indices, draws)
        return crop_and_resize_batch(upload(self.pixels[indices], self.device), draws)
