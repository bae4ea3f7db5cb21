"""Crops, resizes and recolours images. The batched functions run on any device and never wait for it."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dgcli.core.devices import memory_format
from dgcli.data.transforms import Colours, Preprocessing, TransformDraws

_LUMA = (0.299, 0.587, 0.114)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


def upload(values: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies an array to a device. Pinned memory keeps the copy from waiting for the work that is queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def crop_and_resize_one(image: Image.Image, draws: TransformDraws, row: int) -> np.ndarray:
    """Crops, resizes, flips and rotates one image with Pillow, by one row of `draws`. Returns H × W × 3 bytes."""
    box = draws.box(row, *image.size)
    size = (draws.size, draws.size)
    if draws.cuts_first:
        image = image.crop(box).resize(size, Image.Resampling.BILINEAR)
    else:
        image = image.resize(size, Image.Resampling.BILINEAR, box=box)
    if draws.flip[row]:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.rot90(np.asarray(image), draws.turns[row])


def crop_and_resize_batch(images: Tensor, draws: TransformDraws) -> Tensor:
    """Does what `crop_and_resize_one` does for N × H × W × 3 bytes, as two matrix products.

    Returns N × 3 × S × S floats of 0 to 255.
    """
    count, height, width, _ = images.shape
    device = images.device
    boxes = np.array([draws.box(row, width, height) for row in range(count)])
    left, top, right, bottom = upload(boxes, device, torch.float32).unbind(1)
    x_weights = _bilinear_weights(left, right, width, draws)
    y_weights = _bilinear_weights(top, bottom, height, draws)
    flip = upload(draws.flip, device)[:, None, None]
    x_weights = torch.where(flip, x_weights.flip(1), x_weights)

    planes = images.permute(0, 3, 1, 2).float().reshape(count, 3 * height, width)
    resized_in_x = (planes @ x_weights.mT).view(count, 3, height, draws.size)
    cropped = y_weights[:, None] @ resized_in_x
    for turns in np.unique(draws.turns[draws.turns > 0]):
        rows = upload(np.flatnonzero(draws.turns == turns), device)
        cropped[rows] = cropped[rows].rot90(int(turns), (2, 3))
    return cropped.round_()


def _bilinear_weights(start: Tensor, stop: Tensor, length: int, draws: TransformDraws) -> Tensor:
    """Returns the N × S × `length` weights of Pillow's triangle filter, which widens when it shrinks an image."""
    start = start[:, None, None]
    stop = stop[:, None, None]
    scale = (stop - start) / draws.size
    centres = start + (torch.arange(draws.size, device=start.device)[:, None] + 0.5) * scale
    pixels = torch.arange(length, device=start.device) + 0.5
    weights = (1 - (pixels - centres).abs() / scale.clamp(min=1)).clamp_(min=0)
    if draws.cuts_first:
        weights *= (pixels > start) & (pixels < stop)
    return weights / weights.sum(2, keepdim=True)


def recolour(images: Tensor, colours: Colours) -> Tensor:
    """Applies colour jitter and greyscale in place to values of 0 to 1. Each image has its own factors and order."""
    factors = upload(colours.factors, images.device, images.dtype)[:, :, None, None, None]
    for position in range(4):
        for adjustment in (_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE):
            chosen = np.flatnonzero(colours.order[:, position] == adjustment)
            if len(chosen):
                rows = upload(chosen, images.device)
                images[rows] = _adjust(images[rows], adjustment, factors[rows, adjustment])
    if colours.grey.any():
        rows = upload(np.flatnonzero(colours.grey), images.device)
        images[rows] = _luma(images[rows]).expand(-1, 3, -1, -1)
    return images


def recolour_each(images: Tensor, colours: Colours) -> Tensor:
    """Does what `recolour` does, one image at a time. That is faster on a CPU, where the image stays in its cache."""
    for image, factors, order, grey in zip(images.split(1), colours.factors, colours.order, colours.grey, strict=True):
        for adjustment in order:
            _adjust(image, adjustment, float(factors[adjustment]))
        if grey:
            image.copy_(_luma(image))
    return images


def _adjust(images: Tensor, adjustment: int, factor: Tensor | float) -> Tensor:
    """Applies one of the four colour adjustments in place."""
    if adjustment == _HUE:
        return _shift_hue(images, factor)
    if adjustment == _BRIGHTNESS:
        return images.mul_(factor).clamp_(0, 1)
    grey = _luma(images) if adjustment == _SATURATION else _luma(images.mean((2, 3), keepdim=True))
    return images.mul_(factor).add_(grey.mul_(1 - factor)).clamp_(0, 1)


def _luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def _shift_hue(images: Tensor, shift: Tensor | float) -> Tensor:
    """Shifts the hue in place by a fraction of a turn. It uses only arithmetic: masks are far slower on a CPU."""
    red, green, blue = images.split(1, dim=1)
    lesser = torch.minimum(green, blue)
    highest = torch.maximum(torch.maximum(red, green), blue)
    lowest = torch.minimum(red, lesser)
    chroma = highest - lowest
    # Along the colour hexagon from red, one other channel rises, red falls, and the last rises: three sixths of a turn.
    from_red = (torch.maximum(green, blue) - lowest).add_(highest - red).add_(lesser - lowest)
    hue = from_red.div_(chroma.clamp(min=1e-12)).copysign_(green - blue).div_(6).add_(shift)
    for channel, channel_hue in ((red, 0), (green, 1 / 3), (blue, 2 / 3)):
        offset = hue - channel_hue
        faded = offset.sub_(offset.round()).abs_().mul_(6).sub_(1).clamp_(0, 1)
        torch.addcmul(highest, chroma, faded, value=-1, out=channel)
    return images


def finish(cropped: Tensor, draws: TransformDraws, preprocessing: Preprocessing) -> Tensor:
    """Recolours and normalises cropped N × 3 × S × S values of 0 to 255, which gives the backbone's input."""
    images = to_unit_range(cropped)
    if draws.colours is not None:
        apply_colours(images, draws.colours)
    return normalize(images, preprocessing)


def apply_colours(images: Tensor, colours: Colours) -> Tensor:
    """Recolours in place, in the way that is faster on the images' device."""
    return recolour_each(images, colours) if images.device.type == "cpu" else recolour(images, colours)


def to_unit_range(images: Tensor) -> Tensor:
    """Converts N × 3 × S × S values of 0 to 255 to contiguous floats of 0 to 1. Floats may be changed in place."""
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def from_bytes(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Converts N × S × S × 3 bytes to the backbone's input."""
    return normalize(pixels.permute(0, 3, 1, 2).float().contiguous() / 255, preprocessing)


def normalize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Standardises N × 3 × S × S values of 0 to 1 in place, and returns them in the device's memory format."""
    if preprocessing.transform == "rxrx1":
        std, mean = torch.std_mean(images, (2, 3), keepdim=True)
        std = std.masked_fill(std < 1e-7, 1)
    else:
        statistics = upload(np.array([preprocessing.mean, preprocessing.std]), images.device, torch.float32)
        mean, std = statistics[:, :, None, None]
    return images.sub_(mean).div_(std).contiguous(memory_format=memory_format(images.device))
