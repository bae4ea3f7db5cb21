"""Each preset's peak memory, in a run of a few steps."""

import shutil
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from dgcli.auto import candidates
from dgcli.config.presets import presets, values_of
from dgcli.config.request import Request
from dgcli.config.resolve import resolve
from dgcli.config.run_config import AUTO
from dgcli.core import devices
from dgcli.core.errors import DgcliError
from dgcli.core.log import logger
from dgcli.dataset.manifest import Dataset
from dgcli.doctor.finding import BUG, Finding
from dgcli.doctor.made_up import made_up_dataset, offline_backbone
from dgcli.models.backbone_names import JOIN, backbone_parts
from dgcli.training.train import train

_GIB = 2**30
_SMALL_GPU_BYTES = 7.5 * _GIB
"""What a GPU of 8 GiB has left beside CUDA's own code."""
_IMAGES = 640
"""Enough to fill a batch of evaluation."""
_CPU_OVERRIDES = {"image_size": 64, "batch_size": 2}
_FIRST_PRESETS = ("gvrt-paper", "domainbed", "best")
"""The defaults on a GPU come first, in case time runs out."""


def preset_requests(dataset: Dataset) -> Iterator[tuple[str, Request]]:
    """Yields a name and a request for each preset, changed only to take two steps and download nothing."""
    for name in dict.fromkeys([*_FIRST_PRESETS, *presets()]):
        preset = presets()[name]
        if not preset.get("only_wilds"):
            yield name, _offline(Request(preset.get("algo", "ridg"), dataset.name, preset=name), dataset)
            continue
        for kind, section in preset["datasets"].items():  # one source, since WILDS's batch size counts them all
            values = values_of(preset) | values_of(section)
            values = {key: value for key, value in values.items() if key not in ("epochs", "groups_per_batch")}
            split: dict[str, Any] = {"sources": dataset.domains[:1], "targets": dataset.domains[-1:]}
            request = Request("erm", dataset.name, preset="domainbed", overrides=values, **split)
            yield f"{name} on {kind}", _offline(request, dataset)


def _offline(request: Request, dataset: Dataset) -> Request:
    config = resolve(request, dataset)
    backbones = (
        [names[0] for names in candidates.FROZEN] if config.backbone == AUTO else backbone_parts(config.backbone)
    )
    changes: dict[str, Any] = {"backbone": JOIN.join(offline_backbone(name, Path("configs")) for name in backbones)}
    changes |= {"pretrained": False, "steps": 2}
    if config.frozen is not False:
        changes |= {"frozen": True, "model_search": False, "head_init": "random", "runtime": "torch"}
    else:
        changes["freeze_bn"] = config.freeze_bn
    # Without these, no step would reach the backbone or the average.
    changes |= {name: first for name, first in (("linear_steps", 0), ("sma_start", 1)) if name in config.hparams}
    return replace(request, overrides=request.overrides | changes)


def check(device_name: str, deadline: float) -> Iterator[Finding]:
    """Measures each preset. One that would not fit a GPU of 8 GiB is run again under that limit."""
    device = devices.choose_device(device_name)
    logger.setLevel("ERROR")  # two steps learn nothing, which every run would say
    dataset = made_up_dataset(Path("images"), 28 if device.type == "cpu" else _IMAGES)
    for name, request in preset_requests(dataset):
        if device.type == "cpu":
            request = replace(request, overrides=request.overrides | _CPU_OVERRIDES)
        finding, peak = _measure(name, request, dataset, device)
        yield finding
        if device.type == "cuda" and peak > _SMALL_GPU_BYTES:
            torch.cuda.set_per_process_memory_fraction(_SMALL_GPU_BYTES / torch.cuda.mem_get_info(device)[1], device)
            finding, _ = _measure(f"{name}, held to 8 GiB", request, dataset, device, may_not_fit=True)
            yield finding
            torch.cuda.set_per_process_memory_fraction(1.0, device)


def _measure(
    name: str, request: Request, dataset: Dataset, device: torch.device, may_not_fit: bool = False
) -> tuple[Finding, int]:
    """Trains the request, and returns a finding and the peak in bytes."""
    try:
        with _peak_bytes(device) as peaks:
            result = train(request, out="run", device=str(device))
    except DgcliError as error:
        # Batch norm that is not frozen cannot take micro-batches, which the message says.
        is_expected = may_not_fit and isinstance(error, devices.OutOfMemory) and not request.overrides.get("freeze_bn")
        return Finding(name, str(error), None if is_expected else BUG), 0
    except Exception as error:  # the other presets are still worth measuring
        traceback.print_exc()
        return Finding(name, f"{type(error).__name__}: {error}", BUG), 0
    finally:
        shutil.rmtree("run", ignore_errors=True)
        devices.release_memory(device)
    config = resolve(request, dataset)
    work = f"{config.label}, {config.images_per_domain * len(config.sources)} images of {config.image_size} px"
    micro_batch_size = result.get("micro_batch_size")
    if micro_batch_size:
        work += f", in micro-batches of {micro_batch_size}"
    figures = ", ".join(f"{count / _GIB:.1f} GiB {kind}" for kind, count in peaks.items())
    return Finding(name, f"{figures} ({work})"), min(peaks.values())


@contextmanager
def _peak_bytes(device: torch.device) -> Iterator[dict[str, int]]:
    """Yields a dict that holds the peaks once the block ends. Only CUDA keeps a peak; elsewhere it is sampled."""
    peaks: dict[str, int] = {}
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        yield peaks
        peaks |= {"in tensors": torch.cuda.max_memory_allocated(device), "held": torch.cuda.max_memory_reserved(device)}
        return
    kind = "held" if device.type == "mps" else "in the process"
    ended = threading.Event()
    process = psutil.Process()

    def sample() -> None:
        while not ended.wait(0.005):
            used = torch.mps.driver_allocated_memory() if device.type == "mps" else process.memory_info().rss
            peaks[kind] = max(peaks.get(kind, 0), used)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        ended.set()
        sampler.join()
