"""ERM++'s two passes."""

import signal
from pathlib import Path

import numpy as np
import pytest

from dgcli import Request, open_run, train
from dgcli.algorithms.learner import Learner
from dgcli.runs.folder import RunFolder
from dgcli.training.validation import Validator
from tests.support.toy import toy_dataset

# Warm-up, a gain, two failures (first drop), a gain, then four failures (the other two).
LOSSES = [0.1, 5, 4, 4, 6, 3, 3, 3, 3, 3]
SETTINGS = {"second_pass": True, "linear_steps": 1, "sma_start": 4, "eval_every": 2, "lr": 1e-3, "precision": "float32"}
REQUEST = Request("erm++", preset="demo", frozen=True, steps=40, image_size=16, batch_size=6, overrides=SETTINGS)


@pytest.fixture
def updates(monkeypatch):
    """The learning rate, images and pool sizes of each update, under scripted validation losses."""
    toy_dataset()
    seen, update, validate, losses = [], Learner.update, Validator.validate, iter(LOSSES * 2)

    def noting(learner, batch):
        seen.append((learner.optimizer.param_groups[0]["lr"], batch.indices, len(learner.sources.labels)))
        return update(learner, batch)

    monkeypatch.setattr(Learner, "update", noting)
    monkeypatch.setattr(
        Validator, "validate", lambda *a: validate(*a).model_copy(update={"validation_loss": next(losses)})
    )
    return seen


def test_the_second_pass_replays_the_first_ones_schedule_on_all_source_images(updates):
    result = train(REQUEST, device="cpu")
    rates, indices, sizes = zip(*updates, strict=True)
    assert rates == pytest.approx(([1e-3] * 9 + [1e-4] * 6 + [1e-5] * 4) * 2)
    assert sizes == (72,) * 19 + (90,) * 19
    assert sorted(np.concatenate(indices[:4])) == [*range(72)]
    assert sorted(np.concatenate(indices[19:24])) == [*range(90)]
    assert result["final_average"] and result["test_accuracy"] > 0.5
    assert result["validation_score"] == max(line["validation_score"] for line in open_run().log())
    assert "trained on the validation images" in result["warnings"][-1]
    run = RunFolder(Path(result["run"]))
    assert run.trained_file.read_bytes() == run.seen_file.read_bytes()


def test_it_resumes_within_the_second_pass(updates):
    train(REQUEST, out="straight", device="cpu")
    with pytest.raises(KeyboardInterrupt):
        train(
            REQUEST, out="stopped", device="cpu", on_progress=lambda *_: len(updates) == 68 and signal.raise_signal(2)
        )
    train(REQUEST, out="stopped", device="cpu")
    assert len(updates) == 4 * 19
    assert Path("stopped/model.safetensors").read_bytes() == Path("straight/model.safetensors").read_bytes()
    assert not [*Path("stopped").glob("checkpoint*")]
