"""A caller's Pillow image or array as RGB, just as its file would be decoded. The caller's own is not changed."""

import threading
from pathlib import Path

import numpy as np
from PIL import Image

from dgcli.core.limits import IMAGE_PIXELS
from dgcli.dataset.images import TOO_LARGE, Unreadable, as_seen
from dgcli.dataset.intensity import Extent, to_bytes
from dgcli.dataset.manifest import Scale

_loading = threading.Lock()


def from_pillow(name: Path, image: Image.Image, scale: Scale | None) -> Image.Image:
    _check_size(name, image.width * image.height)
    try:
        with _loading:  # one image that is not loaded yet may be given twice
            copy = image.copy()
        return as_seen(copy, scale)[0]
    except Exception as error:  # Pillow reads the file only now, and raises many kinds on a damaged or closed one
        raise Unreadable(name, str(error) or "its file is closed") from None


def from_array(name: Path, values: np.ndarray, scale: Scale | None) -> Image.Image:
    """Rows × columns, alone or with 1, 3 or 4 channels last."""
    values = values[:, :, 0] if values.shape[2:] == (1,) else values
    if values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)) or values.dtype.kind not in "buif":
        raise Unreadable(
            name, f"it is {values.dtype} of shape {values.shape}, not numbers of height × width, with RGB(A) last"
        )
    _check_size(name, values.shape[0] * values.shape[1])
    if values.dtype.name not in ("uint8", "bool"):
        # NumPy's default integers hold ordinary bytes, where a file's 16 bits have a range of their own.
        is_bytes = values.dtype.kind != "f" and values.itemsize > 2 and not scale and values.max() <= 255
        floating, values = values.dtype.kind == "f", np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        if values.ndim == 3 and values.min() < 0 and not scale:
            raise Unreadable(name, "it has negative colours, as if already normalised, which dgcli does itself")
        values = to_bytes(values, *((0, 255) if is_bytes else Extent.of(values, floating=floating).range_on(scale)))
    return as_seen(Image.fromarray(values * np.uint8(255) if values.dtype == bool else values), scale)[0]


def _check_size(name: Path, pixels: int) -> None:
    if not 0 < pixels <= IMAGE_PIXELS:
        raise Unreadable(name, TOO_LARGE if pixels else "it has no pixels")
