import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist

from dgcli.data.texts import Corpus
from dgcli.explain.evidence import nearest, rationale
from dgcli.explain.figures import rationale_coordinates
from dgcli.explain.gallery import justification
from dgcli.explain.heatmaps import GradCam
from dgcli.explain.quality import Judge, measure
from dgcli.inference.model import TrainedModel
from dgcli.runs.folder import RunFolder
from dgcli.training.validation import centre_distances
from tests.support.browser import opened
from tests.support.cli import dgcli
from tests.support.needs import program
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset, toy_folder

ODD = "<b>&_%$[red]=1+1"


def train(*flags, base=FROZEN, steps=40):
    return RunFolder(
        Path(dgcli("train", *base, "--steps", steps, "--set", f"eval_every={steps - 1}", *flags, "--json").json["run"])
    )


def test_a_run_without_a_generator_gets_one_that_is_kept_and_scored():
    program("java")
    toy_dataset(captions=True)
    run = train("--algo", "ridg")
    first = dgcli("explain", "--json")
    result = first.json
    assert "Fitting a sentence generator" in first.err
    assert set(result["scores"]) == {"BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr-D"}
    assert all(result["scores"][name] > value for name, value in result["constant_baseline"].items())
    assert result["sentence_accuracy"] == result["accuracy"] == run.result().test_accuracy
    assert (result["human_accuracy"], result["images"]) == (1, 24)
    captions = json.loads(Path(result["results"]).read_text(encoding="utf-8"))
    assert all(entry["prediction"] in entry["caption"].split() for entry in captions)
    assert result["distinct"] == len({entry["caption"] for entry in captions}) / 24
    assert "CIDEr-D" in dgcli("report").out

    shutil.rmtree("data")
    again = dgcli("explain", "toy-images/dark/blue/00.png")
    assert "Fitting" not in again.err
    assert "This is a blue because " in again.out
    assert "no nearest images" in again.err
    assert run.explanation()["scores"] == result["scores"]


def test_gvrts_own_generator_is_used_and_class_texts_are_not_scored():
    toy_folder(Path("images"))
    texts = {name: f"a square that is {name} all over" for name in ("blue", "green", "red")}
    Path("texts.json").write_text(json.dumps(texts), encoding="utf-8")
    dgcli("prepare", "folder", "--from", "images", "--name", "toy", "--class-texts", "texts.json")
    run = train("--algo", "gvrt", "--set", "refit_generator=false", steps=120)
    result = dgcli("explain", "--limit", 3, "--json").json
    assert not run.generator_file.exists()
    assert (result["scores"], result["limit"], result["decoding"]["beam"]) == (None, 3, 1)
    assert all(item["sentence"] == texts[item["label"]] for item in result["explanations"])
    assert len({item["label"] for item in result["explanations"]}) > 1


def test_the_gallery_works_offline_filters_and_keeps_names_as_text():
    for domain in toy_folder(Path("images")).iterdir():
        (domain / "red").rename(domain / ODD)
    for number in range(4):
        shutil.copy(f"images/dim/green/0{number}.png", f"images/mid/blue/0{number}.png")
    dgcli("prepare", "folder", "--from", "images", "--name", "toy")
    train(base=FINE_TUNE)
    done = dgcli("explain", "--json")
    assert "No sentences" in done.err
    wrong = round(24 * (1 - done.json["accuracy"]))
    with opened(done.json["gallery"]) as visit:
        page, shown = visit.page, visit.page.locator("article:visible")
        assert shown.count() == 24
        assert page.locator("article img").count() == 48
        assert page.locator("figure img").count() == 2
        page.select_option("#outcome", "wrong")
        assert shown.count() == wrong > 0
        page.select_option("#outcome", "")
        page.select_option("#class", ODD)
        assert 0 < shown.count() == int(page.inner_text("#shown")) < 24
        assert all(ODD.replace("_", " ") in text for text in shown.all_inner_texts())
        assert page.locator("b").count() == 0
        assert (visit.errors, visit.requests, visit.broken_images()) == ([], [], [])


@pytest.mark.parametrize("base", [FROZEN, FINE_TUNE], ids=["frozen", "tuned"])
def test_the_heat_lies_on_the_object_of_the_class_asked_for(base):
    toy_dataset()
    model = TrainedModel(train(base=base, steps=60), "cpu")
    image = torch.full((3, 160, 160), 0.4)
    image[:, 20:60, 20:60], image[:, 100:140, 100:140] = (
        torch.tensor(c)[:, None, None] for c in ([0.9, 0.15, 0.15], [0.1, 0.2, 0.9])
    )
    pixels = (255 * image).byte().permute(1, 2, 0)
    red, blue = GradCam(model.predictor)(torch.stack([pixels, pixels]), torch.tensor([2, 0]))
    assert red[20:60, 20:60].mean() > 2 * red[100:140, 100:140].mean()
    assert blue[100:140, 100:140].mean() > 2 * blue[20:60, 20:60].mean()


@pytest.mark.parametrize("flags", [("--limit", 0), ("--beam", 0), ("--rerank", -1), ("missing.png",)])
def test_bad_arguments_are_named(flags):
    toy_dataset(per_class=2)
    train(steps=2)
    assert str(flags[0]) in dgcli("explain", *flags, status=2).err


def test_the_rationale_ranks_features_by_what_they_add_over_the_runner_up():
    weights = torch.tensor([[1.0, 5, -1, 2], [0, 5, 1, 3]])
    training = torch.tensor([[9.0, 0, 1, 0], [0, 0, -7, 0]])
    reasons = rationale(torch.tensor([3.0, 100, -2, 1]), weights, 0, 1, training, 3)
    assert [(r.feature, r.contribution, r.example) for r in reasons] == [(2, 4, 1), (0, 3, 0)]
    assert [row for row, _ in nearest(torch.tensor([[0.0, 0, -1, 0]]), training, 5)[0]] == [1, 0]


def test_rationale_distances_need_no_rationale_tensor():
    rng = np.random.default_rng(0)
    features, weights, labels = rng.normal(size=(6, 4)), rng.normal(size=(3, 4)), np.array([0, 0, 2, 2, 2, 0])
    full = (features[:, None] * weights).reshape(6, -1)
    assert pdist(rationale_coordinates(features, weights)) == pytest.approx(pdist(full))
    centres = np.array([full[labels == label].mean(0) for label in labels])
    ours = centre_distances(*map(torch.tensor, (features, labels, weights)))
    assert ours["rationale"] == pytest.approx(((full - centres) ** 2).sum(1).mean() / 3)


def test_scores_drop_short_references_and_compare_with_the_commonest_caption():
    corpus = Corpus({0: ["A red bird."], 1: ["a red bird", "a blue bird"], 2: ["one blue bird"]})
    references = [["a red bird", "THIS bird is as red as a rose"], ["one blue bird"], []]
    sentences = ["this bird is as red as a rose", "one blue bird", "unscored"]
    result = measure(sentences, references, [0, 1, 1], corpus, Judge(corpus, np.array([0, 0, 1])), meteor=False)
    assert (result["constant_sentence"], result["distinct"]) == ("a red bird", 1)
    assert result["scores"]["ROUGE-L"] == pytest.approx(100)
    assert result["constant_baseline"]["ROUGE-L"] < 40


def test_the_sentence_names_the_class_as_a_person_does():
    assert justification("003.Sooty_Albatross", "it is grey") == "This is a Sooty Albatross because it is grey."
    assert justification("elephant", None) == "This is an elephant."
    assert justification("Crow", "a bird with wings that are black").startswith("This is a Crow because it is a bird")
    for whole in ("a black bird has wings with bars", "a cauda é preta"):
        assert justification("Crow", whole) == f"This is a Crow because {whole}."


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_read_only_run_is_explained_into_another_folder():
    toy_dataset(captions=True, per_class=2)
    run = train(steps=3).path
    for path in (run, *run.iterdir()):
        path.chmod(0o555)
    as_a_user = []
    if os.geteuid() == 0:  # who would ignore permissions
        program("setpriv")
        as_a_user = ["setpriv", "--bounding-set=-dac_override"]
    script = (
        "from tests.support.cli import dgcli\n"
        "flags = 'explain', 'toy-images/dim/red/00.png'\n"
        "assert 'is read-only. Give --out' in dgcli(*flags, status=2).err\n"
        "assert 'not kept' in dgcli(*flags, '--out', 'pages').err"
    )
    before, root = sorted(run.iterdir()), str(Path(__file__).parents[2])
    subprocess.run([*as_a_user, sys.executable, "-c", script], check=True, env={**os.environ, "PYTHONPATH": root})
    assert json.loads(Path("pages/captions.json").read_text("utf-8"))[0]["caption"]
    assert sorted(run.iterdir()) == before
