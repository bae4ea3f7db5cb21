"""`dgcli compare --figures`: the papers' figures of several runs."""

import csv
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dgcli.explain import figures
from dgcli.explain.heatmaps import GradCam
from dgcli.explain.subjects import from_files
from dgcli.inference.loading import load_model
from dgcli.runs.datasets import splits_of
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import LogLine
from tests.support.cli import dgcli
from tests.support.toy import FINE_TUNE, toy_dataset

ODD_NAME = "=_$x^$"


def train(name, *flags):
    dgcli("train", *FINE_TUNE, "--steps", 3, "--set", "eval_every=2", "--out", name, *flags)


def by_first_column(path):
    groups = defaultdict(list)
    for row in csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()):
        groups[next(iter(row.values()))].append(row)
    return groups


@pytest.mark.slow
def test_runs_are_drawn_on_the_same_images_with_their_own_numbers():
    dataset = toy_dataset(per_class=5, domains=2)
    train("a")
    train("b", "--trial", 1, "--set", "augmentation=resize")
    chosen = ["dim/red/01.png", "dim/blue/00.png"]
    images = ("--image", chosen[0], "--image", Path("toy-images", chosen[1]))
    drawn = dgcli("compare", "a", "b", "--figures", "out", *images, "--json").json
    assert drawn["runs"] == {"ERM (trial=0)": "a", "ERM (augmentation=resize, trial=1)": "b"}
    assert drawn["images"] == chosen
    assert len(drawn["files"]) == 12
    for file in Path("out").glob("*.pdf"):
        assert file.read_bytes().startswith(b"%PDF")
        assert b"/Type3" not in file.read_bytes()

    points = by_first_column("out/tsne-rationales.csv")
    curves = by_first_column("out/centre-curves.csv")
    heat = by_first_column("out/heat-maps.csv")
    first, second = ([row["path"] for row in rows] for rows in points.values())
    assert first == second
    assert len(first) == drawn["points"]
    assert points != by_first_column("out/tsne-features.csv")
    for label, folder in drawn["runs"].items():
        run = RunFolder(Path(folder))
        model = load_model(run, "cpu")
        splits = splits_of(run, dataset)
        assert {*first} <= {dataset.samples.path[i] for i in (*splits.train["dark"], *splits.test["dim"])}
        assert [float(row["logit"]) for row in curves[label]] == [line.centres["logit"] for line in run.log()]
        pixels = from_files(model, [dataset.root / chosen[0]]).pixels([0])
        expected = GradCam(model)(pixels, torch.tensor([dataset.classes.index("red")]))
        values = [float(row["heat"]) for row in heat[label] if row["path"] == chosen[0]]
        np.testing.assert_allclose(values, torch.nn.functional.adaptive_avg_pool2d(expected, 28).flatten(), atol=1e-3)
    cropped, whole = (min(float(row["x"]) for row in rows) for rows in heat.values())
    assert whole < 0.02
    assert cropped > 0.05


def test_runs_that_cannot_be_compared_are_refused_and_no_file_is_lost():
    toy_dataset(per_class=5, domains=2)
    train("a")
    train("reversed", "--target", "dark")
    toy_dataset("other", per_class=5, domains=2, seed=1)
    train("elsewhere")
    shutil.copytree("a", "unfinished", ignore=shutil.ignore_patterns("result.json"))
    mistakes = {
        ("a", "reversed"): "dark -> dim, and reversed is dim -> dark",
        ("a", "elsewhere"): "trained on toy, and elsewhere on other",
        ("a", "./a"): "given twice",
        ("a", "unfinished"): "unfinished is unfinished",
        ("a", "--label", "x", "--label", "y"): "each of 1 run",
        ("a", "--image", "other-images/dim/red/00.png"): "not an image of toy",
        ("a", "--domain", "dark"): "Add a held-out domain",
        ("a", "--dataset", "other"): "Leave out --dataset",
    }
    for arguments, message in mistakes.items():
        assert message in dgcli("compare", *arguments, "--figures", "out", status=2).err
    assert "--figures FOLDER" in dgcli("compare", "a", "reversed", "elsewhere", status=2).err
    assert not Path("out").exists()
    Path("heat-maps.csv").write_text("mine", encoding="utf-8")
    assert "another --figures" in dgcli("compare", "a", "--figures", ".", status=2).err
    assert Path("heat-maps.csv").read_text(encoding="utf-8") == "mine"


@pytest.mark.parametrize("values", [np.ones((2, 2), np.float32), None])
def test_users_names_stay_text(values):
    shown = figures.Shown([ODD_NAME], [ODD_NAME], [ODD_NAME])
    maps = {ODD_NAME: [figures.HeatMap(values, (0, 0, 1, 1), ODD_NAME)]}
    figures.draw_heat_maps(Path("plot"), [Image.new("RGB", (9, 5))], shown, maps)
    ((label, rows),) = by_first_column("plot.csv").items()
    assert label == rows[0]["class"] == f"'{ODD_NAME}"
    assert [row["heat"] for row in rows] == ([""] if values is None else ["1.0"] * 4)


def rising_log(logit_peak):
    scores = {"validation": {}, "validation_score": 0, "validation_loss": 0, "losses": {}, "seconds": 0}
    return [
        LogLine(step=0, centres={"rationale": 0.1, "feature": 100, "logit": 0.01}, **scores),
        LogLine(step=300, centres={"rationale": 1, "feature": 1000, "logit": logit_peak}, **scores),
    ]


@pytest.mark.parametrize(("logit_peak", "scale"), [(6, "linear"), (600, "log"), (np.inf, "linear")])
def test_centre_curves_are_all_linear_unless_one_run_dwarfs_another(logit_peak, scale):
    figure = figures._centres_figure({"ERM": rising_log(logit_peak), "RIDG": rising_log(2)})
    assert [axes.get_yscale() for axes in figure.axes] == [scale] * 3
    assert all(step % 100 == 0 for step in figure.axes[0].get_xticks())
