"""Choosing a device and a precision, and setting the machine up for speed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

from builders.base.errors import DgcliError
from builders.base.hardware import find_device, has_bfloat16

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def choose_device(name: str) -> torch.device:
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif device.type == "cpu":
        _keep_freed_memory()
    return device


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would then fault their pages in again."""
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def fastest_precision(device: torch.device) -> str:
    if has_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7 else "float32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    half = torch.float16 if precision == "float16" else torch.bfloat16
    return torch.autocast(device.type, half, enabled=precision != "float32")


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def seed_torch(seed: int, device: torch.device) -> None:
    # `torch.manual_seed` visits every kind of device, which costs a tenth of a frozen step.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        words = ("out of memory", "can't allocate memory", "not enough memory")
        if not isinstance(error, MemoryError) and not any(word in str(error) for word in words):
            raise
        raise DgcliError(
            "The device ran out of memory. --set activation_checkpointing=true gives the same result in less memory; "
            "or lower --batch-size or --image-size, or use --frozen."
        ) from error
