"""Images decoded once, and shared between runs as a memory-mapped array of bytes."""

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from dgcli.core.errors import UserError
from dgcli.data.cache import RowCache, image_pieces
from dgcli.data.transforms import Preprocessing
from dgcli.dataset.fingerprint import image_digests, unedited
from dgcli.dataset.images import open_rgb
from dgcli.dataset.manifest import Dataset

ImageCacheKind = Literal["none", "native", "resized"]

MOST_BYTES = 8 * 2**30
MOST_IMAGES = 200_000
_RESIZED_MARGIN = 8 / 7
_LARGE_IMAGE_PIXELS = 1_000_000
_LARGE_IMAGE_FACTOR = 4


def _is_oversized(dataset: Dataset, image_size: int) -> bool:
    """Memory and time must follow the training size, not the camera's. The benchmarks stay exact, to compare."""
    large = max(_LARGE_IMAGE_PIXELS, (_LARGE_IMAGE_FACTOR * image_size) ** 2)
    return dataset.decoding == "faithful" and dataset.provenance.get("median_pixels", 0) >= large


def cached_image_size(dataset: Dataset, kind: ImageCacheKind, image_size: int) -> tuple[int, int]:
    if kind == "resized":
        return (round(image_size * _RESIZED_MARGIN),) * 2
    if dataset.image_size is None:
        raise UserError(f"pack=native needs images of one size, which {dataset.name} lacks. Use --set pack=exact.")
    return dataset.image_size


def choose_image_cache(dataset: Dataset, image_size: int, *, may_resize: bool) -> ImageCacheKind:
    """Decided by the dataset alone, never by the free disk of the day."""
    kinds: list[ImageCacheKind] = ["native"] if dataset.image_size else []
    if _is_oversized(dataset, image_size):
        kinds, may_resize = [], True
    for kind in [*kinds, "resized"] if may_resize else kinds:
        width, height = cached_image_size(dataset, kind, image_size)
        if len(dataset.samples) <= MOST_IMAGES and len(dataset.samples) * width * height * 3 <= MOST_BYTES:
            return kind
    return "none"


def open_image_cache(
    dataset: Dataset,
    kind: ImageCacheKind,
    preprocessing: Preprocessing,
    needed: np.ndarray,
    parallel_map: Callable[..., Iterable[np.ndarray]],
) -> np.ndarray:
    width, height = size = cached_image_size(dataset, kind, preprocessing.size)
    keeps_aspect = (
        kind == "resized" and preprocessing.transform == "crop" and _is_oversized(dataset, preprocessing.size)
    )
    if keeps_aspect and (common := dataset.image_size):  # of images that differ in shape, the central square is kept
        width, height = size = width * common[0] // min(common), height * common[1] // min(common)

    def decode(index: int) -> np.ndarray:
        image = open_rgb(dataset.image_path(index), dataset.decoding, dataset.scale)
        resize = ImageOps.fit if keeps_aspect else Image.Image.resize
        return np.asarray(resize(image, size, Image.Resampling.BILINEAR))

    def decode_piece(piece: np.ndarray) -> np.ndarray:
        with unedited(dataset, piece, digests):
            return np.stack(list(parallel_map(decode, piece)))

    digests = image_digests(dataset, np.arange(len(dataset.samples)))
    key = [dataset.fingerprint, dataset.decoding, *["aspect kept"] * keeps_aspect]
    cache = RowCache("pixels", key, image_pieces(dataset), (height, width, 3), np.uint8)
    return cache.filled(needed, decode_piece, "Decoding images")
