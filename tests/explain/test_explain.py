"""`dgcli explain`: sentences and their scores, heat maps, rationales and the gallery."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist

from dgcli.data.texts import Corpus
from dgcli.explain import wording
from dgcli.explain.claims.consensus import Consensus, length_penalty
from dgcli.explain.evidence import Contribution, nearest, rationale
from dgcli.explain.figures import rationale_coordinates
from dgcli.explain.gallery import rows_to_show
from dgcli.explain.heatmaps import GradCam
from dgcli.explain.quality import class_captions, measure
from dgcli.explain.subjects import Subjects
from dgcli.inference.loading import load_model
from dgcli.runs.folder import RunFolder
from dgcli.scoring.metrics import overlap_scores
from dgcli.training.validation import centre_distances
from tests.support.browser import opened
from tests.support.cli import dgcli
from tests.support.needs import program, without_java
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset, toy_folder

ODD_NAME = "<b>&_%$[red]=1+1"


def train(*flags, base=FROZEN, steps=40):
    result = dgcli("train", *base, "--steps", steps, "--set", f"eval_every={steps - 1}", *flags, "--json").json
    return RunFolder(Path(result["run"]))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "writer"), [((), "claims"), (("--beam", 3), "generator")])
def test_sentences_are_learnt_once_and_scored(flags, writer, monkeypatch):
    if writer == "claims":
        program("java")
    else:
        without_java(monkeypatch)
    toy_dataset(captions=True)
    run = train("--algo", "ridg")
    first = dgcli("explain", *flags, "--json")
    result = first.json
    assert "Learning phrases" in first.err
    assert ("Fitting a sentence generator" in first.err) == (writer == "generator")
    assert result["sentences"] == writer
    assert result["decoding"]["beam"] == (3 if writer == "generator" else None)
    assert result["scores"].keys() == result["class_baseline"].keys() == result["swapped"].keys()
    assert set(result["scores"]) == {"BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr-D"}
    assert all(result["scores"][name] > value for name, value in result["constant_baseline"].items() if value)
    assert result["sentence_accuracy"] >= result["accuracy"] == run.result().test_accuracy
    assert result["human_accuracy"] == 1
    assert result["images"] == 24
    captions = json.loads(Path(result["results"]).read_text(encoding="utf-8"))
    # The generator is told the predicted class, while claims are read off the image.
    assert all(entry["prediction" if flags else "label"] in entry["caption"].split() for entry in captions)
    assert result["distinct"] == len({entry["caption"] for entry in captions}) / 24
    assert all(name in dgcli("report").out for name in ("CIDEr-D", "class baseline", "swapped"))

    shutil.rmtree("data")
    again = dgcli("explain", "toy-images/dark/blue/00.png", *flags)
    assert "kept with the run" not in again.err
    assert re.search(r"This is a blue, not a \w+, because of .* Description: .*blue", again.out)
    assert "no nearest images" in again.err
    assert run.explanation()["scores"] == result["scores"]


@pytest.mark.slow
def test_gvrts_own_generator_is_used_and_class_texts_are_not_scored():
    toy_folder(Path("images"))
    texts = {name: f"a square that is {name} all over" for name in ("blue", "green", "red")}
    Path("texts.json").write_text(json.dumps(texts), encoding="utf-8")
    dgcli("prepare", "folder", "--from", "images", "--name", "toy", "--class-texts", "texts.json")
    run = train("--algo", "gvrt", "--set", "refit_generator=false", steps=120)
    result = dgcli("explain", "--limit", 3, "--json").json
    assert not run.generator_file.exists()
    assert result["scores"] is None
    assert result["limit"] == 3
    assert result["decoding"]["beam"] == 1
    assert all(item["sentence"] == texts[item["label"]] for item in result["explanations"])
    assert len({item["label"] for item in result["explanations"]}) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "can_write"), [(3, False), (120, True)])
def test_a_generator_that_has_not_learnt_to_write_is_pointed_out(steps, can_write, monkeypatch):
    without_java(monkeypatch)
    toy_dataset(captions=True)
    train("--algo", "gvrt", "--set", "refit_generator=false", "--set", "reward_weight=0", steps=steps)
    assert ("no better than one constant sentence" not in dgcli("explain", "--cards", 1).err) == can_write


@pytest.mark.slow
def test_the_gallery_works_offline_filters_and_keeps_names_as_text():
    for domain in toy_folder(Path("images")).iterdir():
        (domain / "red").rename(domain / ODD_NAME)
    for number in range(4):
        shutil.copy(f"images/mid/green/0{number}.png", f"images/mid/blue/0{number}.png")
    dgcli("prepare", "folder", "--from", "images", "--name", "toy")
    train("--target", "mid", "--target", "light", base=FINE_TUNE)
    done = dgcli("explain", "--json")
    assert "No sentences" in done.err
    folder = Path(done.json["gallery"]).parent
    assert all((folder / f"{plot}.pdf").read_bytes().startswith(b"%PDF") for plot in ("tsne", "centres"))
    assert (folder / "tsne.csv").read_text(encoding="utf-8").count(",light,") == 2 * 24
    assert (folder / "centres.csv").read_text(encoding="utf-8").startswith("run,step,rationale,feature,logit\nERM,0,")
    wrong = round(done.json["images"] * (1 - done.json["accuracy"]))
    with opened(done.json["gallery"], width=360) as visit:
        page = visit.page
        shown = page.locator("article:visible")
        assert shown.count() == 48
        assert all("Margin over" in text and "Drop in margin" in text for text in shown.all_inner_texts())
        assert page.locator(".ring").count() == page.locator(".view .pin.reason").count() > 0
        assert page.locator("article .view img").count() == 96
        assert page.locator("article .matches img").count() == 48 * 5
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.select_option("#domain", "light")
        assert shown.count() == 24
        page.select_option("#domain", "")
        assert page.locator("figure img").count() == 2
        page.select_option("#outcome", "wrong")
        assert shown.count() == wrong > 0
        assert all(text.startswith("Wrong: ") for text in shown.all_inner_texts())
        assert f"{wrong} of {wrong} mistake" in page.inner_text("form")
        page.goto(Path(folder, "captions.json").absolute().as_uri())
        page.go_back()
        assert shown.count() == (wrong if page.input_value("#outcome") else 48)
        page.select_option("#outcome", "wrong")
        page.select_option("#class", "green")
        assert "No wrong answers" in page.inner_text("form")
        page.select_option("#class", "")
        page.locator("#domain").press("Tab")
        page.keyboard.press("Enter")
        assert page.locator("dialog img").is_visible()
        page.keyboard.press("Escape")
        page.select_option("#outcome", "")
        page.select_option("#class", ODD_NAME)
        assert 0 < shown.count() == int(page.inner_text("#shown")) < 24
        assert all(ODD_NAME.replace("_", " ") in text for text in shown.all_inner_texts())
        assert page.locator("b").count() == 0
        assert (visit.errors, visit.requests, visit.broken_images()) == ([], [], [])


@pytest.mark.slow
@pytest.mark.parametrize("base", [FROZEN, FINE_TUNE], ids=["frozen", "tuned"])
def test_the_heat_lies_on_the_object_of_the_class_asked_for(base):
    toy_dataset()
    model = load_model(train(base=base, steps=60), "cpu")
    image = torch.full((3, 160, 160), 0.4)
    image[:, 20:60, 20:60] = torch.tensor([0.9, 0.15, 0.15])[:, None, None]
    image[:, 100:140, 100:140] = torch.tensor([0.1, 0.2, 0.9])[:, None, None]
    pixels = (255 * image).byte().permute(1, 2, 0)
    red, blue = GradCam(model)(torch.stack([pixels, pixels]), torch.tensor([2, 0]))
    assert red[20:60, 20:60].mean() > 2 * red[100:140, 100:140].mean()
    assert blue[100:140, 100:140].mean() > 2 * blue[20:60, 20:60].mean()


@pytest.mark.parametrize(
    "flags",
    [
        ("--limit", 0),
        ("--beam", 0),
        ("--rerank", -1),
        ("--against", "pink"),
        ("--sentences", "claims"),
        ("missing.png",),
    ],
)
def test_bad_arguments_are_named(flags):
    toy_dataset(per_class=2)
    train(steps=2)
    assert str(flags[0]) in dgcli("explain", *flags, status=2).err


def test_the_rationale_ranks_features_by_what_they_add_over_the_runner_up():
    weights = torch.tensor([[1.0, 5, -1, 2], [0, 5, 1, 3]])
    training = torch.tensor([[9.0, 0, 1, 0], [0, 0, -7, 0]])
    contributions = rationale(torch.tensor([3.0, 100, -2, 1]), weights[0] - weights[1], training, count=3)
    assert contributions == [Contribution(feature=2, value=4, example=1), Contribution(feature=0, value=3, example=0)]
    assert [row for row, _ in nearest(torch.tensor([0.0, 0, -1, 0]), training, count=5)] == [1, 0]


def test_rationale_distances_need_no_rationale_tensor():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(6, 4))
    weights = rng.normal(size=(3, 4))
    labels = np.array([0, 0, 2, 2, 2, 0])
    full = (features[:, None] * weights).reshape(6, -1)
    assert pdist(rationale_coordinates(features, weights)) == pytest.approx(pdist(full))
    centres = np.array([full[labels == label].mean(0) for label in labels])
    ours = centre_distances(*map(torch.tensor, (features, labels, weights)))
    assert ours["rationale"] == pytest.approx(((full - centres) ** 2).sum(1).mean() / 3)


def test_scores_drop_short_references_and_compare_with_the_commonest_caption():
    corpus = Corpus({0: ["A red bird."], 1: ["a red bird", "a blue bird"], 2: ["one blue bird"]})
    references = [["a red bird", "THIS bird is as red as a rose"], ["one blue bird"], []]
    sentences = ["this bird is as red as a rose", "one blue bird", "unscored"]
    labels = [0, 1, 1]
    predicted = [0, 0, 1]
    result = measure(sentences, references, labels, predicted, corpus, dataset_labels=np.array([0, 0, 1]), meteor=False)
    assert result["constant_sentence"] == "a red bird"
    assert result["distinct"] == 1
    assert result["scores"]["ROUGE-L"] == pytest.approx(100)
    assert result["constant_baseline"]["ROUGE-L"] < 40
    assert result["class_baseline"] == result["constant_baseline"]  # both are predicted as the class of "a red bird"
    assert result["swapped"]["ROUGE-L"] < 30


def test_the_class_baseline_is_the_caption_with_the_highest_mean_cider():
    rng = np.random.default_rng(0)
    words = [f"w{number}" for number in range(12)]
    captions = [" ".join(rng.choice(words, rng.integers(4, 12))) for _ in range(20)]
    consensus = Consensus([[tuple(caption.split())] for caption in captions])
    table = (consensus.candidates @ consensus.references.T).toarray() * length_penalty(*[consensus.lengths] * 2)
    for row in range(3):
        exact = overlap_scores([[captions[row]] * 20], [[caption] for caption in captions])[0]["CIDEr-D"]
        assert table[row].mean() == pytest.approx(exact, rel=1e-4)
    best = (table.sum(1) - table.diagonal()).argmax()
    corpus = Corpus({index: [caption] for index, caption in enumerate(captions)})
    assert class_captions(corpus, np.zeros(20, int)) == {0: captions[best]}


def test_the_gallery_shows_rare_mistakes():
    logits = torch.tensor([[1.0, 0.0]] * 500)
    labels = np.isin(np.arange(500), [7, 333]).astype(int)
    subjects = Subjects([Path()] * 500, names=[], features=logits, logits=logits, preprocessing=None, labels=labels)
    rows = rows_to_show(subjects, 12)
    assert len(rows) == 12
    assert {7, 333} < set(rows)


def test_the_sentence_names_the_class_as_a_person_does():
    assert wording.as_in_gvrt("003.Sooty_Albatross", "it is grey") == "This is a Sooty Albatross because it is grey."
    assert wording.untested("elephant", None) == "This is an elephant."
    assert wording.as_in_gvrt("Crow", "a bird with wings that are black").startswith(
        "This is a Crow because it is a bird"
    )
    for sentence in ("a black bird has wings with bars", "a cauda é preta"):
        assert wording.as_in_gvrt("Crow", sentence) == f"This is a Crow because {sentence}."


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_read_only_run_is_explained_into_another_folder():
    toy_dataset(captions=True, per_class=2)
    run = train(steps=3).path
    for path in (run, *run.iterdir()):
        path.chmod(0o555)
    as_a_user = []
    if os.geteuid() == 0:  # root would ignore the permissions
        program("setpriv")
        as_a_user = ["setpriv", "--bounding-set=-dac_override"]
    script = (
        "from tests.support.cli import dgcli\n"
        "flags = 'explain', 'toy-images/dim/red/00.png'\n"
        "assert 'is read-only. Give --out' in dgcli(*flags, status=2).err\n"
        "assert 'not kept' in dgcli(*flags, '--out', 'pages').err"
    )
    before = sorted(run.iterdir())
    root = str(Path(__file__).parents[2])
    subprocess.run([*as_a_user, sys.executable, "-c", script], check=True, env={**os.environ, "PYTHONPATH": root})
    assert json.loads(Path("pages/captions.json").read_text("utf-8"))[0]["caption"]
    assert sorted(run.iterdir()) == before
