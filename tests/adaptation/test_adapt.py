"""`dgcli adapt`, as an engineer uses it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dgcli as api
from dgcli.sweep.local import Local
from tests.support.cli import dgcli
from tests.support.sweeps import Inline
from tests.support.toy import FROZEN, drawn_dataset

WARMTH = {"cold": -20, "warm": 20}
CPU = ("--device", "cpu")


def square(rng, label, domain):
    """The site has such a cast that its cold squares look like the sources' warm ones."""
    warmth = WARMTH[label] + rng.normal(0, 3) + (40 if domain == "site" else 0)
    pixels = np.full((32, 32, 3), 30.0)
    pixels[6:26, 6:26] = (130 + warmth, 130, 130 - warmth)
    return pixels


def copy_some(folder, numbers, domain="site", classes=WARMTH):
    for label in classes:
        Path(folder, label).mkdir(parents=True)
        for number in numbers:
            shutil.copy(f"drawn-images/{domain}/{label}/{number:03}.png", Path(folder, label))


def noise():
    Path("noise").mkdir()
    for seed in range(12):
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (32, 32, 3), np.uint8)).save(f"noise/{seed}.png")
    return "noise"


def adapt(*arguments, out="new", status=0):
    return dgcli("adapt", "old", *arguments, "--out", out, *CPU, "--json", status=status)


def on_site(run):
    return dgcli("evaluate", run, *CPU, "--json").json["domains"]["site"]


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.*")}


@pytest.fixture
def old():
    drawn_dataset(square, dict.fromkeys(WARMTH, 30), domains=("a", "b", "site"))
    return dgcli("train", *FROZEN, "--steps", 60, "--target", "site", "--out", "old", *CPU, "--json").json


def test_unlabelled_images_undo_a_shift_without_the_dataset_and_each_answer_is_its_own(old):
    copy_some("week", range(15))
    before = contents("old")
    Path("data").rename("away")
    result = adapt("week").json
    assert (result["method"], result["images"], result["expected"]) == ("class-floor", 30, None)
    assert result["changed"] > 0.3
    assert result["class_shares"]["cold"] == pytest.approx(0.5, abs=0.15)
    assert contents("old") == before
    together = api.predict("new", "week", device="cpu")
    alone = api.predict("new", together[-1]["path"], device="cpu")
    assert alone[0]["probability"] == pytest.approx(together[-1]["probability"], abs=1e-5)

    Path("away").rename("data")
    scores = on_site("new")
    assert old["test_balanced_accuracy"] < 0.6 < 0.85 < scores["balanced_accuracy"]
    assert 0 < scores["seen_unlabelled"] < scores["n"]
    assert "seen unlabelled" in dgcli("evaluate", "new", *CPU).out


def test_a_few_changed_answers_move_no_bias(old):
    copy_some("week", range(7))
    result = adapt("week").json
    assert (result["method"], result["changed"]) == ("none", 0)
    assert "too few images" in result["reason"]


def test_shift_suggests_it_and_then_takes_the_site_for_usual(old):
    copy_some("week", range(15))
    copy_some("next", range(15, 30))
    assert "Next: dgcli adapt old week" in dgcli("shift", "old", "week", *CPU).err
    adapt("week")
    shift = dgcli("shift", "new", "next", *CPU, "--json").json
    assert not shift["shifted"]
    assert shift["abstained"] < 0.25
    assert dgcli("shift", "new", noise(), *CPU, "--json").json["shifted"]


@pytest.mark.slow
def test_labelled_images_are_never_scored_and_a_table_gives_what_folders_do(old):
    copy_some("checked", range(6))
    result = adapt("--labelled", "checked").json
    assert result["expected"]["low"] < result["expected"]["balanced_accuracy"] <= result["expected"]["high"]
    scores = on_site("new")
    assert scores["balanced_accuracy"] > 0.85
    used = list(Path("checked").glob("*/*"))
    assert on_site("old")["n"] - len(used) <= scores["n"] < on_site("old")["n"]
    assert dgcli("evaluate", "new", "--dataset", "drawn", *CPU, "--json").json["domains"]["site"]["n"] == scores["n"]
    assert dgcli("compare", "new", "old", "--domain", "site", *CPU, "--json").json["n"] == 60 - len(used)
    assert dgcli("explain", "--run", "new", "--cards", 1, *CPU, "--json").json["images"] == scores["n"]
    assert dgcli("report", "--json", "new", "old").json["problems"] == []

    rows = [f"{path.as_posix()};{path.parent.name.upper()}" for path in sorted(used, reverse=True)]
    Path("labels.csv").write_text("\r\n".join(["Path;Label", *rows]), encoding="utf-8-sig")
    adapt("--labelled", "labels.csv", out="from-table")
    assert contents("from-table")["model.safetensors"] == contents("new")["model.safetensors"]


@pytest.mark.parametrize("rare", [0, 3, 30])
def test_other_class_shares_alone_change_nothing(rare):
    drawn_dataset(square, dict.fromkeys(WARMTH, 30), domains=("a", "b", "c"))
    dgcli("train", *FROZEN, "--steps", 60, "--target", "c", "--out", "old", *CPU)
    copy_some("week", range(30), "c", ["warm"])
    copy_some("week", range(rare), "c", ["cold"])
    result = adapt("week").json
    assert (result["method"], result["changed"]) == ("none", 0)
    assert result["class_shares"]["cold"] == pytest.approx(rare / (30 + rare), abs=0.05)
    assert "Kept the model as it is" in dgcli("adapt", "old", "week", "--out", "new", *CPU).out


def test_bad_input_is_named_and_leaves_no_run(old):
    copy_some("few", range(4))
    copy_some("checked", range(6))
    shutil.copytree("checked", "odd")
    Path("odd/cold").rename("odd/striped")
    shutil.copytree("checked", "torn")
    shutil.copy("torn/cold/000.png", "torn/warm/copy.png")
    shutil.copytree("checked", "broken")
    Path("broken/cut.png").write_bytes(b"\x89PNG")
    before = contents("old")
    for arguments, message in {
        ("few",): "Give at least 10",
        ("drawn-images/a",): "trained or selected on",
        ("--labelled", "odd"): "classes that the model lacks: striped",
        ("--labelled", "torn"): "the same image with different labels",
        ("--labelled", "checked", "--method", "t3a"): "takes no labels",
        ("checked", "--method", "tent"): "train with --no-frozen",
        ("broken",): "cut.png",
    }.items():
        assert message in adapt(*arguments, status=2).err
        assert not Path("new").exists()
    assert "holds another run" in adapt("checked", out="old", status=2).err
    assert contents("old") == before
    assert adapt("broken", "--skip-bad").json["images"] == 12
    assert "Adapt old again" in dgcli("adapt", "new", "checked", status=2).err


def test_images_of_something_else_are_doubted(old):
    assert "images of something else" in adapt(noise()).err
    assert "images of something else" in " ".join(api.open_run("new").result()["warnings"])


@pytest.mark.slow
def test_a_sweep_adapts_its_winners_and_the_report_marks_them(monkeypatch):
    monkeypatch.setattr(Local, "execute", lambda _, *arguments, **options: Inline().execute(*arguments, **options))
    drawn_dataset(square, dict.fromkeys(WARMTH, 15), domains=("a", "b", "site"))
    flags = ("--target", "site", "--trials", 2, "--steps", 20, *FROZEN, *CPU)
    dgcli("sweep", "--algo", "erm", "--draws", 2, "--adapt", "centring", *flags)
    dgcli("sweep", "--algo", "coral", "--set", "unlabelled_target=true", *flags)
    report = dgcli("report", "runs/sweep", "--json").json
    assert report["problems"] == []
    assert len(list(Path("runs/sweep").rglob("site-unlabelled.npy"))) == 2
    rows = {row["label"]: row for row in report["rows"]}
    assert {label: row["saw_target"] for label, row in rows.items()} == {
        "ERM": False,
        "Centring(ERM) (saw the target)": True,
        "CORAL (unlabelled_target=true, saw the target)": True,
    }
    accuracy = {label: row["cells"][-1]["mean"] for label, row in rows.items()}
    assert accuracy["Centring(ERM) (saw the target)"] > accuracy["ERM"]
