"""What RIDG and GVRT add to an ERM step with ResNet-50 and 96 images, and what a checkpoint costs."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.baseline import full_rationale_loss
from benchmarks.pacs_like import pacs_like
from benchmarks.rows import Row
from benchmarks.timing import DEVICE, seconds, step_seconds, untrained
from dgcli.algorithms.base import Batch
from dgcli.algorithms.draws import Draws
from dgcli.algorithms.learner import Learner
from dgcli.algorithms.registry import parse
from dgcli.config.resolve import resolve
from dgcli.core.paths import runs_dir
from dgcli.models.network import Architecture, Network
from dgcli.models.tensors import snapshot
from dgcli.training.checkpoint import Checkpoints
from dgcli.training.trainer import Trainer


def head_update(algo, classes, device):
    """A step on ResNet-50's features alone: the backbone's part is common, and its noise would hide the rest."""
    network = Network(nn.PReLU(), Architecture(classes, 2048)).to(device)
    learner = Learner(network, parse(algo), {}, None, total_steps=1)
    labels = np.random.default_rng(0).integers(classes, size=96)
    batch = Batch(
        torch.rand(96, 2048, device=device), torch.tensor(labels, device=device), labels, labels, [0], Draws(0, 0)
    )
    return (lambda: learner.update(batch)), network, batch


def peak_megabytes(work, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 1e6


def ridg_rows(classes, erm_step, device):
    (erm, _, _), (ridg, network, batch) = (head_update(algo, classes, device) for algo in ("erm", "ridg"))
    extra = seconds(ridg, 7) - seconds(erm, 7)
    work = f"RIDG step, {classes} classes, {device}"
    yield Row(
        work,
        f"+{1000 * extra:.1f} ms",
        f"ERM: {1000 * erm_step:.0f} ms",
        f"{1 + extra / erm_step:.3f}×",
        "at most 1.05×",
    )
    bank, features = torch.zeros(classes, classes, 2048, device=device), batch.x.clone().requires_grad_()
    full = peak_megabytes(
        lambda: full_rationale_loss(features, network.class_weights, batch.y, bank).backward(), device
    )
    ours = peak_megabytes(ridg, device)
    yield Row(
        f"{work}: memory beyond the bank",
        f"{ours:.0f} MB",
        f"full tensor: {full:.0f} MB",
        f"{ours / full:.2f}×",
        "at most 100 MB",
    )


def checkpoint_row(dataset):
    request = untrained("ridg", dataset, "resnet50", "cpu", image_size=32)
    trainer = Trainer(resolve(request, dataset), torch.device("cpu"))
    trainer.learner.update(trainer.batches.at(0))
    state = {"learner": trainer.learner.state_dict(), "best": snapshot(trainer.model.network.state_dict())}
    taken = seconds(lambda: Checkpoints(runs_dir() / "checkpoint.pt").save(state), 1)
    return Row("Checkpoint, ResNet-50", f"{taken:.2f} s", "every 120 s", f"{taken / 120:.1%}", "under 5%")


def measure():
    dataset = pacs_like(140, captions=True)
    yield checkpoint_row(dataset)
    erm_step = step_seconds(untrained("erm", dataset, "resnet50", DEVICE), dataset, DEVICE)
    for classes in (7, 200, 345):
        yield from ridg_rows(classes, erm_step, DEVICE)
    if DEVICE == "cuda":
        requests = (
            untrained("erm", dataset, "resnet50", "cuda", image_size=448),
            untrained("gvrt", dataset, "resnet50", "cuda", image_size=448, text_encoder="ste"),
        )
        erm, gvrt = (step_seconds(request, dataset, "cuda") for request in requests)
        yield Row(
            "GVRT step, 448 px, cuda",
            f"{1000 * gvrt:.0f} ms",
            f"ERM: {1000 * erm:.0f} ms",
            f"{gvrt / erm:.2f}×",
            "at most 1.15×",
        )
