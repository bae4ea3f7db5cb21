"""Images decoded once, and shared between runs as a memory-mapped array of bytes."""

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from PIL import Image

from builders.base.errors import UserError
from builders.images import open_rgb
from builders.manifest import Dataset
from dgcli.data.cache import RowCache, image_pieces

PackKind = Literal["none", "native", "resized"]

MOST_BYTES = 8 * 2**30
MOST_IMAGES = 200_000
_RESIZED_MARGIN = 8 / 7


def packed_size(dataset: Dataset, kind: PackKind, image_size: int) -> tuple[int, int]:
    if kind == "resized":
        return (round(image_size * _RESIZED_MARGIN),) * 2
    if dataset.image_size is None:
        raise UserError(f"pack=native needs images of one size, which {dataset.name} lacks. Use --set pack=exact.")
    return dataset.image_size


def choose_pack(dataset: Dataset, image_size: int, *, may_resize: bool) -> PackKind:
    """Decided by the dataset alone, never by the free disk of the day."""
    kinds: list[PackKind] = ["native"] if dataset.image_size else []
    for kind in [*kinds, "resized"] if may_resize else kinds:
        width, height = packed_size(dataset, kind, image_size)
        if len(dataset.samples) <= MOST_IMAGES and len(dataset.samples) * width * height * 3 <= MOST_BYTES:
            return kind
    return "none"


def open_pack(
    dataset: Dataset, size: tuple[int, int], needed: np.ndarray, parallel_map: Callable[..., Iterable[np.ndarray]]
) -> np.ndarray:
    def decode(index: int) -> np.ndarray:
        image = open_rgb(dataset.image_path(index), dataset.decoding)
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR))

    cache = RowCache(
        "pixels", [dataset.fingerprint, dataset.decoding], image_pieces(dataset), (*size[::-1], 3), np.uint8
    )
    return cache.filled(needed, lambda piece: np.stack(list(parallel_map(decode, piece))), "Decoding images")
