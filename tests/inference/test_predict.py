import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dgcli import UserError, predict
from dgcli.data.loader import FeatureInputs
from dgcli.inference.outputs import predict_all
from dgcli.models.network import Architecture, Network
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


def test_unreadable_files_are_named_and_the_rest_answered():
    trained()
    folder = "toy-images/dim/red"
    clean = dgcli("predict", "toy", folder, "--json").json
    bad = [str(Path(folder, name)) for name in ("00-empty.png", "05-text.jpg")]
    Path(bad[0]).touch()
    Path(bad[1]).write_bytes(b"not an image")
    for flags, status in (((), 2), (("--skip-bad",), 0)):
        done = dgcli("predict", "toy", folder, "--json", *flags, status=status)
        assert done.json == clean
        assert all(path in done.err for path in bad)
    with pytest.raises(UserError, match="2 of 12") as refusal:
        predict("toy", folder)
    assert refusal.value.predictions == predict("toy", folder, skip_bad=True) == clean
    assert all(path in dgcli("predict", "toy", *bad, "--skip-bad", status=2).err for path in bad)
    explained = dgcli("explain", folder, "--cards", 1, "--json", status=2).json
    assert explained["unreadable"] == bad
    assert [(e["path"], e["prediction"]) for e in explained["explanations"]] == [(p["path"], p["label"]) for p in clean]


def test_predicting_leaves_torchs_generator_alone():
    trained()
    torch.manual_seed(123)
    before = torch.get_rng_state()
    predict("toy", "toy-images/dim/red/00.png")
    assert torch.equal(torch.get_rng_state(), before)


def test_scoring_keeps_no_tensor_from_each_batch():
    """Small tensors that outlive their batch fragment the heap, so that memory grows with the number of images."""
    alive = []

    class Counting(FeatureInputs):
        batch_size = 2

        def load(self, indices, rng=None):
            if indices[0] in (4, 98):
                alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
            return super().load(indices, rng)

    network, features = Network(torch.nn.Identity(), Architecture(5, 3)), torch.randn(100, 3)
    zeros, inputs = np.zeros(100, np.int64), Counting(features.numpy(), torch.device("cpu"))
    scored = predict_all(network, inputs, np.arange(100), zeros, zeros, sample=14)
    assert alive[1] <= alive[0]
    assert scored.predicted.tolist() == network(features).argmax(1).tolist()
    assert torch.equal(scored.sample_features, features[::7])
