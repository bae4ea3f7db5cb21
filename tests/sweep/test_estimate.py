"""What `--dry-run` says of settings, time and disk."""

from pathlib import Path

import pytest

from dgcli.models.backbone_sizes import BACKBONE_SIZES
from dgcli.runs.folder import runs_under
from dgcli.sweep.spec import Spec
from dgcli.sweep.sweep import run_sweep
from tests.support.cli import dgcli
from tests.support.sweeps import QUICK, QUICK_FLAGS, Inline
from tests.support.toy import toy_dataset

PACS = "--dataset", "pacs", "--preset", "domainbed", "--executor", "slurm"


def plan(*flags):
    return dgcli("sweep", *flags, "--dry-run", "--json").json


def test_the_text_has_shared_and_own_settings_time_disk_and_their_basis():
    lines = dgcli("sweep", *PACS, "--algo", "erm,ridg", "--parallel", 4, "--dry-run").out.splitlines()
    assert "backbone=resnet50.tv_in1k" in lines[0] and "lr=5e-05" in lines[0] and "adapter_width" not in lines[0]
    assert [line.split()[0] for line in lines if "ridg_reg=0.01" in line] == ["pacs/ridg-domainbed"]
    # 24 jobs of 5,001 steps and 96 images, at 200 to 2,000 images a second, and 3 to 15 ms more for each step.
    assert "Estimated time: 1.7 to 17 hours in all, or 26 to 250 minutes with 4 jobs at once" in lines
    assert any("not a measurement" in line for line in lines)
    assert list(Path().iterdir()) == []


def test_disk_follows_the_models_that_are_kept():
    winners, everything = (plan(*PACS, "--draws", 5, "--keep", keep)["rows"][0]["bytes"] for keep in ("winners", "all"))
    resnet50_bytes = 94e6
    assert (winners, everything) == pytest.approx((12 * resnet50_bytes, 60 * resnet50_bytes), rel=0.1)


@pytest.mark.slow
def test_a_finished_run_sets_the_pace_and_costs_nothing_more():
    target = toy_dataset().domains[-1]
    run_sweep(Spec(**QUICK, target=target, trials=1), executor=Inline())
    (run,) = runs_under(Path("runs"))
    flags = *QUICK_FLAGS, "--target", target, "--trials", 1, "--algo", "erm,sd"
    planned = plan(*flags, "--grid", "steps=20,20000")
    seconds = [bound for row in planned["rows"] for bound in row["seconds"]]
    took = run.result().seconds
    assert seconds == pytest.approx([0, 0, *[1000 * took] * 2, took, took, *[1000 * took] * 2], abs=0.06)
    assert "finished runs" in planned["estimate"]["basis"][0]
    assert planned["rows"][1]["bytes"] > run.model_file.stat().st_size
    on_gpus = plan(*QUICK_FLAGS[:-2], "--executor", "slurm")
    assert "finished runs" not in on_gpus["estimate"]["basis"][0]


def test_an_unknown_backbone_gets_no_figure():
    planned = plan(*PACS, "--backbone", "hf:someone/network", "--backbone", "tiny-cnn")
    assert [row["seconds"] is None for row in planned["rows"]] == [True, False]
    assert planned["estimate"]["seconds"] is None and "hf:someone/network" in planned["estimate"]["basis"][-1]


@pytest.mark.slow
def test_the_sizes_are_those_of_timms_networks():
    import timm
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    for name in filter(timm.is_model, (name for name in BACKBONE_SIZES if ":" not in name)):
        with torch.device("meta"):
            network = timm.create_model(name, num_classes=0).eval()
            with FlopCounterMode(display=False) as counter:
                features = network(torch.zeros(1, 3, 224, 224))
        parameters = sum(parameter.numel() for parameter in network.parameters())
        found = counter.get_total_flops() / 2e9, parameters, features.shape[1]
        assert found == pytest.approx(BACKBONE_SIZES[name], rel=0.01), name
