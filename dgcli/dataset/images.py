"""Decoding an image file to RGB, as DomainBed does or as a person sees it."""

import contextlib
import functools
import io
import stat
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from dgcli.core.errors import UserError
from dgcli.core.limits import IMAGE_PIXELS
from dgcli.core.log import warn
from dgcli.dataset.manifest import Decoding
from dgcli.dataset.walk import EXTENSIONS

__all__ = ["EXTENSIONS", "Decoded", "Unreadable", "decode", "open_rgb"]

# Pillow goes by a file's contents, and some of its other readers start programs.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000")
_MOST_MISSING = 0.5
_MOST_WARNINGS = 5
_TOO_LARGE = f"it is over the limit of {IMAGE_PIXELS // 1_000_000} megapixels"

Image.MAX_IMAGE_PIXELS = IMAGE_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
_warned: set[Path] = set()


class _Tolerance(threading.local):
    """Pillow's switch for cut files is one global. This stands in for it, with a value for each thread."""

    on = bool(ImageFile.LOAD_TRUNCATED_IMAGES)

    def __bool__(self) -> bool:
        return self.on


_tolerance = _Tolerance()


class Unreadable(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.reason}. Replace or remove it."


class Decoded(NamedTuple):
    image: Image.Image
    truncated: bool


def open_rgb(path: Path, decoding: Decoding = "faithful") -> Image.Image:
    """The image at `path`, loaded. Safe to call from several threads."""
    image, truncated = decode(path, decoding)
    if truncated and path not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(path)
        warn(f"{path} is truncated, and was decoded as far as it goes.")
    return image


def decode(path: Path, decoding: Decoding) -> Decoded:
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise Unreadable(path, "it is not an ordinary file")
        try:
            return Decoded(_to_rgb(_load(path, tolerant=False), decoding), False)
        except (OSError, SyntaxError):
            image = _load(path, tolerant=True)
        if decoding == "faithful" and _missing_share(image) > _MOST_MISSING:
            raise Unreadable(path, "it is truncated or damaged, and over half of it is missing")
        return Decoded(_to_rgb(image, decoding), True)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(path, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise Unreadable(path, "it is not an image in a known format") from None
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file
        raise Unreadable(path, getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _load(path: Path, *, tolerant: bool) -> Image.Image:
    vars(ImageFile)["LOAD_TRUNCATED_IMAGES"] = _tolerance
    _tolerance.on = tolerant
    try:
        with Path(path).open("rb") as file:
            image = Image.open(file, formats=_formats())
            if image.width * image.height > IMAGE_PIXELS:
                raise Unreadable(path, _TOO_LARGE)
            image.load()
            return image
    finally:
        del _tolerance.on


def _missing_share(image: Image.Image) -> float:
    """Decoders fill the rows that a cut file lacks with one colour."""
    column = np.asarray(image.resize((min(image.width, 64), image.height), Image.Resampling.NEAREST))
    filled = (column == column[-1, -1]).reshape(image.height, -1).all(axis=1)
    # BMP files store their rows from the bottom up.
    if image.format == "BMP":
        filled = (column == 0).reshape(image.height, -1).all(axis=1)[::-1]
    return float(np.logical_and.accumulate(filled[::-1]).mean())


def _to_rgb(image: Image.Image, decoding: Decoding) -> Image.Image:
    if decoding == "domainbed":
        if image.mode == "P" and isinstance(image.info.get("transparency"), bytes):
            image = image.convert("RGBA")  # the same colours, without Pillow's warning
        return image.convert("RGB")
    with contextlib.suppress(Exception):  # viewers, too, show an image with damaged EXIF data unrotated
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return _to_srgb(image, profile)
    layers = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(_to_srgb(layers.convert("RGB"), profile), mask=layers.getchannel("A"))
    return white


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale from the usual range of the pixel type, or from the image's own where it has none."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(float(values.min()), 0.0), float(values.max())
    usual = (1, 255, 65535) if image.mode == "F" else (65535,)
    top = next((top for top in usual if low == 0 and high <= top), high)
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = top
    values -= low
    values *= 255 / ((top - low) or 1)
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _transform(profile, image.mode) if profile and isinstance(profile, bytes) else None
    return transform.apply(image) if transform else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From an embedded colour profile to sRGB. None if it is sRGB already, or one that viewers would ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
