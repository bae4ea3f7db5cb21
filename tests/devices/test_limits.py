"""How many cores and how much memory a process really has."""

import os
from pathlib import Path

import pytest
import torch

from builders.styles.stylist import suggesting_the_cpu
from dgcli.core import cgroups, devices, process
from dgcli.core.errors import DgcliError
from dgcli.core.memory import usable_memory
from dgcli.sweep.local import Local

MIB, GIB = 2**20, 2**30
STAT = "anon 1\n{0}active_file {1}\n{0}inactive_file {1}\n"
CONTAINERS = {
    "version 2, limited above its own group": {
        "cgroup": "0::/job/step",
        "job/cpu.max": "250000 100000",
        "job/memory.max": 512 * MIB,
        "job/memory.current": 500 * MIB,
        "job/memory.stat": STAT.format("", 50 * MIB),
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
    },
    "version 1, which mounts only its own group": {
        "cgroup": "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n0::/",
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 512 * MIB,
        "memory/memory.usage_in_bytes": 500 * MIB,
        "memory/memory.stat": STAT.format("total_", 50 * MIB),
    },
}


@pytest.fixture
def contain(monkeypatch):
    """On a machine with 64 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", Path("cgroup"))
    monkeypatch.setattr(cgroups, "_MOUNT", Path())

    def write(files):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{content}\n", encoding="utf-8")

    return write


@pytest.mark.parametrize("files", CONTAINERS.values(), ids=CONTAINERS)
def test_a_containers_limits_decide_the_workers_the_threads_and_the_free_memory(contain, files, monkeypatch):
    contain(files)
    assert (process.usable_cores(), usable_memory()) == (3, 512 * MIB)
    assert devices.free_memory(torch.device("cpu")) == 112 * MIB
    assert len(Local("cpu").slots(frozen=True)) == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    with devices._threads(5):
        assert devices.restoring_torch_state()(torch.get_num_threads)() == 3
        assert torch.get_num_threads() == 5


@pytest.mark.parametrize("files", [{}, {"cgroup": "1:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 9}])
def test_without_a_limit_the_machine_counts(contain, files):
    contain(files)
    assert process.usable_cores() == 64
    assert usable_memory() > GIB


@pytest.mark.parametrize(("share", "free"), [(1, 1 + 12 - 2), (0.5, 8 - 2)])
def test_what_pytorch_has_cached_on_a_gpu_is_free(monkeypatch, share, free):
    answers = {"mem_get_info": (GIB, 16 * GIB), "memory_reserved": 12 * GIB, "memory_allocated": 2 * GIB}
    for name, answer in {**answers, "get_per_process_memory_fraction": share}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    assert devices.free_memory(torch.device("cuda", 0)) == free * GIB


@pytest.mark.cuda
def test_a_deleted_tensors_memory_is_free_again():
    gpu = torch.device("cuda", 0)
    torch.cuda.set_per_process_memory_fraction(GIB / torch.cuda.mem_get_info(gpu)[1])  # other tests share the GPU
    try:
        before, tensor = devices.free_memory(gpu), torch.empty(256 * MIB, dtype=torch.uint8, device=gpu)
        assert devices.free_memory(gpu) <= before - 200 * MIB
        del tensor
        assert devices.free_memory(gpu) >= before - 50 * MIB
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_macs_gpu_has_only_what_macos_recommends(monkeypatch):
    monkeypatch.setattr(devices, "available_memory", lambda: 14 * GIB)
    answers = {"recommended_max_memory": 10, "driver_allocated_memory": 3, "current_allocated_memory": 1}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.mps, name, lambda answer=answer: answer * GIB)
    assert devices.free_memory(torch.device("mps")) == 9 * GIB


def test_styling_explains_a_full_mps():
    with pytest.raises(DgcliError, match="--device cpu"), suggesting_the_cpu(torch.device("mps")):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
