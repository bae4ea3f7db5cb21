"""A plug-in can be any method: two passes in a step, a teacher, a second view, its own prediction."""

import copy
import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import dgcli
from dgcli.algorithms import registry
from dgcli.core.errors import UserError
from dgcli.models.traced_head import TracedHead
from tests.support.learners import LinearFeaturizer, assert_close, listed_dataset, make_batch, make_learner
from tests.support.toy import toy_dataset

LABELS = [[0, 1], [1, 0]]
BATCH = make_batch(np.random.default_rng(0).normal(size=(2, 2, 3)), LABELS)
MANUAL = Path(__file__).parents[2] / "docs/methods.md"
HEADER = "import torch\nfrom torch.nn import functional as F\nfrom dgcli.algorithms import *\n"

# The prototypes belong to the next class, so only a model that uses them gives these answers.
NEXT_CLASS = """
class Next(Penalty):
    def setup(self):
        self.prototypes = self.keep("prototypes", torch.zeros(self.network.class_weights.shape))
    def losses(self, out):
        means = F.one_hot(out.batch.y, len(self.prototypes)).T.float() @ out.features.detach()
        self.prototypes.lerp_(means.roll(1, 0), 0.5)
        return {}
    def predict(self, features):
        return 10 * F.normalize(features) @ F.normalize(self.prototypes).T
"""


def written(source):
    Path("mine.py").write_text(source, encoding="utf-8")
    return "./mine.py"


def manuals_teacher():
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    return next(block for block in blocks if "class Teacher" in block)


def request_for(algo, steps=12, **overrides):
    dataset = str(toy_dataset().folder)
    overrides = {"precision": "float32", "eval_every": steps - 1, **overrides}
    return dgcli.Request(algo, dataset, preset="demo", steps=steps, image_size=16, batch_size=6, overrides=overrides)


def learner_of(algo, **hparams):
    torch.manual_seed(0)
    return make_learner(algo, {"lr": 0.01, **hparams}, LinearFeaturizer(3, 4), 4, listed_dataset(LABELS), [3])


def gradient_at(network, weights):
    moved = copy.deepcopy(network)
    torch.nn.utils.vector_to_parameters(weights, moved.parameters())
    gradients = torch.autograd.grad(F.cross_entropy(moved(BATCH.x), BATCH.y), list(moved.parameters()))
    return torch.nn.utils.parameters_to_vector(gradients)


@pytest.mark.parametrize(("algo", "alpha", "share_here"), [("sam", 0, 0), ("sagm", 0.2, 0.5)])
def test_sam_and_sagm_step_with_their_papers_gradients(algo, alpha, share_here):
    learner = learner_of(algo, rho=0.5, sagm_alpha=alpha)
    learner.optimizer = torch.optim.SGD(learner.network.parameters(), 1.0)
    start = torch.nn.utils.parameters_to_vector(learner.network.parameters()).detach()
    here = gradient_at(learner.network, start)
    there = gradient_at(learner.network, start + 0.5 * here / here.norm() - alpha * here)
    learner.update(BATCH)
    end = torch.nn.utils.parameters_to_vector(learner.network.parameters())
    assert_close(start - end, share_here * here + (1 - share_here) * there)


def test_with_no_radius_sam_beside_a_penalty_is_that_penalty_and_moves_its_state_once():
    settings = {"ridg_reg": 1, "momentum": 0.3}
    alone, joined = learner_of("ridg", **settings), learner_of("sam+ridg", rho=0, **settings)
    for learner in (alone, joined):
        learner.update(BATCH)
    assert_close(joined.network.classifier.weight, alone.network.classifier.weight)
    for learner in (alone, joined):
        learner.update(BATCH)
    assert_close(joined.kept["ridg.rationale_bank"], alone.kept["ridg.rationale_bank"])


def test_an_update_that_never_asks_for_the_objective_refuses_a_penalty():
    source = HEADER + "class Mine(Update):\n    def step(self, batch):\n        return {}\n"
    with pytest.raises(UserError, match="RIDG would be ignored"):
        dgcli.train(request_for(f"{written(source)}+ridg"), device="cpu")


def test_a_method_knows_its_step_and_gets_another_view_of_the_same_images():
    source = """
class Mine(Penalty):
    needs = Needs(second_view=True)
    def losses(self, out):
        x, other = out.batch.x, out.batch.second_view
        same_class = (x.mean((2, 3)).argmax(1) == other.mean((2, 3)).argmax(1)).float().mean()
        values = {"left": torch.tensor(self.learner.total_steps - self.learner.global_step + 0.0)}
        values |= {"same": same_class, "gap": (x - other).abs().mean()}
        return {name: Loss(value, 0) for name, value in values.items()}
"""
    first, last = dgcli.open_run(dgcli.train(request_for(written(HEADER + source)), device="cpu")["run"]).log()
    assert (first["losses"]["mine.left"], last["losses"]["mine.left"]) == (12, 6)
    assert last["losses"]["mine.same"] > 0.8
    assert last["losses"]["mine.gap"] > 0.01
    with pytest.raises(UserError, match="would equal the first"):
        dgcli.train(request_for("./mine.py", data_augmentation=False), device="cpu")


def test_the_manuals_teacher_becomes_the_model_and_resumes():
    def interrupt(done, _total):
        if done == 3:
            signal.raise_signal(signal.SIGINT)

    algo = f"{written(manuals_teacher())}+ridg"
    dgcli.train(request_for(algo), out="straight", device="cpu")
    with pytest.raises(KeyboardInterrupt):
        dgcli.train(request_for(algo), out="stopped", device="cpu", on_progress=interrupt)
    dgcli.train(request_for(algo), out="stopped", device="cpu")
    assert Path("stopped/model.safetensors").read_bytes() == Path("straight/model.safetensors").read_bytes()

    dgcli.train(request_for(algo, teacher_decay=1), out="still", device="cpu")
    first, last = (line["validation_loss"] for line in dgcli.open_run("still").log())
    assert first == last > dgcli.open_run("straight").log()[-1]["validation_loss"]


@pytest.mark.slow
def test_its_own_predict_scores_the_run_and_is_the_saved_model_without_its_code():
    result = dgcli.train(request_for(written(HEADER + NEXT_CLASS), 40, selection_margin=0.99), out="run", device="cpu")
    assert result["validation_accuracy"] < 0.2
    assert result["test_accuracy"] < 0.2
    Path("mine.py").unlink()

    classes = dgcli.load("run").classes
    rows = dgcli.predict("run", Path("toy-images/mid", classes[0]), device="cpu")
    assert np.mean([row["label"] == classes[1] for row in rows]) > 0.8
    assert dgcli.explain_run("run", cards=2, limit=4, device="cpu")["accuracy"] < 0.3
    assert Path(dgcli.export("run", out="model.onnx", device="cpu")["file"]).exists()
    with pytest.raises(UserError, match="predict of its own"):
        dgcli.adapt("run", "toy-images/mid", device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "cause"), [("features if features.sum() > 0 else -features", "no branch"), ("features", "the shape")]
)
def test_a_predict_that_cannot_be_saved_is_refused(body, cause):
    source = f"{HEADER}class Mine(Penalty):\n    def predict(self, features):\n        return {body}\n"
    with pytest.raises(UserError, match=cause), learner_of(written(source)).evaluating():
        pass
    with pytest.raises(UserError, match="predict of its own"):
        registry.parse("./mine.py+swad")


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [("from_file.default", ["secret"], "core operators"), ("full.default", [[2**20, 2**20], 0], "over 134")],
)
def test_a_stored_head_may_only_compute_and_only_a_little(name, arguments, cause):
    keywords = {"device": {"torch": "device"}}
    program = [["made", name, arguments, keywords], ["output", "return", [[{"value": "features"}]], {}]]
    head = TracedHead({"operators": torch.tensor(list(json.dumps(program).encode()), dtype=torch.uint8)})
    with pytest.raises(ValueError, match=cause):
        head.check(features=2, classes=2)
