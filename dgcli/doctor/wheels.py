"""Which build of PyTorch suits an NVIDIA GPU and its driver."""

import re
import subprocess
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: float
    driver: int


class _Build(NamedTuple):
    tag: str
    oldest: float
    newest: float
    """The compute capabilities that it has kernels for."""
    driver: int
    """The oldest that runs it."""


_BUILDS = (
    _Build("cu130", 7.5, float("inf"), 580),
    _Build("cu126", 5.0, 9.0, 525),
    _Build("cu128", 10.0, 12.0, 570),
    _Build("cu118", 5.0, 9.0, 450),
)


def gpus_of_driver() -> list[Gpu]:
    """As the driver lists them, whether or not PyTorch can use them."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, errors="replace", timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"^(.+), (\d+\.\d+), (\d+)\.", listed, re.MULTILINE)
    return [Gpu(name, float(capability), int(driver)) for name, capability, driver in rows]


def wheel_advice(capability: float, driver: int | None, installed_cuda: str | None) -> str | None:
    """None if the installed build is one that suits the GPU, so that the fault lies elsewhere."""
    with_kernels = [build for build in _BUILDS if build.oldest <= capability <= build.newest]
    if not with_kernels:
        return f"No PyTorch that dgcli supports has kernels for compute capability {capability}. Use --device cpu"
    suitable = [build for build in with_kernels if driver is None or driver >= build.driver]
    if any(build.tag == f"cu{(installed_cuda or '').replace('.', '')}" for build in suitable):
        return None
    build = (suitable or with_kernels)[0]
    first = "" if suitable else f"Update the NVIDIA driver from {driver} to {build.driver} or later, then: "
    return f"{first}pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build.tag}"
