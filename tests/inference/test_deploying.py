"""From a trained run to production: confidence, abstaining, shift, a loaded model, and the second round."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import dgcli as package
from dgcli.dataset import inspection
from dgcli.inference.calibration import Calibration
from dgcli.inference.shift import judge_batch
from dgcli.models.confidence import confidence, fit_temperature
from tests.support.cli import dgcli
from tests.support.toy import FROZEN, toy_dataset, toy_folder


def train(out="runs/toy", *flags):
    return dgcli("train", *FROZEN, "--steps", 40, "--set", "eval_every=39", "--out", out, *flags, "--json").json


def recoloured(folder):
    """Writes squares of colours that the model never saw, each between two that it knows."""
    for file in toy_folder(Path(folder), seed=3, domains=1).rglob("*.png"):
        pixels = np.asarray(Image.open(file))
        Image.fromarray(pixels // 2 + np.roll(pixels, 1, axis=2) // 2).save(file)
    return folder


def test_the_temperature_makes_the_confidence_match_the_accuracy():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    temperature = fit_temperature(3 * logits, labels)
    assert temperature == pytest.approx(3, rel=0.06)
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    assert confidence(3 * logits, temperature).mean().item() == pytest.approx(accuracy, abs=0.02)


def test_with_many_classes_fainter_logits_give_the_same_confidence():
    logits = torch.randn(8, 30, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(confidence(logits / 2, 0.3), confidence(logits, 0.3))
    torch.testing.assert_close(confidence(logits, None), logits.softmax(1).amax(1))


@pytest.mark.slow
def test_it_abstains_on_the_unknown_and_the_user_can_move_the_thresholds():
    toy_dataset(per_class=30)
    train()

    def abstained(folder, *flags):
        return np.mean([row["abstain"] for row in dgcli("predict", "toy", folder, *flags, "--json").json])

    # An untrained backbone tells only about half of them from the known colours.
    assert abstained(recoloured("unknown")) > 0.35 > 0.15 > abstained("toy-images/mid")
    assert abstained("unknown", "--abstain-rate", 0) == 0
    assert abstained("unknown", "--abstain-rate", 0, "--min-confidence", 1) > 0.9
    assert abstained("toy-images/dim", "--abstain-rate", 0.6) > 0.3
    assert "--abstain-rate" in dgcli("predict", "toy", "unknown", "--abstain-rate", 5, status=2).err


@pytest.mark.slow
def test_shift_tells_new_data_from_more_of_the_same():
    toy_dataset(per_class=30)
    train("runs/toy", "--set", "split=published")  # how sure an untrained backbone is of new colours varies by split
    toy_folder(Path("more"), seed=1, domains=3)
    same, one_source, other = (
        dgcli("shift", "toy", path, "--json").json for path in ("more", "more/dark", recoloured("new"))
    )
    assert (same["shifted"], one_source["shifted"], other["shifted"]) == (False, False, True)
    assert same["estimated_accuracy"] > 0.9 > 0.7 > other["estimated_accuracy"]
    assert same["abstained"] < 0.15 < 0.35 < other["abstained"]
    one_outlier = dgcli("shift", "toy", "more", "new/dark/red/00.png", "--json").json
    assert Path(one_outlier["strangest"][0]["path"]) == Path("new/dark/red/00.png")
    few = dgcli("shift", "toy", "new/dark/red/00.png").out
    assert all(words in few for words in ("cannot be judged", "Too few images", "cannot see", "outlier scores"))


@pytest.mark.parametrize(("distance", "collapses"), [(0, False), (1, False), (1, True)])
def test_the_estimates_range_allows_for_a_model_that_is_sure_and_wrong(distance, collapses):
    labels = torch.arange(400) % 4
    sureness = torch.linspace(0.9, 1, 400)
    outlier_scores = torch.linspace(0, 0.1, 400)
    calibration = Calibration(
        temperature=torch.tensor(1.0),
        centre=torch.zeros(2),
        training=torch.eye(2),
        domains=torch.zeros(400),
        correct=torch.ones(400, dtype=torch.bool),
        confidence=sureness,
        familiarity=sureness,
        outlier_scores=outlier_scores,
        predicted=labels,
    )
    predicted = labels * (not collapses)
    shift = judge_batch(
        calibration, ["x"] * 400, "abcd", predicted, sureness, sureness < 0, outlier_scores + distance, 0
    )
    accuracy = (predicted == labels).float().mean().item()
    assert shift["shifted"] == bool(distance)
    assert abs(shift["estimated_accuracy"] - accuracy) <= shift["margin"]
    assert (shift["margin"] > 0.05) == collapses == any("sure and wrong" in note for note in shift["notes"])


def test_a_run_without_a_calibration_gets_one_or_says_that_it_has_none():
    toy_dataset()
    train()
    stored = dgcli("predict", "toy", "toy-images/mid", "--json").json
    Path("runs/toy/calibration.safetensors").unlink()
    assert dgcli("predict", "toy", "toy-images/mid", "--json").json == stored
    Path("runs/toy/calibration.safetensors").unlink()
    shutil.rmtree("data")
    done = dgcli("predict", "toy", "toy-images/mid", "--json")
    assert "has no calibration" in done.err
    assert all(row["confidence"] == pytest.approx(row["probability"]) and not row["abstain"] for row in done.json)
    assert "no record of its sources" in dgcli("shift", "toy", "toy-images/mid", status=2).err


def test_the_calibration_file_keeps_its_tensor_names():
    toy_dataset()
    train()
    names = {"temperature", "centre", "training", "domains", "correct", "confidence", "familiarity", "strangeness"}
    assert load_file("runs/toy/calibration.safetensors").keys() == names | {"labels", "predicted", "logits"}


def test_the_csv_keeps_names_as_text_and_replaces_no_file_of_the_users():
    toy_dataset()
    train()
    shutil.copy("toy-images/mid/red/00.png", "=1+1, é.png")
    for _ in range(2):
        (row,) = dgcli("predict", "toy", "=1+1, é.png", "--top", 2, "--out", "out.csv", "--json").json
    (stored,) = csv.DictReader(io.StringIO(Path("out.csv").read_text(encoding="utf-8")))
    assert (stored["path"], stored["label"], stored["label_2"]) == ("'=1+1, é.png", "red", row["top"][1]["label"])
    assert (float(stored["confidence"]), stored["abstain"]) == (row["confidence"], str(row["abstain"]).lower())
    Path("mine.csv").write_text("path,label\n", encoding="utf-8")
    assert "did not write" in dgcli("predict", "toy", "=1+1, é.png", "--out", "mine.csv", status=2).err


def test_a_loaded_model_needs_no_run_and_takes_any_form_of_an_image():
    toy_dataset()
    train()
    file = Path("toy-images/mid/red/00.png")
    model = package.load("runs/toy")
    (expected,) = package.predict("runs/toy", file)
    shutil.rmtree("runs")
    image = Image.open(file)
    pixels = np.asarray(image)
    forms = [str(file), file.read_bytes(), io.BytesIO(file.read_bytes()), image, image.convert("RGBA")]
    for form in (*forms, pixels, pixels / 255, pixels.astype(int), pixels[None], torch.tensor(pixels), [file]):
        (row,) = model.predict(form)
        assert row | {"path": str(file)} == expected
    assert [row["path"] for row in model.predict([file, pixels])] == [str(file), "<image 1>"]
    for bad, cause in ((b"text", "not an image"), (pixels.transpose(2, 0, 1), r"RGB\(A\) last"), (7, "int is not")):
        with pytest.raises(package.UserError, match=cause):
            model.predict(bad)


def test_a_model_to_deploy_is_told_how_it_would_do_without_each_source():
    swapped = toy_folder(Path("images")) / "mid"
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (swapped / old).rename(swapped / new)
    dgcli("prepare", "folder", "--from", "images", "--name", "toy")
    estimate = train("runs/final", "--target", "none")["new_source"]
    assert [*estimate["left_out"]] == ["dark", "dim", "light", "mid"]
    assert estimate["left_out"]["mid"] < 0.5 < estimate["left_out"]["dark"]
    assert estimate["accuracy"] == pytest.approx(np.mean([*estimate["left_out"].values()]))
    assert "new_source" not in train("runs/tested")


@pytest.mark.slow
def test_the_second_round_costs_only_the_new_images_and_is_compared_fairly(monkeypatch):
    toy_dataset(per_class=20, domains=3)
    for domain in Path("toy-images").iterdir():  # the first model never sees blue
        shutil.move(domain / "blue", Path(f"{domain.name}-blue"))
    dgcli("prepare", "folder", "--from", "toy-images", "--name", "toy")
    train("runs/first", "--target", "none")

    for domain in Path("toy-images").iterdir():
        shutil.move(f"{domain.name}-blue", domain / "blue")
    Path("toy-images/dim/red/00.png").rename("toy-images/dim/green/relabelled.png")
    shutil.move(toy_folder(Path("new"), per_class=2, seed=1) / "mid", "toy-images/site")
    decoded = []
    decode = inspection.decode

    def recording_decode(path, *arguments):
        decoded.append(path)
        return decode(path, *arguments)

    monkeypatch.setattr(inspection, "decode", recording_decode)
    fingerprint = package.prepare("folder", package.Options(source="toy-images", name="toy")).fingerprint
    assert len(decoded) == 6
    again = dgcli("train", *FROZEN, "--steps", 40, "--target", "none", "--out", "runs/second")
    assert "tiny-cnn: 66 images" in again.err

    result = dgcli("compare", "runs/second", "runs/first", "--json").json
    assert 12 <= result["n"] == result["validation_images"] <= 37
    assert result["gained"] >= 6 and result["lost"] <= 1
    assert result["accuracy"] - result["other_accuracy"] == pytest.approx(
        (result["gained"] - result["lost"]) / result["n"]
    )
    assert "The new model is better" in dgcli("compare", "runs/second", "runs/first").out
    dgcli("cache", "--clear", "checks")
    assert package.prepare("folder", package.Options(source="toy-images", name="toy")).fingerprint == fingerprint
    assert len(decoded) == 6 + 186
