"""The preset `auto`: what its model search sees, chooses and stores."""

import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from dgcli import Options, open_run, prepare
from dgcli.algorithms import registry
from dgcli.auto import frozen_stage
from dgcli.auto.probes import cross_validated_logits
from dgcli.auto.scoreboard import Scoreboard
from dgcli.models.class_names import are_words
from dgcli.training.validation import Validator
from tests.support.cli import dgcli, dgcli_process
from tests.support.toy import toy_dataset, toy_folder

SMALL = ("--image-size", 32, "--steps", 30, "--device", "cpu", "--set", "precision=float32", "--json")


def train(*arguments, status=0):
    return dgcli("train", *SMALL, *arguments, status=status)


@pytest.mark.slow
def test_it_is_the_default_and_says_and_stores_what_it_chose(small_backbones, monkeypatch):
    toy_dataset()
    monkeypatch.setattr(frozen_stage, "ENOUGH", 2)  # so that it tries them all
    done = train("--algo", "ridg", "--frozen")
    record = open_run().record
    assert (record["preset"], record["model_search"]["images"]) == ("auto", 90)
    assert [one["backbone"] for one in record["model_search"]["candidates"]] == [
        *small_backbones[:2],
        "+".join(small_backbones[:2]),
    ]
    assert record["weights"]["name"] == record["model_search"]["chosen"]["backbone"]
    assert f"chose {record['weights']['name']}" in done.err
    assert record["model_search"]["reason"] in done.err
    assert done.json["validation_accuracy"] > 0.9
    assert dgcli("evaluate", "--json").json["test_accuracy"] == done.json["test_accuracy"]
    assert f"chose {record['weights']['name']} for mid" in " ".join(dgcli("report").out.split())


@pytest.mark.slow
def test_the_targets_images_and_labels_do_not_change_the_choice():
    toy_dataset()
    first = open_run(train().json["run"])
    target, rng = Path("toy-images/mid"), np.random.default_rng(0)
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (target / old).rename(target / new)
    for file in [*target.glob("green/*"), *(target / "red" / f"more{n}.png" for n in range(9))]:
        Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)).save(file)
    prepare("folder", Options(source="toy-images", name="toy"))
    dgcli("cache", "--clear", "all")
    second = open_run(train().json["run"])
    assert second.result()["test_accuracy"] < first.result()["test_accuracy"]
    assert second.record["model_search"] == first.record["model_search"]


@pytest.mark.slow
def test_every_method_for_frozen_features_runs_and_all_share_one_choice(monkeypatch):
    toy_dataset(captions=True)
    best_head, fitted = frozen_stage._best_head, []
    monkeypatch.setattr(frozen_stage, "_best_head", lambda *given: fitted.append(given[1]) or best_head(*given))
    methods = [name for name, method in registry.algorithms().items() if name != "zero-shot"]
    choices = []
    for trial, name in enumerate(methods):
        needs = registry.algorithms()[name].needs
        if not (needs.pixels or needs.inner_layers or needs.batch_norm):
            extra = ("--set", "text_encoder=ste") if name == "gvrt" else ()
            train("--algo", name, "--trial", trial, "--steps", 3, "--frozen", *extra)
            choices.append(open_run().record["model_search"])
    assert len(choices) > 15
    assert all(choice == choices[0] for choice in choices)
    assert len(fitted) == len(set(fitted)) > 0


def test_names_that_mean_nothing_give_the_model_that_no_names_give(small_backbones):
    for folder in list(toy_folder(Path("images")).glob("*/*")):
        folder.rename(folder.with_name(f"n0{len(folder.name)}"))
    prepare("folder", Options(source="images", name="numbered"))
    train("--backbone", small_backbones[0])
    assert not open_run().record["model_search"]["chosen"]["class_names"]
    assert not Path("cache/sentences").exists()


@pytest.mark.parametrize(
    "names", [["0", "1"], ["n01440764", "n01443537"], ["class_1", "class_2", "class_3"], ["A", "B"]]
)
def test_numbers_and_codes_are_not_words(names):
    assert not are_words(names)


@pytest.mark.parametrize("names", [["cat", "dog"], ["001.Sooty_Albatross", "002.Fish_Crow"], ["猫", "犬"]])
def test_words_are(names):
    assert are_words(names)


def test_good_names_help_where_the_sources_mislead_and_bad_names_do_no_harm():
    generator = torch.Generator().manual_seed(0)
    labels, held_out = torch.arange(400) % 2, torch.arange(400) >= 200
    features = torch.randn(400, 20, generator=generator) * 0.3
    features[:, 0] += labels - 0.5
    features[:, 1] += (labels - 0.5) * torch.where(held_out, -1.5, 1.5)  # a shortcut that the held-out domain reverses
    good = torch.zeros(2, 20).index_fill(1, torch.tensor(0), 1) * torch.tensor([[-1.0], [1.0]])

    def logits(directions):
        return cross_validated_logits(features, labels.numpy(), held_out.numpy(), directions, [10], False)[0, held_out]

    assert (logits(good).argmax(1) == labels[held_out]).float().mean() > 0.9
    assert (logits(0 * good).argmax(1) == labels[held_out]).float().mean() < 0.5
    assert torch.equal(logits(-good), logits(0 * good))


@pytest.mark.parametrize(("cheap", "chosen"), [(1000, "cheap"), (987, "cheap"), (960, "dear")])
def test_the_cheaper_backbone_wins_a_tie(cheap, chosen):
    def tried(name, right):
        logits = torch.zeros(1000, 2)
        logits[right:, 1] = 1
        return board.score(logits, np.arange(1000), backbone=name)

    sample = SimpleNamespace(labels=np.zeros(1000, int), rows=np.arange(1000))
    board = Scoreboard(SimpleNamespace(is_balanced=False), sample, None, None, None)
    assert frozen_stage.choose(board, [tried("cheap", cheap), tried("dear", 990)]).candidate.backbone == chosen


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["erm", "mldg"])
def test_a_head_from_the_names_is_held_near_them(small_backbones, algo, monkeypatch):
    toy_dataset()
    validate, rising = Validator.validate, itertools.count()
    # The last step must be selected, even if the first is as accurate.
    monkeypatch.setattr(
        Validator, "validate", lambda *given: validate(*given).model_copy(update={"validation_score": next(rising)})
    )

    def head(*arguments):
        flags = ("--algo", algo, "--backbone", small_backbones[0], "--set", "head_init=class-names", *arguments)
        run = train("--set", "eval_every=1000", *flags).json["run"]
        return load_file(Path(run, "model.safetensors"))["classifier.weight"]

    start = head("--set", "lr=1e-12")
    assert (head("--set", "l2_sp=100") - start).norm() < (head("--set", "l2_sp=0") - start).norm() / 3


@pytest.mark.slow
def test_one_source_is_divided_for_the_search():
    toy_dataset()
    assert "parts of the one source" in train("--source", "dark").err


def test_it_uses_what_is_cached_and_says_so(small_backbones):
    toy_dataset()
    train("--backbone", small_backbones[1])
    shutil.rmtree(small_backbones[0].removeprefix("hf:"))
    done = train()
    assert open_run().record["model_search"]["chosen"]["backbone"] == small_backbones[1]
    assert f"since {small_backbones[0]} cannot be loaded" in done.json["warnings"][0]


@pytest.mark.slow
def test_with_no_network_and_nothing_cached_it_says_what_to_download(monkeypatch):
    toy_dataset(per_class=5)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").absolute()))
    refused = dgcli_process("train", "--device", "cpu", status=2)
    assert "hf download google/siglip2-base-patch16-224" in refused.err


def test_a_run_begun_under_laptop_resumes_under_it(monkeypatch):
    toy_dataset()
    with monkeypatch.context() as earlier:
        earlier.setattr("dgcli.config.resolve.default_preset", lambda *_, **__: "laptop")
        run = train("--backbone", "tiny-cnn").json["run"]
    Path(run, "result.json").unlink()
    assert [train("--backbone", "tiny-cnn").json[key] for key in ("run", "preset")] == [run, "laptop"]


def test_prompts_for_a_backbone_that_cannot_read_are_not_ignored_in_silence(small_backbones):
    toy_dataset(per_class=5)
    assert "prompts has no effect" in train("--backbone", small_backbones[1], "--set", "prompts=a {} cell").err
