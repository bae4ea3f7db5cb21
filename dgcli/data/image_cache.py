"""Images decoded once, and shared between runs as a memory-mapped array of bytes."""

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from PIL import Image

from dgcli.core.errors import UserError
from dgcli.data.cache import RowCache, image_pieces
from dgcli.dataset.images import open_rgb
from dgcli.dataset.manifest import Dataset

ImageCacheKind = Literal["none", "native", "resized"]

MOST_BYTES = 8 * 2**30
MOST_IMAGES = 200_000
_RESIZED_MARGIN = 8 / 7


def cached_image_size(dataset: Dataset, kind: ImageCacheKind, image_size: int) -> tuple[int, int]:
    if kind == "resized":
        return (round(image_size * _RESIZED_MARGIN),) * 2
    if dataset.image_size is None:
        raise UserError(f"pack=native needs images of one size, which {dataset.name} lacks. Use --set pack=exact.")
    return dataset.image_size


def choose_image_cache(dataset: Dataset, image_size: int, *, may_resize: bool) -> ImageCacheKind:
    """Decided by the dataset alone, never by the free disk of the day."""
    kinds: list[ImageCacheKind] = ["native"] if dataset.image_size else []
    for kind in [*kinds, "resized"] if may_resize else kinds:
        width, height = cached_image_size(dataset, kind, image_size)
        if len(dataset.samples) <= MOST_IMAGES and len(dataset.samples) * width * height * 3 <= MOST_BYTES:
            return kind
    return "none"


def open_image_cache(
    dataset: Dataset, size: tuple[int, int], needed: np.ndarray, parallel_map: Callable[..., Iterable[np.ndarray]]
) -> np.ndarray:
    def decode(index: int) -> np.ndarray:
        image = open_rgb(dataset.image_path(index), dataset.decoding)
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR))

    cache = RowCache(
        "pixels", [dataset.fingerprint, dataset.decoding], image_pieces(dataset), (*size[::-1], 3), np.uint8
    )
    return cache.filled(needed, lambda piece: np.stack(list(parallel_map(decode, piece))), "Decoding images")
