"""Cropping, resizing and recolouring pixels. The batched functions run on any device and never wait for it."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dgcli.core.devices import memory_format
from dgcli.data.transforms import Colours, Preprocessing, TransformDraws

_LUMA = (0.299, 0.587, 0.114)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


def upload(values: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Host values on the device. Pinned memory keeps the copy from waiting for the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def crop_and_resize_one(image: Image.Image, draws: TransformDraws, row: int) -> np.ndarray:
    """Crop, resize, flip and turn one image with Pillow. The result is H x W x 3 bytes."""
    box, size = draws.box(row, *image.size), (draws.size, draws.size)
    if draws.cuts_first:
        image = image.crop(box).resize(size, Image.Resampling.BILINEAR)
    else:
        image = image.resize(size, Image.Resampling.BILINEAR, box=box)
    if draws.flip[row]:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.rot90(np.asarray(image), draws.turns[row])


def crop_and_resize_batch(images: Tensor, draws: TransformDraws) -> Tensor:
    """The same for N x H x W x 3 bytes, as two matrix products. The result is N x 3 x S x S, 0 to 255."""
    count, height, width, _ = images.shape
    boxes = upload(np.array([draws.box(row, width, height) for row in range(count)]), images.device, torch.float32)
    across = _bilinear_weights(boxes[:, 0], boxes[:, 2], width, draws)
    down = _bilinear_weights(boxes[:, 1], boxes[:, 3], height, draws)
    across = torch.where(upload(draws.flip, images.device)[:, None, None], across.flip(1), across)
    planes = images.permute(0, 3, 1, 2).float().reshape(count, 3 * height, width)
    cropped = down[:, None] @ (planes @ across.mT).view(count, 3, height, draws.size)
    for turns in np.unique(draws.turns[draws.turns > 0]):
        rows = upload(np.flatnonzero(draws.turns == turns), images.device)
        cropped[rows] = cropped[rows].rot90(int(turns), (2, 3))
    return cropped.round_()


def _bilinear_weights(start: Tensor, stop: Tensor, length: int, draws: TransformDraws) -> Tensor:
    """N x S x length: Pillow's triangle filter, which widens when it shrinks an image."""
    start, stop = start[:, None, None], stop[:, None, None]
    scale = (stop - start) / draws.size
    centres = start + (torch.arange(draws.size, device=start.device)[:, None] + 0.5) * scale
    pixels = torch.arange(length, device=start.device) + 0.5
    weights = (1 - (pixels - centres).abs() / scale.clamp(min=1)).clamp_(min=0)
    if draws.cuts_first:
        weights *= (pixels > start) & (pixels < stop)
    return weights / weights.sum(2, keepdim=True)


def recolour(images: Tensor, colours: Colours) -> Tensor:
    """Colour jitter and greyscale in place, each image with its own factors and order. Values are 0 to 1."""
    factors = upload(colours.factors, images.device, images.dtype)[:, :, None, None, None]
    for position in range(4):
        for change in range(4):
            if len(chosen := np.flatnonzero(colours.order[:, position] == change)):
                rows = upload(chosen, images.device)
                images[rows] = _change(images[rows], change, factors[rows, change])
    if colours.grey.any():
        rows = upload(np.flatnonzero(colours.grey), images.device)
        images[rows] = _luma(images[rows]).expand(-1, 3, -1, -1)
    return images


def recolour_each(images: Tensor, colours: Colours) -> Tensor:
    """`recolour` for a CPU, where one image at a time stays in the processor's cache."""
    for image, factors, order, grey in zip(images.split(1), colours.factors, colours.order, colours.grey, strict=True):
        for change in order:
            _change(image, change, float(factors[change]))
        if grey:
            image.copy_(_luma(image))
    return images


def _change(images: Tensor, change: int, factor: Tensor | float) -> Tensor:
    if change == _HUE:
        return _shift_hue(images, factor)
    if change == _BRIGHTNESS:
        return images.mul_(factor).clamp_(0, 1)
    grey = _luma(images) if change == _SATURATION else _luma(images.mean((2, 3), keepdim=True))
    return images.mul_(factor).add_(grey.mul_(1 - factor)).clamp_(0, 1)


def _luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def _shift_hue(images: Tensor, shift: Tensor | float) -> Tensor:
    """Turn the hue in place, in arithmetic alone: on a CPU, selections are several times slower."""
    red, green, blue = images.split(1, dim=1)
    lesser = torch.minimum(green, blue)
    top = torch.maximum(torch.maximum(red, green), blue)
    bottom = torch.minimum(red, lesser)
    chroma = top - bottom
    # Along the colour hexagon from red, one other channel rises, red falls, and the last rises: three sixths of a turn.
    walked = (torch.maximum(green, blue) - bottom).add_(top - red).add_(lesser - bottom)
    hue = walked.div_(chroma.clamp(min=1e-12)).copysign_(green - blue).div_(6).add_(shift)
    for channel, own_hue in ((red, 0), (green, 1 / 3), (blue, 2 / 3)):
        away = hue - own_hue
        faded = away.sub_(away.round()).abs_().mul_(6).sub_(1).clamp_(0, 1)
        torch.addcmul(top, chroma, faded, value=-1, out=channel)
    return images


def finish(cropped: Tensor, draws: TransformDraws, preprocessing: Preprocessing) -> Tensor:
    """From cropped and resized N x 3 x S x S values of 0 to 255 to the network's input."""
    images = cropped.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    if draws.colours is not None:
        (recolour_each if images.device.type == "cpu" else recolour)(images, draws.colours)
    return normalize(images, preprocessing)


def from_bytes(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """From N x S x S x 3 bytes to the backbone's input."""
    return normalize(pixels.permute(0, 3, 1, 2).float().contiguous() / 255, preprocessing)


def normalize(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """From N x 3 x S x S values of 0 to 1 to the backbone's input, in place."""
    if preprocessing.transform == "rxrx1":
        std, mean = torch.std_mean(images, (2, 3), keepdim=True)
        std = std.masked_fill(std < 1e-7, 1)
    else:
        statistics = upload(np.array([preprocessing.mean, preprocessing.std]), images.device, torch.float32)
        mean, std = statistics[:, :, None, None]
    return images.sub_(mean).div_(std).contiguous(memory_format=memory_format(images.device))
