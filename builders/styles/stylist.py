"""Running a style model quickly: one image to a core on a CPU, batches of one size on a GPU."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from dgcli.core.devices import has_bfloat16, is_out_of_memory, memory_format
from dgcli.core.errors import DgcliError
from dgcli.core.process import usable_cores

_SMALLEST_SIDE = 32  # WCT's deepest level needs two pixels to reflect
_GPU_BATCH_PIXELS = 2_000_000
_GPU_THREADS = 3  # while one waits for the GPU, the others read and write files


def fastest_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def arithmetic(device: torch.device) -> dict[str, str]:
    """What decides the rounding of a new domain's images on this device, as its recipe records it."""
    precision = {"precision": str(fastest_dtype(device)).removeprefix("torch.")}
    return {**precision, "layers": "rearranged"} if device.type == "cpu" else precision


def styling_threads(device: torch.device) -> int:
    return usable_cores() if device.type == "cpu" else _GPU_THREADS


@contextmanager
def suggesting_the_cpu(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # MPS has no class of its own for it
        if device.type == "cpu" or not is_out_of_memory(error):
            raise
        raise DgcliError(f"{device} ran out of memory. Free it, or use --device cpu.") from None


class Stylist:
    """Styles images of any size, and gives each back at its own size."""

    def __init__(
        self, network: Any, device: torch.device, dtype: torch.dtype | None = None, rearranged: bool | None = None
    ) -> None:
        dtype, network = dtype or fastest_dtype(device), copy.deepcopy(network)
        if device.type == "cpu" if rearranged is None else rearranged:
            network.rearrange()
        self.network = network.to(device, dtype, memory_format=memory_format(device)).eval()
        self.device = device
        self.precision = str(dtype).removeprefix("torch.")
        self.threads = styling_threads(device)
        self.batch_pixels = 0 if device.type == "cpu" else _GPU_BATCH_PIXELS

    def _padded(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = (max(side + -side % self.network.multiple, _SMALLEST_SIDE) for side in size)
        return width, height

    def batches(self, sizes: Mapping[str, tuple[int, int]]) -> Iterator[list[str]]:
        """Names that can be styled together. No image is padded to fit another, which would change its statistics."""
        alike = defaultdict(list)
        for name, size in sizes.items():
            alike[self._padded(size)].append(name)
        for (width, height), names in alike.items():
            count = max(self.batch_pixels // (width * height), 1)
            yield from (names[start : start + count] for start in range(0, len(names), count))

    def __call__(self, images: Sequence[Image.Image]) -> list[Image.Image]:
        width, height = self._padded(images[0].size)
        padded = [
            np.pad(np.asarray(image), ((0, height - image.height), (0, width - image.width), (0, 0)), mode="reflect")
            for image in images
        ]
        with suggesting_the_cpu(self.device), torch.inference_mode():
            levels = torch.from_numpy(np.stack(padded)).to(self.device).permute(0, 3, 1, 2).float()
            levels = levels.contiguous(memory_format=memory_format(self.device))
            styled = self.network(levels).clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
        return [Image.fromarray(out[: old.height, : old.width]) for old, out in zip(images, styled, strict=True)]
