"""What this machine computes on. Importing this imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from builders.base.errors import UserError


def find_device(name: str) -> torch.device:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    present = [*cards, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    chosen = {"auto": present[0], "cuda": "cuda:0"}.get(name.lower(), name.lower())
    if chosen not in present:
        raise UserError(
            f"--device {name} is not on this machine, or CUDA_VISIBLE_DEVICES hides it. "
            f"Choose from: auto, {', '.join(present)}; or run `dgcli doctor`."
        )
    return torch.device(chosen)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware, that is; emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


@contextmanager
def one_core_per_call() -> Iterator[None]:
    """Cores that each take whole images never wait for one another, and their number changes no result."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
