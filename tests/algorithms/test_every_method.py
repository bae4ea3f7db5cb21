"""Tests that loop over the registry, so that a new method is tested at once."""

import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from dgcli import open_run
from dgcli.algorithms.registry import algorithms
from dgcli.config.request import Request
from dgcli.config.resolve import resolve
from dgcli.inference.evaluate import evaluate
from dgcli.inference.loading import load_model
from dgcli.inference.predict import predict
from dgcli.runs.datasets import open_dataset
from dgcli.runs.folder import RunFolder
from dgcli.training import results
from dgcli.training.train import train
from dgcli.training.trainer import Trainer
from tests.support.clip import tiny_clip
from tests.support.toy import toy_dataset

COMBINED = ["ridg+gvrt+swad", "miro+swad", "coral+mixstyle", "dann+sd", "ridg+erm++", "groupdro+bn-adapt", "sam+ridg"]
METHODS = [*algorithms(), *COMBINED]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    home = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        return str(toy_dataset(captions=True).folder.absolute()), str(tiny_clip(home / "clip"))


@pytest.fixture(autouse=True)
def one_cache(empty_folder, tmp_path_factory, monkeypatch):
    """Searching the toy images for near copies takes as long as a run, so it is done once."""
    monkeypatch.setenv("DGCLI_CACHE", str(tmp_path_factory.getbasetemp() / "every-method-cache"))


def request_for(algo, toy, steps, **overrides):
    dataset, clip = toy
    backbone = clip if algo == "zero-shot" else None
    overrides = {"precision": "float32", **overrides}
    return Request(
        algo, dataset, preset="demo", backbone=backbone, steps=steps, image_size=16, batch_size=6, overrides=overrides
    )


def early_schedule(algo):
    """Returns settings that bring every switch, average and reward into a run of a few steps."""
    names = {
        "irm": {"irm_penalty_anneal_iters": 5},
        "vrex": {"vrex_penalty_anneal_iters": 5},
        "fishr": {"penalty_anneal_iters": 5},
        "sma": {"sma_start": 2},
        "swad": {"swad_every": 1, "n_converge": 2, "n_tolerance": 3},
        "erm++": {"linear_steps": 4, "sma_start": 3},
        "gvrt": {"reward_start": 2},
    }
    return {key: value for name, values in names.items() if name in algo for key, value in values.items()}


@pytest.mark.slow
@pytest.mark.parametrize("algo", [algo for algo in METHODS if algo != "zero-shot"])
def test_learns_with_its_defaults_and_reloads_to_the_same_predictions(algo, toy, monkeypatch):
    live = {}
    score_parts = results.score_parts

    def note_live_logits(model, inputs, dataset, parts):
        live["logits"] = model.network.eval()(inputs.load(parts["mid"][:6])).detach()
        live["inputs"] = inputs.load(parts["mid"][:6])
        return score_parts(model, inputs, dataset, parts)

    monkeypatch.setattr(results, "score_parts", note_live_logits)
    result = train(request_for(algo, toy, 60, eval_every=20), out=Path("run"), device="cpu")
    assert result["validation_accuracy"] > 0.75
    assert result["test_accuracy"] > 0.75

    assert torch.equal(load_model(RunFolder(Path("run")), "cpu").network(live["inputs"]), live["logits"])
    assert evaluate("run", device="cpu")["domains"]["mid"]["confusion"] == result["test"]["mid"]["confusion"]


# Each of these acts only through one of the method's own terms. A method that has none here must differ from ERM.
THROUGH_ITS_TERMS = {
    **{name: {"as_released": True} for name in ("arm", "selfreg")},
    **{name: {"support_size": 3} for name in ("arm-bn", "bn-adapt")},
    **{name: {"lmbda": 10} for name in ("cad", "condcad")},
    **{name: {"mmd_gamma": 10} for name in ("coral", "mmd")},
    **{name: {"lambda": 10} for name in ("dann", "cdann", "fishr")},
    "cgd": {"cgd_eta": 1},
    "erm++": {"linear_lr": 0.1, "sma_start": 6},
    "fish": {"meta_lr": 0.9},
    "groupdro": {"groupdro_eta": 1},
    "gvrt": {"lambda_align": 10, "lambda_expl": 10, "reward_weight": 10},
    "irm": {"irm_lambda": 1},
    "lisa": {"lisa_alpha": 0.2},
    "miro": {"ld": 10},
    "mixstyle": {"mix_alpha": 2},
    "mixup": {"mixup_alpha": 2},
    "mldg": {"mldg_beta": 10},
    "mtl": {"mtl_ema": 0.5},
    "ridg": {"ridg_reg": 10},
    "rsc": {"rsc_f_drop_factor": 0.9},
    **{name: {"rho": 1} for name in ("sam", "sagm")},
    "sagnet": {"sag_w_adv": 10},
    "sd": {"sd_reg": 10},
    "sma": {"sma_start": 6},
    "vrex": {"vrex_lambda": 1000},
}


def outcome(algo, toy, **overrides):
    """Returns the last validation loss and the predictions after a few steps, from one seed for every method."""
    schedule = {"swad_every": 7} if algo == "swad" else {"eval_every": 7, **early_schedule(algo)}
    request = replace(request_for(algo, toy, 8, **schedule | overrides), seed=0)
    run = train(request, out=Path(tempfile.mkdtemp(dir="."), "run"), device="cpu")
    rows = predict(run["run"], Path(toy[0]).parents[1] / "toy-images/mid", device="cpu")
    return [open_run(run["run"]).log()[-1]["validation_loss"], *(row["probability"] for row in rows)]


def test_a_run_is_repeatable_so_that_a_difference_means_something(toy):
    assert outcome("erm", toy) == outcome("erm", toy) == outcome("sd", toy, sd_reg=0)


@pytest.mark.slow
@pytest.mark.parametrize("algo", [algo for algo in algorithms() if algo not in ("erm", "zero-shot")])
def test_its_own_terms_change_the_model(algo, toy):
    others = {name: outcome(algo, toy, **{name: value}) for name, value in THROUGH_ITS_TERMS.get(algo, {}).items()}
    if not others:
        others = {"erm": outcome("erm", toy)}
    usual = pytest.approx(outcome(algo, toy), abs=1e-6)
    assert [name for name, other in others.items() if other == usual] == []


@pytest.mark.slow
@pytest.mark.parametrize("algo", METHODS)
def test_stopped_and_resumed_equals_straight_through(algo, toy):
    request = request_for(algo, toy, 8, eval_every=7, resnet_dropout=0.1, **early_schedule(algo))
    train(request, out=Path("straight"), device="cpu")
    with pytest.raises(KeyboardInterrupt):
        train(request, out=Path("stopped"), device="cpu", on_progress=interrupt_at_step_3)
    assert RunFolder(Path("stopped")).checkpoint_file.exists()
    steps = []
    train(request, out=Path("stopped"), device="cpu", workers=2, on_progress=lambda done, _: steps.append(done))

    straight = RunFolder(Path("straight"))
    stopped = RunFolder(Path("stopped"))
    assert steps[0] == 5
    assert stopped.model_file.read_bytes() == straight.model_file.read_bytes()
    assert [{**dict(line), "seconds": 0} for line in stopped.log()] == [
        {**dict(line), "seconds": 0} for line in straight.log()
    ]
    assert not stopped.checkpoint_file.exists()


def interrupt_at_step_3(done, _total):
    if done == 3:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize("algo", METHODS)
def test_runs_in_bfloat16(algo, toy):
    request = request_for(algo, toy, 6, **early_schedule(algo))
    train(request, out=Path("full"), device="cpu")
    train(replace(request, overrides={**request.overrides, "precision": "bfloat16"}), out=Path("half"), device="cpu")
    full, half = (open_run(name).log()[0]["losses"] for name in ("full", "half"))
    assert half != full
    assert half == pytest.approx(full, rel=0.25, abs=0.1)
    assert len(predict("half", [Path(toy[0]).parents[1] / "toy-images/mid/red/00.png"], device="cpu")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ridg", "mldg", "cgd", "dann", "sagnet", "fish"])
def test_learns_in_float16_with_loss_scaling(algo, toy):
    result = train(request_for(algo, toy, 40, precision="float16"), out=Path("run"), device="cpu")
    assert result["validation_accuracy"] > 0.75


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("algo", [algo for algo in METHODS if algo != "zero-shot"])
def test_learns_on_cuda(algo, precision, toy):
    result = train(request_for(algo, toy, 60, precision=precision, eval_every=20), out=Path("run"), device="cuda")
    assert result["validation_accuracy"] > 0.75
    assert evaluate("run", device="cpu")["test_accuracy"] > 0.7


@pytest.mark.cuda
@pytest.mark.parametrize("algo", METHODS)
def test_a_step_and_its_batch_never_wait_for_the_gpu(algo, toy):
    request = request_for(algo, toy, 8, **early_schedule(algo))
    dataset = open_dataset(toy[0])
    trainer = Trainer(resolve(request, dataset, preset="demo", precision="float32"), torch.device("cuda", 0))
    trainer.learner.update(trainer.batches.at(0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        reports = [trainer.learner.update(trainer.batches.at(step)) for step in range(1, 4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.isfinite() for report in reports for value in report.values())
