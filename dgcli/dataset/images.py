"""Decodes an image file to RGB, either as DomainBed does or as an image viewer shows it."""

import contextlib
import functools
import io
import math
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from dgcli.core.errors import UserError
from dgcli.core.extras import require_extra
from dgcli.core.limits import IMAGE_PIXELS
from dgcli.core.log import warn
from dgcli.dataset.intensity import LEAST_CONTRAST, SIXTEEN_BITS, Extent, to_bytes
from dgcli.dataset.manifest import Decoding, Scale

# Pillow picks a reader by a file's contents, and some of those not listed here start programs.
_HEIF_START = re.compile(rb"....ftyp(he|mif|msf)", re.DOTALL)
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000")
_SIXTEEN_BIT_COLOUR = re.compile("RGB[AX]?;16[BLN]")
_MAX_MISSING_SHARE = 0.5
_MAX_WARNINGS = 5
_LARGE_PIXELS = 2**25
"""A larger image is shrunk as it is converted, since each copy in RGB takes four bytes for a pixel."""
_SHRUNK_PIXELS = 4096**2
_TILE_SIDE = 512
TOO_LARGE = f"it is over the limit of {IMAGE_PIXELS // 1_000_000} megapixels"

_warned: set[Path] = set()


class _TruncationSwitch:
    """Stands in for Pillow's global `LOAD_TRUNCATED_IMAGES` while any thread decodes, with a value for each thread.

    Other threads see the value that the calling program had set, and it is put back afterwards.
    """

    def __init__(self) -> None:
        self._local = threading.local()
        self._lock = threading.Lock()
        self._active_threads = 0
        self._original = False

    def __bool__(self) -> bool:
        return bool(getattr(self._local, "on", self._original))

    @contextlib.contextmanager
    def set_to(self, on: bool) -> Iterator[None]:
        with self._lock:
            if not self._active_threads:
                self._original = ImageFile.LOAD_TRUNCATED_IMAGES
                vars(ImageFile)["LOAD_TRUNCATED_IMAGES"] = self
            self._active_threads += 1
        try:
            self._local.on = on
            yield
        finally:
            vars(self._local).clear()
            with self._lock:
                self._active_threads -= 1
                if not self._active_threads:
                    ImageFile.LOAD_TRUNCATED_IMAGES = self._original


_load_truncated = _TruncationSwitch()


class Unreadable(UserError):
    """An image that cannot be read, and the reason."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.reason}. Replace or remove it."


class Decoded(NamedTuple):
    """An RGB image, and what decoding it showed about its file."""

    image: Image.Image
    truncated: bool
    extent: Extent | None = None
    """The range of the original values, if they have more than 8 bits."""
    more_pages: bool = False
    """Whether it is the first of several pages of a TIFF."""


def open_rgb(
    path: Path, decoding: Decoding = "faithful", scale: Scale | None = None, content: bytes | None = None
) -> Image.Image:
    """Returns the image that `decode` gives, and warns if it is truncated or loses its contrast on `scale`."""
    image, truncated, extent, _ = decode(path, decoding, scale, content)
    if truncated:
        _warn_once(path, "is truncated, and was decoded as far as it goes")
    elif extent and extent.low < extent.high and extent.levels_on(scale) < LEAST_CONTRAST:
        black, white = extent.range_on(scale)
        values = f"{extent.low:g} to {extent.bright:g}"
        _warn_once(path, f"has no contrast: its values, {values}, are read on a scale of {black:g} to {white:g}")
    return image


def _warn_once(path: Path, problem: str) -> None:
    if path not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(path)
        warn(f"{path} {problem}.")


def decode(path: Path, decoding: Decoding, scale: Scale | None = None, content: bytes | None = None) -> Decoded:
    """Decodes an image to RGB, as far as it goes if it is truncated. Safe to call from several threads.

    Args:
        scale: The dataset's scale for images of more than 8 bits.
        content: The file's bytes, if they are in memory. `path` then only names it in errors.

    Raises:
        Unreadable: If the file is missing, damaged, too large or no image.
    """
    try:
        if content is None and not stat.S_ISREG(Path(path).stat().st_mode):
            raise Unreadable(path, "it is not an ordinary file")
        try:
            return _decode(path, decoding, scale, content, tolerant=False)
        except (OSError, SyntaxError):
            return _decode(path, decoding, scale, content, tolerant=True)
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        pillow_limit = 2 * (Image.MAX_IMAGE_PIXELS or IMAGE_PIXELS)  # up to twice its setting, Pillow only warns
        reason = "it is over the limit that this program set in PIL.Image.MAX_IMAGE_PIXELS"
        raise Unreadable(path, reason if pillow_limit < IMAGE_PIXELS else TOO_LARGE) from None
    except UnidentifiedImageError:
        raise Unreadable(path, "it is not an image in a known format") from None
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise Unreadable(path, reason) from None


@functools.cache
def _available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    """Opens an image, and reads only its header."""
    try:
        return Image.open(file, formats=_available_formats())
    except UnidentifiedImageError:
        file.seek(0)
        if not _HEIF_START.match(file.read(12)):
            raise
        require_extra("heic", "HEIC")
        import pillow_heif

        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise
        return pillow_heif.HeifImageFile(file)  # registering it would change what the caller's Pillow opens


def may_exceed_eight_bits(path: str) -> bool:
    """Returns whether a file's first bytes are those of a TIFF, Netpbm, JPEG 2000 or 16-bit PNG image."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib would double the time for small files)
        start = file.read(25)
    if start.startswith(b"\x89PNG"):
        return start.endswith(b"\x10")  # the bit depth
    return start.startswith((b"II", b"MM", b"P", b"\xffO")) or start[4:6] == b"jP"


def _decode(path: Path, decoding: Decoding, scale: Scale | None, content: bytes | None, *, tolerant: bool) -> Decoded:
    """Makes one attempt at decoding. Only a `tolerant` one accepts a truncated file."""
    file = Path(path).open("rb") if content is None else io.BytesIO(content)  # noqa: SIM115
    with file, _load_truncated.set_to(tolerant):
        image = _open(file)
        if image.width * image.height > IMAGE_PIXELS:
            raise Unreadable(path, TOO_LARGE)
        high_bytes_suffice = decoding == "domainbed" or (scale and scale.integer == SIXTEEN_BITS)
        raw_mode = None if high_bytes_suffice else _sixteen_bit_colour_mode(image)
        more_pages = image.format == "TIFF" and getattr(image, "is_animated", False)
        image.load()
        low_bytes = _read_low_bytes(file, raw_mode) if raw_mode else None
    if decoding == "domainbed":
        return Decoded(_plain_rgb(image), truncated=tolerant)
    if tolerant and _missing_share(image) > _MAX_MISSING_SHARE:
        raise Unreadable(path, "it is truncated or damaged, and over half of it is missing")
    rgb, extent = as_displayed(image, scale, low_bytes)
    return Decoded(rgb, truncated=tolerant, extent=extent, more_pages=more_pages)


def as_displayed(
    image: Image.Image, scale: Scale | None, low_bytes: Image.Image | None = None
) -> tuple[Image.Image, Extent | None]:
    """Converts an image to what a viewer shows: upright, in 8-bit sRGB, on white. Rotates `image` in place.

    An image of over `_LARGE_PIXELS` is also shrunk, by a whole factor, to about `_SHRUNK_PIXELS` or fewer.

    Args:
        low_bytes: The low bytes of a 16-bit colour image, of which `image` has the high ones.

    Returns:
        The RGB image, and the range of its original values if they have more than 8 bits.
    """
    if image.width * image.height > _LARGE_PIXELS:
        return _shrink_as_displayed(image, scale, low_bytes)
    for layer in filter(None, (image, low_bytes)):
        with contextlib.suppress(Exception):  # viewers, too, show an image with damaged EXIF data unrotated
            ImageOps.exif_transpose(layer, in_place=True)
    eight_bits, extent = _to_eight_bits(image, low_bytes, scale)
    return _on_white(eight_bits, image.info.get("icc_profile")), extent


def _shrink_as_displayed(
    image: Image.Image, scale: Scale | None, low_bytes: Image.Image | None
) -> tuple[Image.Image, Extent | None]:
    """Converts and shrinks a large image one tile at a time, so that no copy of it has its full size."""
    factor = math.ceil(math.sqrt(image.width * image.height / _SHRUNK_PIXELS))
    side = factor * _TILE_SIDE

    def tiles() -> Iterator[tuple[tuple[int, int], Image.Image, Image.Image | None]]:
        for top in range(0, image.height, side):
            for left in range(0, image.width, side):
                box = (left, top, min(left + side, image.width), min(top + side, image.height))
                yield (left // factor, top // factor), image.crop(box), low_bytes.crop(box) if low_bytes else None

    extent = None
    if _is_deep(image, low_bytes):
        values = (_deep_values(tile, low_tile) for _, tile, low_tile in tiles())
        extent = Extent.of_tiles(values, floating=image.mode == "F")
    shrunk = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for corner, tile, low_tile in tiles():
        eight_bits, _ = _to_eight_bits(tile, low_tile, scale, extent)
        shrunk.paste(_on_white(eight_bits, image.info.get("icc_profile")).reduce(factor), corner)
    with contextlib.suppress(Exception):  # damaged EXIF data
        shrunk.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(shrunk, in_place=True)
    return shrunk, extent


def _sixteen_bit_colour_mode(image: ImageFile.ImageFile) -> str | None:
    """Returns the raw mode of a 16-bit colour image, such as `RGB;16B`. Pillow forgets it on loading the image."""
    match = _SIXTEEN_BIT_COLOUR.search(str(image.tile[0].args)) if image.tile else None
    return match[0] if match else None


def _read_low_bytes(file: BinaryIO, raw_mode: str) -> Image.Image:
    """Returns the low bytes of a 16-bit colour image.

    Pillow keeps only the high byte of each value. Told the opposite byte order, it keeps the low one.
    """
    image = _open(file)
    opposite = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    image.tile = [
        tile._replace(args=(opposite, *tile.args[1:]) if isinstance(tile.args, tuple) else opposite)
        for tile in image.tile
    ]
    image.load()
    return image


def _missing_share(image: Image.Image) -> float:
    """Returns the share of a truncated image's rows that are missing, which decoders fill with one colour."""
    strip = np.asarray(image.resize((min(image.width, 64), image.height), Image.Resampling.NEAREST))
    if image.format == "BMP":  # stored from the bottom up, so the top is missing
        fill = 0
    else:
        fill = strip[-1, -1]
        strip = strip[::-1]
    is_filled = (strip == fill).reshape(image.height, -1).all(axis=1)
    return float(np.logical_and.accumulate(is_filled).mean())


def _plain_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "P" and isinstance(image.info.get("transparency"), bytes):
        image = image.convert("RGBA")  # the same colours, without Pillow's warning
    return image.convert("RGB")


def _is_deep(image: Image.Image, low_bytes: Image.Image | None) -> bool:
    return low_bytes is not None or image.mode == "F" or image.mode.startswith("I")


def _deep_values(image: Image.Image, low_bytes: Image.Image | None) -> np.ndarray:
    if low_bytes:
        return (256 * np.asarray(image, np.float32) + np.asarray(low_bytes))[:, :, :3]
    return np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)


def _to_eight_bits(
    image: Image.Image, low_bytes: Image.Image | None, scale: Scale | None, extent: Extent | None = None
) -> tuple[Image.Image, Extent | None]:
    """Returns the image in 8 bits, and the range of its values if they had more. A tile takes its image's `extent`."""
    if not _is_deep(image, low_bytes):
        return image, None
    values = _deep_values(image, low_bytes)
    extent = extent or Extent.of(values, floating=image.mode == "F")
    black, white = extent.range_on(scale)
    if low_bytes and (black, white) == SIXTEEN_BITS:
        return image, extent
    transparent_value = image.info.get("transparency")
    if isinstance(transparent_value, int):
        values[values == transparent_value] = white
    scaled = Image.fromarray(to_bytes(values, black, white))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled, extent


def _on_white(image: Image.Image, profile: object) -> Image.Image:
    """Returns the image in sRGB, over a white background if it has transparency."""
    if not image.has_transparency_data:
        return _to_srgb(image, profile)
    rgba = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(_to_srgb(rgba.convert("RGB"), profile), mask=rgba.getchannel("A"))
    return white


def _to_srgb(image: Image.Image, profile: object) -> Image.Image:
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _srgb_transform(profile, image.mode) if profile and isinstance(profile, bytes) else None
    return transform.apply(image) if transform else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from an embedded colour profile to sRGB, or None if that is sRGB already or damaged."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):  # viewers ignore such a profile too
        return None
