"""Choosing a device and a precision, and torch's global state."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from dgcli.core import cgroups
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.memory import available_memory
from dgcli.core.process import thread_limit


def usable_gpus() -> list[str]:
    """`device_count` alone also counts GPUs that cannot start, as under an old driver."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []


def find_device(name: str) -> torch.device:
    present = [*usable_gpus(), *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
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
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def one_core_per_call() -> Iterator[None]:
    """Cores that each take whole images never wait for one another, and their number changes no result."""
    with _threads(1):
        yield


def choose_device(name: str) -> torch.device:
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    return device


def fastest_precision(device: torch.device) -> str:
    if has_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7 else "float32"


def has_precision(device: torch.device, precision: str) -> bool:
    """In hardware. A GPU with bfloat16 has float16 too."""
    fastest = fastest_precision(device)
    return precision in ("float32", fastest) or (device.type, precision, fastest) == ("cuda", "float16", "bfloat16")


def autocast(device: torch.device, precision: str) -> torch.autocast:
    half = torch.float16 if precision == "float16" else torch.bfloat16
    return torch.autocast(device.type, half, enabled=precision != "float32")


def memory_format(device: torch.device) -> torch.memory_format:
    """On MPS, channels-last batch norm crashes or gives wrong gradients (pytorch/pytorch#175189, #188371)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def release_memory(device: torch.device) -> None:
    """A learner and its methods refer to each other, so only a collection frees their tensors."""
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()


def free_memory(device: torch.device) -> int:
    """The bytes that new tensors can take, which include what PyTorch has cached for them."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        # The share is below 1 after `torch.cuda.set_per_process_memory_fraction`.
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return max(min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device), 0)
    if device.type == "mps":  # it shares the machine's memory, and macOS recommends only a part of that
        allowed = min(available_memory() + torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory())
        return max(allowed - torch.mps.current_allocated_memory(), 0)
    return available_memory()


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def seed_torch(seed: int, device: torch.device) -> None:
    # `torch.manual_seed` visits every kind of device, which costs a tenth of a frozen step.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def _within_core_limit() -> Iterator[None]:
    """torch starts a thread for each of the machine's cores, and in a container they would queue for its few."""
    before, limit = torch.get_num_threads(), cgroups.core_limit()
    with _threads(limit) if limit and limit < before and not thread_limit() else nullcontext():
        yield


@contextmanager
def restoring_torch_state() -> Iterator[None]:
    """Around a public function, so that its caller finds torch's generators and switches as they were."""
    cuda, benchmark = torch.cuda.is_available(), torch.backends.cudnn.benchmark
    kind, count = ("mps", 1) if torch.backends.mps.is_available() else ("cuda", cuda * torch.cuda.device_count())
    try:
        with (
            torch.random.fork_rng(range(count), device_type=kind),
            torch.cuda.device(torch.cuda.current_device() if cuda else -1),
            _within_core_limit(),
        ):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


def is_out_of_memory(error: BaseException) -> bool:
    # cuDNN and cuBLAS allocate for themselves, and MPS refuses one large buffer in words of its own.
    words = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "Invalid buffer size")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


class OutOfMemory(DgcliError):
    pass


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            "The device ran out of memory. Close other programs that use it, choose another --device, "
            "or use a smaller backbone or image size."
        ) from error
