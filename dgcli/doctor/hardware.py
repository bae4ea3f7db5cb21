"""Checking that each device computes, in each precision."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

import torch

from dgcli.core import devices
from dgcli.core.kernels import PRECISIONS, kernel_fault
from dgcli.core.memory import usable_memory
from dgcli.core.process import usable_cores
from dgcli.doctor.finding import Finding
from dgcli.doctor.wheels import gpus_of_driver, wheel_advice

_REINSTALL = "pip install --force-reinstall torch torchvision, from one source"


def examine_devices(name: str) -> Iterator[Finding]:
    device = devices.find_device(name)
    machine = f"{usable_cores()} cores, {usable_memory() / 2**30:.0f} GiB of memory"
    try:
        state = f"{devices.describe(device)}, {devices.fastest_precision(device)}, {machine}"
    except RuntimeError:  # its kernels say why
        state = f"{device}, {machine}"
    yield Finding("device", state, _unseen_gpu() if name == "auto" and device.type == "cpu" else None)
    every = devices.usable_gpus() if name.lower() in ("auto", "cuda") else []
    for own in map(torch.device, every) if every else [device]:
        yield from _kernels(own)


def _unseen_gpu() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    if not (gpus := gpus_of_driver()):
        return "Neither PyTorch nor nvidia-smi finds a GPU. Update the NVIDIA driver, or in Docker, add --gpus all"
    gpu, visible = gpus[0], os.environ.get("CUDA_VISIBLE_DEVICES")
    fix = wheel_advice(gpu.capability, gpu.driver, torch.version.cuda)
    if visible is not None:
        fix = f"CUDA_VISIBLE_DEVICES is {visible!r}, which may hide it" + (f". Also: {fix}" if fix else "")
    return (
        f"PyTorch does not see the {gpu.name}. {fix or 'This build suits it, so restart the machine or the container'}"
    )


def _kernels(device: torch.device) -> Iterator[Finding]:
    if fault := kernel_fault(device):
        yield Finding(f"kernels on {device}", f"float32 fails: {fault}", _remedy(device, fault))
        return
    states, fix = ["float32 works"], None
    for precision in PRECISIONS[1:]:
        native = devices.has_precision(device, precision)
        if fault := kernel_fault(device, precision):
            states.append(f"{precision} fails: {fault}" if native else f"no {precision}")
            fix = f"Train with --set precision=float32, or: {_remedy(device, fault)}" if native else fix
        else:
            states.append(f"{precision} works" + ("" if native else " but is not used by default"))
    yield Finding(f"kernels on {device}", "; ".join(states), fix)


def _remedy(device: torch.device, fault: str) -> str:
    if devices.is_out_of_memory(RuntimeError(fault)):
        return "Its memory is full. Stop the programs that use it, or choose another --device"
    if device.type == "mps":
        return "Update macOS, and run pip install --upgrade torch torchvision. Until then, use --device cpu"
    if device.type == "cpu" or torch.version.hip:
        return _REINSTALL
    listed = gpus_of_driver()
    capability, driver = (listed[0].capability, listed[0].driver) if listed else (None, None)
    with suppress(RuntimeError):
        capability = float("{}.{}".format(*torch.cuda.get_device_capability(device)))
    advice = wheel_advice(capability, driver, torch.version.cuda) if capability else None
    return (
        advice
        or f"{_REINSTALL}. If it still fails, check the GPU with nvidia-smi, and hide it with CUDA_VISIBLE_DEVICES"
    )
