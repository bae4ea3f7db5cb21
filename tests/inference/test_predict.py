import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.cli import dgcli
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset, toy_folder


def trained(base=FROZEN):
    toy_dataset()
    return dgcli("train", *base, "--steps", 40, "--set", "eval_every=39", "--out", "runs/toy", "--json").json


@pytest.mark.parametrize("base", [FROZEN, FINE_TUNE], ids=["frozen", "tuned"])
def test_a_moved_run_predicts_without_its_dataset_or_cache(base):
    trained(base)
    shutil.move("runs/toy", "elsewhere")
    shutil.rmtree("data")
    shutil.rmtree("cache")
    Path("toy-images/dim/red/._00.png").write_bytes(b"litter")
    predictions = dgcli("predict", "elsewhere", "toy-images/dim", "--top", 9, "--json").json
    assert len(predictions) == 30
    assert np.mean([p["label"] == Path(p["path"]).parent.name for p in predictions]) > 0.9
    assert all(sum(guess["probability"] for guess in p["top"]) == pytest.approx(1, abs=1e-5) for p in predictions)


def saved_forms(image, stem):
    """The same picture as a camera, a scanner or an editor may save it."""
    turned, exif = image.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    turned.save(f"{stem}-turned.png", exif=exif)
    image.convert("CMYK").save(f"{stem}-cmyk.TIF")
    image.convert("RGBA").save(f"{stem}-alpha.png")


def test_images_are_seen_as_a_person_sees_them_in_predict_and_in_training():
    trained()
    Path("forms").mkdir()
    original = "toy-images/mid/red/00.png"
    saved_forms(Image.open(original), "forms/red")
    probabilities = [p["probability"] for p in dgcli("predict", "toy", original, "forms", "--json").json]
    assert probabilities == pytest.approx([probabilities[0]] * 4, abs=1e-6)

    for file in toy_folder(Path("turned")).rglob("*.png"):
        saved_forms(Image.open(file), "forms/any")
        shutil.move("forms/any-turned.png", file)
    dgcli("prepare", "folder", "--from", "turned", "--name", "turned")
    for name in ("toy", "turned"):
        dgcli("train", *FINE_TUNE, "--dataset", name, "--steps", 3, "--seed", 0, "--out", f"on-{name}")
    assert Path("on-toy/model.safetensors").read_bytes() == Path("on-turned/model.safetensors").read_bytes()


def test_bad_paths_are_named():
    trained()
    Path("empty").mkdir()
    Path("broken.jpg").write_bytes(b"not an image")
    for path in ("missing.jpg", "empty", "broken.jpg"):
        assert path in dgcli("predict", "runs/toy", path, status=2).err
    assert "is not a run" in dgcli("predict", "empty", "broken.jpg", status=2).err


def test_evaluate_matches_classes_by_name_on_another_dataset():
    result = trained()
    assert dgcli("evaluate", "--json").json["test_accuracy"] == result["test_accuracy"]
    other = toy_folder(Path("other"), domains=1, seed=1) / "dark"
    shutil.rmtree(other / "blue")
    (other / "red").rename(other / "RED")
    dgcli("prepare", "folder", "--from", other, "--name", "other")
    scores = dgcli("evaluate", "--dataset", "other", "--json").json
    assert min(scores[key] for key in ("test_accuracy", "balanced_accuracy", "macro_f1")) > 0.9
    (other / "RED").rename(other / "pink")
    dgcli("prepare", "folder", "--from", other, "--name", "other")
    assert "does not know: pink" in dgcli("evaluate", "--dataset", "other", status=2).err
