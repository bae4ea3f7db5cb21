"""Decoding an image file to RGB, as DomainBed does or as a person sees it."""

import contextlib
import functools
import io
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from dgcli.core.errors import UserError
from dgcli.core.limits import IMAGE_PIXELS
from dgcli.core.log import warn
from dgcli.dataset.intensity import LEAST_CONTRAST, SIXTEEN_BITS, Extent, to_bytes
from dgcli.dataset.manifest import Decoding, Scale

# Pillow goes by a file's contents, and some of its other readers start programs.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "JPEG2000")
_WIDE_COLOUR = re.compile("RGB[AX]?;16[BLN]")
_MOST_MISSING = 0.5
_MOST_WARNINGS = 5
TOO_LARGE = f"it is over the limit of {IMAGE_PIXELS // 1_000_000} megapixels"

_warned: set[Path] = set()


class _Tolerance:
    """Pillow's switch for cut files is one global. While we decode, this stands in for it with a value per thread."""

    def __init__(self) -> None:
        self._thread, self._lock = threading.local(), threading.Lock()
        self._decoding, self._callers_value = 0, False

    def __bool__(self) -> bool:
        return bool(getattr(self._thread, "on", self._callers_value))

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        with self._lock:
            if not self._decoding:
                self._callers_value, vars(ImageFile)["LOAD_TRUNCATED_IMAGES"] = ImageFile.LOAD_TRUNCATED_IMAGES, self
            self._decoding += 1
        try:
            self._thread.on = on
            yield
        finally:
            vars(self._thread).clear()
            with self._lock:
                self._decoding -= 1
                if not self._decoding:
                    ImageFile.LOAD_TRUNCATED_IMAGES = self._callers_value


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
    extent: Extent | None = None
    """Only for an image of more than 8 bits."""
    more_pages: bool = False


def open_rgb(
    path: Path, decoding: Decoding = "faithful", scale: Scale | None = None, content: bytes | None = None
) -> Image.Image:
    """The image at `path`, or the one in `content` that `path` only names. Safe to call from several threads."""
    image, truncated, extent, _ = decode(path, decoding, scale, content)
    if truncated:
        _warn_once(path, "is truncated, and was decoded as far as it goes")
    elif extent and extent.low < extent.high and extent.levels_on(scale) < LEAST_CONTRAST:
        black, white = extent.range_on(scale)
        values = f"{extent.low:g} to {extent.bright:g}"
        _warn_once(path, f"has no contrast: its values, {values}, are read on a scale of {black:g} to {white:g}")
    return image


def _warn_once(path: Path, problem: str) -> None:
    if path not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(path)
        warn(f"{path} {problem}.")


def decode(path: Path, decoding: Decoding, scale: Scale | None = None, content: bytes | None = None) -> Decoded:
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
        callers_is_lower = 2 * (Image.MAX_IMAGE_PIXELS or IMAGE_PIXELS) < IMAGE_PIXELS
        reason = "it is over the limit that this program set in PIL.Image.MAX_IMAGE_PIXELS"
        raise Unreadable(path, reason if callers_is_lower else TOO_LARGE) from None
    except UnidentifiedImageError:
        raise Unreadable(path, "it is not an image in a known format") from None
    except Exception as error:  # Pillow's readers raise many kinds on a damaged file
        raise Unreadable(path, getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    """Reads only the header."""
    try:
        return Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        import pillow_heif

        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise
        return pillow_heif.HeifImageFile(file)  # registering it would change what the caller's Pillow opens


def may_exceed_eight_bits(path: str) -> bool:
    """Judged by the first bytes alone: TIFF, Netpbm, JPEG 2000, or a PNG that says so."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib would double the time for small files)
        start = file.read(25)
    if start.startswith(b"\x89PNG"):
        return start.endswith(b"\x10")
    return start.startswith((b"II", b"MM", b"P", b"\xffO")) or start[4:6] == b"jP"


def _decode(path: Path, decoding: Decoding, scale: Scale | None, content: bytes | None, *, tolerant: bool) -> Decoded:
    with _tolerance.switched(tolerant), Path(path).open("rb") if content is None else io.BytesIO(content) as file:
        image = _open(file)
        if image.width * image.height > IMAGE_PIXELS:
            raise Unreadable(path, TOO_LARGE)
        high_bytes_suffice = decoding == "domainbed" or (scale and scale.integer == SIXTEEN_BITS)
        wide = not high_bytes_suffice and image.tile and _WIDE_COLOUR.search(str(image.tile[0].args))
        more_pages = image.format == "TIFF" and getattr(image, "is_animated", False)
        image.load()
        low_bytes = _low_bytes(file, wide[0]) if wide else None
    if decoding == "domainbed":
        return Decoded(_plain_rgb(image), tolerant)
    if tolerant and _missing_share(image) > _MOST_MISSING:
        raise Unreadable(path, "it is truncated or damaged, and over half of it is missing")
    seen, extent = as_seen(image, scale, low_bytes)
    return Decoded(seen, tolerant, extent, more_pages)


def as_seen(
    image: Image.Image, scale: Scale | None, low_bytes: Image.Image | None = None
) -> tuple[Image.Image, Extent | None]:
    """Upright, in 8-bit sRGB, on white. `image` itself is turned."""
    for layer in filter(None, (image, low_bytes)):
        with contextlib.suppress(Exception):  # viewers, too, show an image with damaged EXIF data unrotated
            ImageOps.exif_transpose(layer, in_place=True)
    eight_bits, extent = _to_eight_bits(image, low_bytes, scale)
    return _on_white(eight_bits, image.info.get("icc_profile")), extent


def _low_bytes(file: BinaryIO, raw_mode: str) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    image = _open(file)
    opposite = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    image.tile = [
        tile._replace(args=(opposite, *tile.args[1:]) if isinstance(tile.args, tuple) else opposite)
        for tile in image.tile
    ]
    image.load()
    return image


def _missing_share(image: Image.Image) -> float:
    """Decoders fill the rows that a cut file lacks with one colour."""
    column = np.asarray(image.resize((min(image.width, 64), image.height), Image.Resampling.NEAREST))
    filled = (column == column[-1, -1]).reshape(image.height, -1).all(axis=1)
    # BMP files store their rows from the bottom up.
    if image.format == "BMP":
        filled = (column == 0).reshape(image.height, -1).all(axis=1)[::-1]
    return float(np.logical_and.accumulate(filled[::-1]).mean())


def _plain_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "P" and isinstance(image.info.get("transparency"), bytes):
        image = image.convert("RGBA")  # the same colours, without Pillow's warning
    return image.convert("RGB")


def _to_eight_bits(
    image: Image.Image, low_bytes: Image.Image | None, scale: Scale | None
) -> tuple[Image.Image, Extent | None]:
    if low_bytes:
        values = (256 * np.asarray(image, np.float32) + np.asarray(low_bytes))[:, :, :3]
    elif image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    else:
        return image, None
    extent = Extent.of(values, floating=image.mode == "F")
    black, white = extent.range_on(scale)
    if low_bytes and (black, white) == SIXTEEN_BITS:
        return image, extent
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = white
    scaled = Image.fromarray(to_bytes(values, black, white))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled, extent


def _on_white(image: Image.Image, profile: object) -> Image.Image:
    if not image.has_transparency_data:
        return _to_srgb(image, profile)
    layers = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(_to_srgb(layers.convert("RGB"), profile), mask=layers.getchannel("A"))
    return white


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
