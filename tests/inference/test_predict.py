import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from dgcli import UserError, load, predict
from dgcli.data.loader import FeatureInputs
from dgcli.inference.outputs import predict_all
from dgcli.models.network import Architecture, Network
from tests.support.cli import dgcli
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset, toy_folder


def train(base=FROZEN):
    toy_dataset()
    return dgcli("train", *base, "--steps", 40, "--set", "eval_every=39", "--out", "runs/toy", "--json").json


@pytest.mark.parametrize("base", [FROZEN, FINE_TUNE], ids=["frozen", "tuned"])
def test_a_moved_run_predicts_without_its_dataset_or_cache(base):
    train(base)
    shutil.move("runs/toy", "elsewhere")
    shutil.rmtree("data")
    shutil.rmtree("cache")
    Path("toy-images/dim/red/._00.png").write_bytes(b"litter")
    predictions = dgcli("predict", "elsewhere", "toy-images/dim", "--top", 9, "--json").json
    assert len(predictions) == 30
    assert np.mean([p["label"] == Path(p["path"]).parent.name for p in predictions]) > 0.9
    assert all(sum(guess["probability"] for guess in p["top"]) == pytest.approx(1, abs=1e-5) for p in predictions)


@pytest.mark.parametrize("base", [FROZEN, FINE_TUNE], ids=["frozen", "tuned"])
def test_features_logits_and_module_agree_with_predict(base):
    train(base)
    model = load("runs/toy", device="cpu")
    # `module` does not crop or resize, so it is compared on plain colours, which neither changes.
    size = model.module.preprocessing.size
    colours = torch.randint(256, (40, 1, 1, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels = colours.repeat(1, size, size, 1)

    for images in ("toy-images/dim", pixels):
        rows = model.predict(images, top=len(model.classes))
        by_label = [{guess["label"]: guess["probability"] for guess in row["top"]} for row in rows]
        expected = torch.tensor([[row[name] for name in model.classes] for row in by_label])
        features = model.features(images)
        logits = model.logits(images)
        assert features.shape == (len(rows), model.module.architecture.features)
        assert not features.requires_grad and not logits.requires_grad
        torch.testing.assert_close(logits.softmax(1), expected)
        torch.testing.assert_close(model.module.logits(features), logits)
        assert [model.classes[label] for label in logits.argmax(1)] == [row["label"] for row in rows]

    assert isinstance(model.module, torch.nn.Module)
    assert not model.module.training
    torch.testing.assert_close(model.module(pixels), model.logits(pixels).softmax(1))


def save_variants(image, stem):
    """Saves the same picture as a camera, a scanner or an editor may."""
    turned = image.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned.save(f"{stem}-turned.png", exif=exif)
    image.convert("CMYK").save(f"{stem}-cmyk.TIF")
    image.convert("RGBA").save(f"{stem}-alpha.png")


def test_images_are_seen_as_a_person_sees_them_in_predict_and_in_training():
    train()
    Path("forms").mkdir()
    original = "toy-images/mid/red/00.png"
    save_variants(Image.open(original), "forms/red")
    probabilities = [p["probability"] for p in dgcli("predict", "toy", original, "forms", "--json").json]
    assert probabilities == pytest.approx([probabilities[0]] * 4, abs=1e-6)

    for file in toy_folder(Path("turned")).rglob("*.png"):
        save_variants(Image.open(file), "forms/any")
        shutil.move("forms/any-turned.png", file)
    dgcli("prepare", "folder", "--from", "turned", "--name", "turned")
    for name in ("toy", "turned"):
        dgcli("train", *FINE_TUNE, "--dataset", name, "--steps", 3, "--seed", 0, "--out", f"on-{name}")
    assert Path("on-toy/model.safetensors").read_bytes() == Path("on-turned/model.safetensors").read_bytes()


def test_bad_paths_are_named():
    train()
    Path("empty").mkdir()
    Path("broken.jpg").write_bytes(b"not an image")
    for path in ("missing.jpg", "empty", "broken.jpg"):
        assert path in dgcli("predict", "runs/toy", path, status=2).err
    assert "is not a run" in dgcli("predict", "empty", "broken.jpg", status=2).err


def test_evaluate_matches_classes_by_name_on_another_dataset():
    result = train()
    assert dgcli("evaluate", "--json").json["test_accuracy"] == result["test_accuracy"]
    other = toy_folder(Path("other"), domains=1, seed=1) / "dark"
    shutil.rmtree(other / "blue")
    (other / "red").rename(other / "RED")
    dgcli("prepare", "folder", "--from", other, "--name", "other")
    scores = dgcli("evaluate", "--dataset", "other", "--json").json
    assert min(scores[key] for key in ("test_accuracy", "balanced_accuracy", "macro_f1")) > 0.9
    (other / "RED").rename(other / "reds")
    dgcli("prepare", "folder", "--from", other, "--name", "other")
    assert "does not know: reds" in dgcli("evaluate", "--dataset", "other", status=2).err


def test_unreadable_files_are_named_and_the_rest_answered():
    train()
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
    train()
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

    network = Network(torch.nn.Identity(), Architecture(5, 3))
    features = torch.randn(100, 3)
    zeros = np.zeros(100, np.int64)
    inputs = Counting(features.numpy(), torch.device("cpu"))
    scored = predict_all(network, inputs, np.arange(100), labels=zeros, domains=zeros, sample=14)
    assert alive[1] <= alive[0]
    assert scored.predicted.tolist() == network(features).argmax(1).tolist()
    assert torch.equal(scored.sample_features, features[::7])
