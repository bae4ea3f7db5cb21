"""Types of number that differ between machines."""

import tomllib

import torch
from packaging.requirements import Requirement

from dgcli.config.recipe import Defaults, resolve
from dgcli.config.request import Request
from dgcli.training.setup import TrainingSetup
from tests.support.needs import ROOT
from tests.support.toy import toy_dataset


def test_an_overflow_of_the_loss_scale_only_skips_mldgs_step():
    dataset, request = toy_dataset(per_class=3), Request("mldg", preset="demo", image_size=16, batch_size=2)
    setup = TrainingSetup(resolve(request, dataset, Defaults("demo", "float16")), dataset, torch.device("cpu"))
    setup.learner.optimization.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    before = [parameter.clone() for parameter in setup.network.parameters()]
    assert setup.learner.update(setup.batch(0))["loss"].isfinite()
    assert scaler.get_scale() == 2.0**39
    assert all(map(torch.equal, before, setup.network.parameters()))
    assert all(tensor.isfinite().all() for tensor in setup.network.buffers())


def test_windows_gets_a_numpy_whose_integers_have_64_bits():
    """Before NumPy 2, labels and indices are int32 there, which cross-entropy and gather refuse."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    numpy = [own for own in map(Requirement, listed) if own.name == "numpy"]
    on_windows = [own for own in numpy if not own.marker or own.marker.evaluate({"sys_platform": "win32"})]
    assert not all("1.26.4" in own.specifier for own in on_windows)
