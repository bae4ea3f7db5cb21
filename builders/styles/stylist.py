"""Running a style model quickly: one image to a core on a CPU, batches of one size on a GPU."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from builders.base.errors import DgcliError, UserError
from builders.base.places import usable_cores

_SMALLEST_SIDE = 32  # WCT's deepest level needs two pixels to reflect
_GPU_BATCH_PIXELS = 2_000_000
_GPU_THREADS = 3  # while one waits for the card, the others read and write files


def choose_device(name: str) -> torch.device:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = [*(["cuda", *cards] if cards else []), *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    if name.lower() not in ("auto", *present):
        raise UserError(f"--device {name} is not on this machine. Choose from: auto, {', '.join(present)}.")
    return torch.device(present[0] if name.lower() == "auto" else name.lower())


def fastest_type(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has instructions for it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if native else torch.float32


class Stylist:
    """Styles images of any size, and gives each back at its own size."""

    def __init__(self, network: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
        dtype = dtype or fastest_type(device)
        self.network = network.to(device, dtype, memory_format=torch.channels_last).eval()
        self.device = device
        self.precision = str(dtype).removeprefix("torch.")
        self.threads = usable_cores() if device.type == "cpu" else _GPU_THREADS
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
        try:
            with torch.inference_mode():
                levels = torch.from_numpy(np.stack(padded)).to(self.device).permute(0, 3, 1, 2).float()
                styled = self.network(levels).clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
        except torch.OutOfMemoryError:
            raise DgcliError(f"{self.device} ran out of memory. Free it, or use --device cpu.") from None
        return [Image.fromarray(out[: old.height, : old.width]) for old, out in zip(images, styled, strict=True)]


@contextmanager
def one_core_per_call() -> Iterator[None]:
    """Cores that each take a whole image never wait for one another, and their number changes no pixel."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
