"""Uneven classes: what is trained for, what is reported, and what is abstained on."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import dgcli as library
from dgcli.config.resolve import resolve
from dgcli.inference.calibration import Calibration, thresholds_of
from dgcli.inference.metrics import auroc, class_scores
from dgcli.models.confidence import familiarity
from dgcli.training.trainer import Trainer
from dgcli.training.verdicts import find_weaknesses
from tests.support.cli import dgcli
from tests.support.toy import drawn_dataset, toy_dataset

FROZEN = ("--backbone", "tiny-cnn", "--image-size", 32, "--steps", 200, "--set", "precision=float32", "--json")


def slightly_redder(rng, label, domain):
    """The classes overlap, so a model that aims at plain accuracy gives up on much of the rare one."""
    return np.full((32, 32, 3), 120.0) + np.array([rng.normal(18 * (label == "rare"), 10), 0, 0])


@pytest.mark.slow
def test_by_default_a_rare_class_is_found_and_not_abstained_on():
    drawn_dataset(slightly_redder, {"common": 570, "rare": 30})
    balanced = dgcli("train", *FROZEN).json
    plain = dgcli("train", *FROZEN, "--set", "selection_metric=accuracy").json
    assert (balanced["selection_metric"], plain["selection_metric"]) == ("balanced_accuracy", "accuracy")
    assert balanced["majority_baseline"] == pytest.approx(0.95, abs=0.02)
    assert balanced["test"]["c"]["recall"]["rare"] > 0.7 > 0.4 > plain["test"]["c"]["recall"]["rare"]
    assert balanced["test"]["c"]["auroc"] > 0.8
    assert plain["test_accuracy"] > balanced["test_accuracy"]
    assert not balanced["warnings"]
    assert not balanced["collapsed"]

    evaluated = dgcli("evaluate", balanced["run"], "--json").json
    assert evaluated["auroc"] == pytest.approx(balanced["test"]["c"]["auroc"])
    assert evaluated["majority_baseline"] == balanced["majority_baseline"]
    answers = library.load(balanced["run"]).predict("drawn-images/c/rare")
    assert np.mean([answer["abstain"] for answer in answers]) < 0.15


def test_prepare_says_when_classes_are_uneven():
    drawn_dataset(slightly_redder, {"common": 9, "rare": 1})
    assert (
        "uneven: common has 27 images (90%), and rare has 3" in dgcli("prepare", "folder", "--from", "drawn-images").out
    )
    toy_dataset(per_class=2)
    assert "uneven" not in dgcli("prepare", "folder", "--from", "toy-images", "--name", "even").out


def test_train_says_when_the_target_is_missed():
    def vanishing(rng, label, domain):
        return np.full((32, 32, 3), 120.0) + np.array([80 * (label == "rare" and domain != "c"), 0, 0])

    drawn_dataset(vanishing, {"common": 40, "rare": 20})
    done = dgcli("train", *FROZEN)
    assert "On c, the model is little better than the majority baseline" in done.err
    assert "On c, the model misses most images of rare (0 of" in done.err
    assert done.json["weaknesses"] == done.json["warnings"]
    assert "misses a class" in " ".join(dgcli("report").out.split())


def test_a_model_that_finds_both_classes_is_not_blamed_for_its_plain_accuracy():
    labels = np.repeat([0, 1], [950, 50])
    predicted = np.where(np.arange(1000) % 5, labels, 1 - labels)
    scores = class_scores(labels, predicted, ["a", "b"])
    assert scores["accuracy"] < scores["majority_baseline"] == 0.95
    assert scores["recall"] == {"a": 0.8, "b": 0.8}
    assert not list(find_weaknesses("t", scores, ["a", "b"]))


def test_auroc_equals_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=300)
    margins = (labels + rng.normal(size=300)).round()
    assert auroc(labels, margins) == pytest.approx(roc_auc_score(labels, margins))


@pytest.mark.parametrize("rare_images", [8, 200])
def test_each_class_is_abstained_on_about_as_often(rare_images):
    generator = torch.Generator().manual_seed(0)

    def logits_of(label, count):
        margins = (8 if label == 0 else 2) * (0.2 + torch.rand(count, generator=generator))
        return torch.stack([margins * (label == 0), margins * (label == 1)], 1)

    def abstained(balanced):
        logits = torch.cat([logits_of(0, 19 * rare_images), logits_of(1, rare_images)])
        unused = dict.fromkeys(["centre", "training", "domains", "correct", "confidence", "outlier_scores"])
        calibration = Calibration(
            torch.tensor(1.0), **unused, familiarity=familiarity(logits), predicted=logits.argmax(1), balanced=balanced
        )
        thresholds = thresholds_of(calibration, None, 0)
        return [thresholds.judge(logits_of(label, 2000))[1].float().mean() for label in (0, 1)]

    assert abstained(balanced=False)[1] > 0.3
    assert max(abstained(balanced=True)) < 0.1


def test_a_class_that_most_sources_lack_is_not_outvoted():
    dataset = drawn_dataset(slightly_redder, {"common": 10, "rare": 10}, domains="abcd")
    for file in [*dataset.root.glob("a/rare/*"), *dataset.root.glob("b/rare/*")]:
        file.unlink()
    dataset = library.prepare("folder", library.Options(source=dataset.root, name="drawn"))
    config = resolve(library.Request(backbone="tiny-cnn", frozen=False, image_size=32), dataset, precision="float32")
    network = Trainer(config, torch.device("cpu")).model.network
    features = torch.zeros(1, network.architecture.features)
    offset = network.train().logits(features) - network.eval().logits(features)
    assert offset.softmax(1)[0].tolist() == pytest.approx([5 / 6, 1 / 6])
