"""The model search's fine-tuning: when it is chosen, what it tries, and the plan that it stores."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dgcli import Options, Request, open_run, prepare
from dgcli import train as train_in_python
from dgcli.auto import frozen_stage, patch_probes, search
from dgcli.auto.budget import Budget
from dgcli.auto.label_check import check_label
from dgcli.config.resolve import resolve
from dgcli.core.errors import UserError
from dgcli.dataset.splits import joined
from dgcli.runs.records import LabelCheck
from dgcli.training import planning
from tests.support.cli import dgcli
from tests.support.toy import drawn_dataset, toy_dataset

SMALL = ("--device", "cpu", "--set", "precision=float32", "--json")
BRIEF = ("--minutes", 0.4)
"""Enough for trials of the small networks."""


def train(*arguments, status=0):
    return dgcli("train", *SMALL, *arguments, status=status)


def bar_on_one_side(rng, label, domain):
    pixels = np.full((32, 32, 3), 70.0)
    top = rng.integers(4, 12)
    pixels[top : top + 16, 3:13] = 200
    return pixels if label == "left" else pixels[:, ::-1]


@pytest.fixture
def weak_frozen(monkeypatch):
    """Frozen backbones whose features say nothing, as a web model's do of images that are unlike the web's."""
    best_head = frozen_stage._best_head

    def on_noise(board, backbone, features, directions):
        noise = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
        return best_head(board, backbone, noise, directions)

    monkeypatch.setattr(frozen_stage, "_best_head", on_noise)


@pytest.mark.slow
def test_it_fine_tunes_where_frozen_features_fail_and_every_command_takes_the_run(weak_frozen, small_backbones):
    toy_dataset()
    done = train("--algo", "ridg", "--image-size", 32, *BRIEF)
    record = open_run().record
    chosen = record["model_search"]["chosen"]
    assert {candidate["kind"] for candidate in record["model_search"]["candidates"]} == {"probe", "frozen", "trial"}
    assert small_backbones[1] not in [
        c["backbone"] for c in record["model_search"]["candidates"] if c["kind"] == "frozen"
    ]
    assert (record["settings"] | record["hparams"]).items() >= chosen["settings"].items()
    assert record["settings"]["frozen"] is False
    assert chosen["kind"] == "trial"
    assert "fine-tuned for" in done.err
    assert done.json["test_balanced_accuracy"] > 0.9

    assert dgcli("evaluate", "--json").json["balanced_accuracy"] == done.json["test_balanced_accuracy"]
    assert "(fine-tuned) for mid" in " ".join(dgcli("report").out.split())
    assert "balanced accuracy by target" in dgcli("report").out
    assert Path(dgcli("explain", "--json").json["gallery"]).is_file()
    assert "already ended" in train("--algo", "ridg", "--image-size", 32, *BRIEF).err


def test_it_stops_early_where_frozen_features_are_enough(monkeypatch):
    toy_dataset()
    best_head = frozen_stage._best_head

    def on_the_labels(board, backbone, features, directions):
        return best_head(board, backbone, torch.eye(features.shape[1])[board.sample.labels[: len(features)]], None)

    monkeypatch.setattr(frozen_stage, "_best_head", on_the_labels)
    train("--image-size", 32, "--steps", 30)
    record = open_run().record
    assert record["settings"]["frozen"] is True
    assert "frozen features are enough" in record["model_search"]["reason"]
    assert "trial" not in {candidate["kind"] for candidate in record["model_search"]["candidates"]}


@pytest.mark.parametrize(("sources", "is_frozen"), [(["dark"], True), (["dark", "light"], False)])
def test_a_tie_goes_to_fine_tuning_only_if_it_was_judged_on_a_left_out_source(monkeypatch, sources, is_frozen):
    toy_dataset(per_class=10)
    best_head = frozen_stage._best_head

    def on_the_labels(board, backbone, features, directions):
        return best_head(board, backbone, torch.eye(features.shape[1])[board.sample.labels[: len(features)]], None)

    def always_right(trainer, averagings):
        (rows,) = trainer.splits.validation.values()
        return [torch.eye(3)[np.asarray(trainer.config.dataset.samples.label)[rows]]] * len(averagings)

    monkeypatch.setattr(frozen_stage, "_best_head", on_the_labels)
    monkeypatch.setattr(planning, "_trial_logits", always_right)
    monkeypatch.setattr(search, "_suffices", lambda *_: False)
    train_in_python(Request(sources=sources, image_size=32, steps=80, overrides={"precision": "float32"}), device="cpu")
    record = open_run().record
    assert "trial" in {candidate["kind"] for candidate in record["model_search"]["candidates"]}
    assert record["settings"]["frozen"] is is_frozen


@pytest.mark.parametrize("better", [1, 2])
def test_the_race_goes_to_the_network_whose_trial_is_clearly_better(monkeypatch, small_backbones, better):
    toy_dataset(per_class=5)

    def trial_logits(trainer, averagings):
        (rows,) = trainer.splits.validation.values()
        right = torch.eye(3)[np.asarray(trainer.config.dataset.samples.label)[rows]]
        return [right if trainer.config.backbone == small_backbones[better] else -right] * len(averagings)

    monkeypatch.setattr(planning, "_trial_logits", trial_logits)
    train("--no-frozen", "--steps", 80)
    settings = open_run().record["settings"]
    assert (settings["backbone"], settings["views"], settings["wise_ft"]) == (small_backbones[better], 4, 0)


@pytest.mark.slow
def test_the_targets_images_labels_and_size_change_no_choice(weak_frozen):
    toy_dataset()
    first = open_run(train("--image-size", 32, *BRIEF).json["run"])
    target, rng = Path("toy-images/mid"), np.random.default_rng(0)
    for old, new in (("red", "x"), ("blue", "red"), ("x", "blue")):
        (target / old).rename(target / new)
    for file in [*target.glob("green/*"), *(target / "red" / f"more{n}.png" for n in range(60))]:
        Image.fromarray(rng.integers(0, 255, (40, 24, 3), np.uint8)).save(file)
    prepare("folder", Options(source="toy-images", name="toy"))
    dgcli("cache", "--clear", "all")
    second = open_run(train("--image-size", 32, *BRIEF).json["run"])
    assert second.result()["test_accuracy"] < first.result()["test_accuracy"]
    assert second.record["model_search"]["chosen"]["kind"] == "trial"
    assert second.record["model_search"] == first.record["model_search"]
    assert [line["losses"] for line in second.log()] == [line["losses"] for line in first.log()]


@pytest.mark.slow
def test_a_resumed_run_keeps_its_plan_on_a_faster_machine_and_ends_the_same(monkeypatch):
    toy_dataset()
    request = Request(frozen=False, minutes=0.4, overrides={"precision": "float32"})
    train_in_python(request, out="whole", device="cpu")

    def stop(done, steps):
        if done == steps // 2:
            raise KeyboardInterrupt

    monkeypatch.setenv("DGCLI_CHECKPOINT_SECONDS", "0")
    with pytest.raises(KeyboardInterrupt):
        train_in_python(request, out="stopped", device="cpu", on_progress=stop)
    dgcli("cache", "--clear", "all")
    monkeypatch.setattr(Budget, "of", lambda *_: Budget(1e4, 1e3, 0))
    train_in_python(request, out="stopped", device="cpu")
    assert Path("stopped/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@pytest.mark.slow
def test_methods_and_trials_share_the_trials_and_a_method_that_needs_pixels_fine_tunes(monkeypatch):
    toy_dataset()
    train("--no-frozen", *BRIEF)
    first = open_run().record["model_search"]["chosen"]
    monkeypatch.setattr(planning, "_trial_logits", None)
    train("--algo", "mixup", "--trial", 1, *BRIEF)
    assert open_run().record["model_search"]["chosen"] == first


def test_a_method_that_needs_convolutions_gets_them(small_backbones):
    toy_dataset(per_class=5)
    train("--algo", "mixstyle", "--steps", 3)
    assert open_run().record["weights"]["name"] == small_backbones[2]


@pytest.mark.parametrize(("other", "backbone"), [("ridg", "auto"), ("mixup", "auto"), ("mixstyle", "resnet")])
def test_in_a_sweep_what_one_method_needs_holds_for_all(other, backbone):
    toy_dataset(per_class=5)
    rows = dgcli("sweep", "--algo", f"erm,{other}", "--dry-run", "--device", "cpu", "--json").json["rows"]
    assert [row["settings"]["frozen"] for row in rows] == [None if other == "ridg" else False] * 2
    assert all(backbone in row["settings"]["backbone"] for row in rows)


@pytest.mark.slow
def test_classes_that_mirror_each_other_are_never_flipped():
    drawn_dataset(bar_on_one_side, {"left": 25, "right": 25})
    done = train("--no-frozen", *BRIEF)
    record = open_run().record
    checks = record["model_search"]["augmentations"]
    assert [checks[name]["keeps_label"] for name in ("flip", "rotate", "turn", "light")] == [False, False, False, True]
    assert record["settings"]["views"] == 1
    assert done.json["test_accuracy"] > 0.95


def test_two_mirrored_classes_among_many_are_noticed():
    labels = np.arange(40).repeat(20)
    plain = np.ones(800, bool)
    assert check_label(labels, plain, np.arange(800) % 20 > 0).keeps_label
    assert not check_label(labels, plain, (labels > 1) | (np.arange(800) % 2 == 0)).keeps_label


def test_a_probe_at_chance_vouches_for_nothing():
    hits = np.arange(200) % 4 < 2
    assert check_label(np.arange(200) % 2, hits, hits).keeps_label is None


@pytest.mark.slow
def test_where_no_probe_reads_the_label_a_trial_judges_the_augmentations(monkeypatch):
    toy_dataset(per_class=5)
    monkeypatch.setattr(patch_probes, "check_label", lambda *_: LabelCheck(plain=0.3, augmented=0.3, keeps_label=None))
    train("--no-frozen", *BRIEF)
    tried = open_run().record["model_search"]["candidates"]
    augments = {candidate["settings"]["augment"] for candidate in tried if candidate["kind"] == "trial"}
    assert augments == {"light+noise", "flip+rotate+zoom+light+stain+blur+noise"}


@pytest.mark.slow
def test_two_devices_train_the_recipe_that_one_does(small_backbones):
    toy_dataset(per_class=5)
    flags = (
        "--no-frozen",
        "--backbone",
        small_backbones[0],
        "--image-size",
        32,
        "--steps",
        4,
        "--augment",
        "zoom+stain",
    )
    one, two = (open_run(train(*flags, "--devices", count, "--out", count).json["run"]) for count in (1, 2))
    assert (two.result()["devices"], two.record["settings"]["linear_probe"]) == (2, True)
    assert two.log()[-1]["losses"] == pytest.approx(one.log()[-1]["losses"], abs=1e-4)


def test_more_minutes_plan_more_steps_and_flags_are_kept(monkeypatch):
    dataset = toy_dataset(per_class=5)

    def undecided(trainer, averagings):
        return [torch.zeros(len(joined(trainer.splits.validation)), 3)] * len(averagings)

    monkeypatch.setattr(planning, "_trial_logits", undecided)

    def planned(**flags):
        config = resolve(Request(frozen=False, **flags), dataset, precision="float32")
        return planning.planned_trainer(config, torch.device("cpu"), 1, None).config

    assert planned(minutes=0.1).steps < planned(minutes=0.4).steps < planned(minutes=5).steps
    assert "flip" not in planned(overrides={"safe_augmentation": True}).augment
    fixed = planned(steps=7, augment="blur", overrides={"lr": 0.5, "center_crop": 0.8})
    assert (fixed.steps, fixed.augment, fixed.hparams["lr"], fixed.center_crop) == (7, "blur", 0.5, 0.8)


def test_a_recipe_that_diverged_in_its_trial_is_never_trained(monkeypatch, weak_frozen):
    toy_dataset(per_class=5)
    monkeypatch.setattr(planning, "_trial_logits", lambda *_: None)
    assert "Lower lr" in train("--no-frozen", "--steps", 80, status=2).err
    train("--image-size", 32, "--steps", 80)
    assert "every fine-tuning diverged" in open_run().record["model_search"]["reason"]


def test_few_minutes_leave_out_a_backbone_that_would_take_longer(monkeypatch, small_backbones):
    toy_dataset()
    monkeypatch.setattr(frozen_stage, "forward_gmacs", lambda name, _: 1000 if small_backbones[0] in name else 0.001)
    train("--frozen", "--minutes", 1, "--image-size", 32, "--steps", 3)
    assert [one["backbone"] for one in open_run().record["model_search"]["candidates"]] == [small_backbones[1]]


@pytest.mark.slow
def test_a_model_to_deploy_gets_an_estimate_for_a_new_source():
    toy_dataset(per_class=5, domains=3)
    estimate = train("--no-frozen", "--target", "none", "--steps", 40).json["new_source"]
    assert list(estimate["left_out"]) == ["dark", "dim", "light"]


@pytest.mark.parametrize(
    ("flags", "frozen"),
    [
        ({}, None),
        ({"steps": 5}, None),
        ({"augment": "stain"}, False),
        ({"algo": "mixup"}, False),
        ({"overrides": {"layer_decay": 0.8}}, False),
        ({"overrides": {"l2_sp": 1}}, True),
        ({"algo": "zero-shot"}, True),
        ({"backbone": "resnet18"}, True),
        ({"backbone": "resnet18", "minutes": 5}, None),
        ({"backbone": "tiny-cnn", "minutes": 5}, True),
    ],
)
def test_what_a_request_leaves_to_the_search(flags, frozen):
    assert resolve(Request(**flags), toy_dataset(per_class=2)).frozen is frozen


def test_flags_for_both_kinds_of_run_are_refused():
    with pytest.raises(UserError, match="l2_sp has no effect"):
        resolve(Request(augment="stain", overrides={"l2_sp": 1}), toy_dataset(per_class=2))
