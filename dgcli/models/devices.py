"""Choosing a device and a precision, and setting the machine up for speed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

from builders.base.errors import DgcliError, UserError

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, number = name.lower().partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (number.isdecimal() or not number):
        raise UserError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}[kind]
    if int(number or 0) >= count:
        raise UserError(
            f"Device {name!r} is not available: PyTorch sees {count} of that kind (CUDA_VISIBLE_DEVICES applies). "
            "Use --device cpu, or run `dgcli doctor`."
        )
    device = torch.device(kind, int(number or 0)) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif kind == "cpu":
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
    """Half precision only where the hardware computes in it; emulated, it is slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    if device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)():
        return "bfloat16"
    return "float32"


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
