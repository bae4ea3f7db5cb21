"""dgcli on the pretend GPU. `python -m tests.devices.scenarios [PATTERN]` runs in the working folder, and writes
faults.json there: for each scenario, the rules that it broke.
"""

import gc
import itertools
import json
import re
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from matplotlib.figure import Figure
from torch.utils._python_dispatch import _disable_current_modes

import dgcli
from builders.styles import weights
from builders.styles.models import Style
from builders.styles.strokes import painter
from builders.styles.stylist import Stylist
from dgcli.algorithms.learner import Learner
from dgcli.auto import probes, search
from dgcli.config.request import Request
from dgcli.config.resolve import resolve, resolve_for_device
from dgcli.core.devices import find_device
from dgcli.core.kernels import kernel_fault
from dgcli.core.log import logger
from dgcli.data.transforms import AUGMENTATIONS
from dgcli.explain import generator
from dgcli.explain.claims import reader
from dgcli.exporting import export, onnx_graph
from dgcli.inference.loading import load_model
from dgcli.models.backbones.base import Backbone
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import RunFolder
from dgcli.training.batches import Batches, PixelBatches
from dgcli.training.trainer import Trainer
from tests.algorithms.test_every_method import METHODS, early_schedule
from tests.devices import pretend_gpu
from tests.devices.pretend_gpu import CUDA, MPS, Gpu
from tests.support import birds
from tests.support.small_models import save_small_dinov2, save_small_siglip
from tests.support.toy import toy_dataset

PLANTED = Path(__file__).with_name("planted.py")
IMAGES = Path("toy-images/light/red")
# Switches that lead to other operators.
VARIANTS = [
    ("arm", {"form": "gvrt"}),
    ("cdann", {"form": "gvrt"}),
    ("dann", {"grad_penalty": 1}),
    ("lisa", {"lisa_mix": "linear"}),
    ("mixstyle", {"mix": "cross-domain"}),
    ("mtl", {"as_released": True}),
    ("ridg", {"invariant": "feature+logit", "centre": "first"}),
    ("dann", {"unlabelled_target": True}),
    ("sagnet", {"form": "gvrt"}),
    ("selfreg", {"form": "ridg"}),
    ("mldg", {"precision": "float16", "pairs": "split"}),
    *((algo, {"micro_batch_size": 3, "freeze_bn": True}) for algo in ("ridg", "miro", "mixstyle", "fish")),
    ("erm", {"augmentation": "domainbed", "image_cache": "native", "optimizer": "sgd"}),
    ("erm", {"augmentation": "rxrx1", "image_cache": "none", "activation_checkpointing": True}),
]
_runs = itertools.count()


def request_for(algo, preset="demo", steps=2, **overrides):
    """Every schedule switches after the first step."""
    early = {name: 2 if name == "n_tolerance" else 1 for name in early_schedule(algo)}
    early |= {"max_words": 3} if "gvrt" in algo else {}
    overrides = {"image_size": 16, "batch_size": 4, **early, **overrides}
    return Request(algo, "toy", preset=preset, steps=steps, overrides=overrides)


def train(algo, *, out=None, on_progress=None, **overrides):
    return dgcli.train(request_for(algo, **overrides), out=out or f"runs/{next(_runs)}", on_progress=on_progress)["run"]


def method(algo, **overrides):
    """Its steps and its way of predicting. A whole run is slower, and adds something only for a weight average."""
    overrides |= {"backbone": "hf:siglip", "image_size": 32} if algo == "zero-shot" else {}
    dataset = open_dataset("toy")
    config = resolve(request_for(algo, **overrides), dataset, preset="demo", precision="float32")
    if any(own.role == "average" for own in config.methods):
        train(algo, **overrides)
        return
    trainer = Trainer(config, Gpu.device)
    for batch in trainer.batches.iterate(range(2)):
        trainer.learner.update(batch)
    trainer.model.network.eval()(batch.x)


def resumed():
    with suppress(KeyboardInterrupt):
        train("ridg+swad", out="resumed", steps=4, on_progress=lambda *_: signal.raise_signal(signal.SIGINT))
        raise AssertionError("it was not interrupted")
    train("ridg+swad", out="resumed", steps=4)


def trained_and_used(algo, **overrides):
    run = train(algo, **overrides)
    dgcli.explain_run(run, limit=4, cards=1, against="red", beam=2 if "gvrt" in algo else None)
    dgcli.evaluate(run)
    dgcli.predict(run, IMAGES)


def exported():
    """It traces on the CPU, where only the operators of the pretence would be added."""
    with mock.patch.object(onnx_graph, "to_onnx", _disable_current_modes()(onnx_graph.to_onnx)):
        export.export(train("erm", steps=1))


def adapted():
    run = train("erm", steps=1)
    for name in ("tent", "t3a", "coral"):
        dgcli.adapt(run, method=name)
    site = f"toy-images/{dgcli.open_run(run).record['targets'][0]}"
    dgcli.predict(dgcli.adapt(run, labelled=site)["run"], IMAGES, recall={"red": 0.5})


def out_of_memory():
    """A backbone that cannot keep the activations of more than four images."""

    def refuse(module, inputs):
        if isinstance(module, Backbone) and torch.is_grad_enabled() and len(inputs[0]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with torch.nn.modules.module.register_module_forward_pre_hook(refuse):
        assert dgcli.open_run(train("coral", freeze_bn=True)).result()["micro_batch_size"] == 4


def float16_on_ampere():
    assert load_model(RunFolder(Path(train("erm", steps=1, precision="float16")))).precision == "float16"


def released():
    """A learner is part of a cycle, and would hold its memory until some later collection."""
    gc.collect()
    gc.disable()
    try:
        train("ridg", steps=1)
        assert not any(type(thing) is Learner for thing in gc.get_objects())
    finally:
        gc.enable()


def default_on_mps():
    cub = replace(open_dataset("toy"), kind="cub-dg")
    config = resolve_for_device(dgcli.Request(), cub, find_device("auto"))
    assert (config.preset, config.precision) == ("auto", "float32")
    assert kernel_fault(MPS) is None


@cache
def style_network(model):
    folder = Path("weights") if Path("weights").exists() else birds.write_weights(Path("weights"))
    small = birds.picture(0, (32, 32))
    with mock.patch("builders.styles.models.read_painting", return_value=small):
        return Style(model).load(weights.find_files(folder, Style(model).needs()))


def styled(model):
    with pretend_gpu.allowing_float64(model == "wct" and Gpu.device == CUDA):
        Stylist(style_network(model), Gpu.device, torch.float32)([birds.picture(n, (32, 32)) for n in (1, 2)])


def painted():
    with (
        mock.patch.multiple(painter, _GRIDS=(2,), _STROKES_TO_A_BLOCK=2, _CANVAS=64),
        mock.patch.object(sys.modules[painter.search.__module__], "_STEPS", 2),
    ):
        painter.Painter(Gpu.device, batch_size=2)([birds.picture(1, (32, 32))])


def channels_last_on_mps():
    with mock.patch("dgcli.models.network.memory_format", return_value=torch.channels_last):
        method("erm")


def scenarios():
    for algo in METHODS:
        yield CUDA, algo, partial(method, algo)
    for algo, overrides in VARIANTS:
        yield CUDA, f"{algo} {overrides}", partial(method, algo, **overrides)
    yield CUDA, "resume", resumed
    yield CUDA, "release", released
    yield CUDA, "out of memory", out_of_memory
    yield CUDA, "float16 on Ampere", float16_on_ampere
    yield CUDA, "generator", partial(trained_and_used, "ridg+gvrt", refit_generator=False)
    yield MPS, "model search and claims", partial(trained_and_used, "ridg", preset="auto", image_size=32, l2_sp=1)
    yield MPS, "batch norm", partial(method, "ridg")
    yield MPS, "default preset", default_on_mps
    for device, model in itertools.product((CUDA, MPS), ("cyclegan", "wct", "whitebox")):
        yield device, model, partial(styled, model)
    yield CUDA, "strokes", painted
    yield CUDA, "adapt", adapted
    recipe = {
        "optimizer": "adamw",
        "clip_norm": 1,
        "linear_probe": True,
        "wise_ft": 0.3,
        "views": 4,
        "pooling": "patches",
    }
    recipe |= {"selection_metric": "balanced_accuracy", "augment": "+".join(AUGMENTATIONS), "center_crop": 0.75}
    for device in (CUDA, MPS):
        yield device, "a recipe of auto", partial(train, "ridg", augmentation="domainbed", **recipe)
    yield CUDA, "export", exported  # late, since its imports would slow every collection
    for bug in ("Mixes", "Waits", "WaitsInBackward", "Lacks", "Doubles"):
        yield CUDA, f"planted {bug}", partial(method, f"{PLANTED}:{bug}")
    yield MPS, "planted channels-last", channels_last_on_mps


def prepare():
    logger.setLevel("ERROR")
    toy_dataset(captions=True, per_class=5, domains=3)
    save_small_siglip(Path("siglip"))
    save_small_dinov2(Path("dinov2"))
    search.BACKBONES = (("hf:siglip",), ("hf:dinov2",))
    reader.LocatorFitting = partial(reader.LocatorFitting, steps=2)
    generator.Fitting = partial(generator.Fitting, fewest_steps=2, most_steps=2, max_words=4)
    probes._ITERATIONS = 1
    Figure.savefig = lambda _, file, **__: birds.picture(0, (8, 8)).save(file, "PNG")  # slow, and all on the host
    gc.freeze()  # each run ends with a collection, which would go through every library
    pretend_gpu.install()
    Learner.update = pretend_gpu.must_not_wait(Learner.update)
    for source in (Batches, PixelBatches):
        source.at = pretend_gpu.must_not_wait(source.at)


def main(pattern=""):
    prepare()
    found = {}
    for device, name, scenario in scenarios():
        if re.search(pattern, name := f"{device.type}: {name}"):
            with pretend_gpu.pretending(device) as faults:
                try:
                    scenario()
                except Exception as error:
                    traceback.print_exc()
                    faults.add(f"{type(error).__name__}: {error}")
            found[name] = sorted(faults) if Gpu.operators else ["nothing ran on the device", *faults]
            print(name, found[name], flush=True)
    Path("faults.json").write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
