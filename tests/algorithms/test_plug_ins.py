"""What a plug-in asks for is honoured or refused, and never ignored."""

import io
from pathlib import Path
from textwrap import indent

import numpy as np
import pytest
import torch

from dgcli.algorithms import registry
from dgcli.algorithms.members import check_members
from dgcli.core.errors import UserError
from tests.support.learners import LinearFeaturizer, assert_close, listed_dataset, make_batch, make_learner

LABELS = [[0, 1], [1, 0]]
BATCH = make_batch(np.random.default_rng(0).normal(size=(2, 2, 3)), LABELS)
SHIFT = """
def setup(self):
    self.shift = self.keep("shift", torch.nn.Parameter(torch.zeros(1)))
def losses(self, out):
    return {"shift": Loss(self.shift.sum())}
"""
FURTHER_OPTIMIZER = """
def setup(self):
    self.shift = self.keep("shift", torch.nn.Parameter(torch.zeros(1)))
    self.optimizers = [torch.optim.SGD([self.shift], 1.0, momentum=0.5)]
def step(self, batch):
    self.learner.minimize(self.shift.sum(), self.optimizers[0])
    return {}
"""
WITH_SCHEDULER = FURTHER_OPTIMIZER.replace(
    ", momentum=0.5)]", ")]\n    self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 2, 0.1)"
).replace("    return", "    self.scheduler.step()\n    return")


def plug_in(body, base="Penalty", name="Mine"):
    header = f"import torch\nfrom dgcli.algorithms import *\nclass {name}({base}):\n"
    Path(f"{name}.py").write_text(header + indent(body, "    "), encoding="utf-8")
    return f"./{name}.py"


def learner_of(algo, **hparams):
    torch.manual_seed(0)
    return make_learner(algo, {"lr": 0.01, **hparams}, LinearFeaturizer(3, 4), 4, listed_dataset(LABELS), [3])


def with_groups(groups):
    return plug_in(f"{SHIFT}def parameter_groups(self):\n    return {groups}\n")


def train(learner, *factors):
    for factor in factors:
        learner.optimization.scale_learning_rates(factor)
        learner.update(BATCH)
    return learner


def shift(learner):
    return learner.kept["mine.shift"].item()


def resumed(algo, learner):
    saved = io.BytesIO()
    torch.save(learner.state_dict(), saved)
    saved.seek(0)
    again = learner_of(algo)
    again.load_state_dict(torch.load(saved, weights_only=True))
    return again


# The shift's gradient is 1, so Adam's first step is -lr / (1 + eps).
@pytest.mark.parametrize(
    ("keys", "expected"),
    [("", -0.005), ("'lr': 3", -1.5), ("'factor': 4", -0.02), ("'lr': 3, 'eps': 2, 'name': 'a'", -0.5), ("'lr': 0", 0)],
)
def test_a_groups_keys_act_under_the_schedule(keys, expected):
    learner = train(learner_of(with_groups(f"[{{'params': self.shift, {keys}}}]")), 0.5)
    assert shift(learner) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[{'params': [self.shift], 'learning_rate': 1}]", "'learning_rate', which Adam would ignore"),
        ("[{'params': [self.shift], 'momentum': 0.9}]", "'momentum', which Adam would ignore"),
        ("[{'params': [self.shift], 'lr': 1, 'factor': 2}]", "not both"),
        ("[{'params': [self.shift], 'lr': '1e-3'}]", "as lr, not '1e-3'"),
        ("[{'params': [self.shift]}] * 2", "another group lists"),
        ("[{'params': self.network}]", "must return groups"),
        ("[self.shift]", "must return groups"),
        ("None", "must return groups"),
    ],
)
def test_a_group_that_cannot_be_honoured_is_refused(groups, message):
    with pytest.raises(UserError, match=message):
        learner_of(with_groups(groups))


@pytest.mark.parametrize(
    ("group", "steps"),
    [
        ("'params': self.network.featurizer.parameters(), 'lr': 0.5", (0.5, 0.1)),
        ("'params': self.network.parameters(), 'weight_decay': 0", (0.01, 0.1)),
        ("'params': self.network.parameters(), 'factor': 2", (0.02, 0.02)),
    ],
)
def test_the_networks_parameters_move_to_the_methods_group(group, steps):
    learner = learner_of(with_groups(f"[{{{group}}}]"), head_lr_factor=10)
    weights = learner.network.featurizer.linear.weight, learner.network.classifier.weight
    before = [weight.detach().clone() for weight in weights]
    train(learner, 1)
    assert [(a - b).abs().max().item() for a, b in zip(weights, before, strict=True)] == pytest.approx(steps, rel=1e-4)
    assert not learner.warnings()


def test_a_group_of_frozen_parameters_is_reported():
    learner = learner_of(with_groups("[{'params': self.network.featurizer.requires_grad_(False).parameters()}]"))
    assert "trains nothing in it" in learner.warnings()[0]


def test_a_methods_shared_optimizer_gets_the_schedule_factors_and_checkpoints_in_any_combination():
    body = SHIFT + "def parameter_groups(self):\n    return [{'params': [self.shift], 'factor': 4}]\n"
    body += "def make_optimizer(self, groups):\n    return torch.optim.SGD(groups, 1.0, momentum=0.5)\n"
    algo = f"coral+{plug_in(body)}"
    assert shift(train(resumed(algo, train(learner_of(algo), 0.5)), 0.25)) == -4 * (0.5 + 0.25 * 1.5)

    with pytest.raises(UserError, match="each makes the shared optimizer"):
        registry.parse(f"{algo}+dann")
    with pytest.raises(UserError, match="all the groups"):
        learner_of(plug_in(body.replace("SGD(groups", "SGD(self.network.parameters()")))
    with pytest.raises(UserError, match="'betas', which SGD would ignore"):
        learner_of(plug_in(body.replace("'factor': 4", "'betas': (0, 0)")))


@pytest.mark.parametrize("directly", [False, True])
def test_a_further_optimizer_gets_the_schedule_and_checkpoints(directly):
    by_hand = "self.shift.grad = torch.ones_like(self.shift); self.optimizers[0].step() #"
    algo = plug_in(FURTHER_OPTIMIZER.replace("self.learner.", by_hand) if directly else FURTHER_OPTIMIZER, "Update")
    assert shift(train(resumed(algo, train(learner_of(algo), 0.5)), 0.25)) == -(0.5 + 0.25 * 1.5)


def test_an_optimizer_made_in_a_step_is_scheduled_unless_it_would_keep_state():
    step = "def step(self, batch):\n    made = torch.optim.SGD([self.shift], 1.0)\n"
    step += "    self.learner.minimize(self.shift.sum(), made)\n    return {}\n"
    body = SHIFT.partition("def losses")[0] + step
    assert shift(train(learner_of(plug_in(body, "Update")), 0.5, 0.25)) == -0.75
    with pytest.raises(UserError, match=r"mine\.made was made during a step"):
        train(learner_of(plug_in(body.replace("made", "self.made"), "Update")), 1)


def test_a_methods_scheduler_acts_and_resumes_but_not_beside_the_runs():
    algo = plug_in(WITH_SCHEDULER, "Update")
    assert_close(shift(train(resumed(algo, train(learner_of(algo), 1)), 1, 1, 1, 1)), -2.21)
    with pytest.raises(UserError, match="so does the run's schedule"):
        train(learner_of(algo), 1, 0.9, 0.8)


@pytest.mark.parametrize(
    ("base", "body", "message"),
    [
        ("Penalty", "def loss(self, out): return {'loss': out.loss}", "Did you mean losses"),
        ("Penalty", "def set_up(self): ...", "Did you mean setup"),
        ("Penalty", "def param_groups(self): ...", "Did you mean parameter_groups"),
        ("Penalty", "class HParams: ...", "Did you mean Hparams"),
        ("Penalty", "requires = Needs(sources=2)", "Did you mean needs"),
        ("Penalty", "def on_epoch_end(self): ...", "on_epoch_end would be ignored"),
        ("Penalty", "def update(self, minibatches): ...", "update would be ignored"),
        ("Penalty", "lr = 0.1", "lr would be ignored"),
        ("Penalty", "def step(self, batch): batch.step()", "only in a subclass of Update"),
        ("Algorithm", "role = 'update'", "must define step"),
        ("Update", "def step(self, batch): ...\ndef losses(self, out): ...", "step replaces the whole update"),
    ],
)
def test_a_member_that_would_be_ignored_is_refused(base, body, message):
    with pytest.raises(UserError, match=message):
        check_members(*registry.parse(plug_in(body, base)))


@pytest.mark.parametrize(
    ("base", "body"),
    [
        ("Penalty", "def loss(self, out): ...\ndef losses(self, out): return self.loss(out)"),
        ("Penalty", "def l1_loss(self): ...\ndef losses(self, out): return getattr(self, self.hp.kind + '_loss')()"),
        ("Penalty", "def penalty(self, out): ...\nlosses = penalty"),
        ("Penalty", "author = 'Me'\nSTEPS = 3\ndef _predict(self): ...\ndef describe(self): ..."),
        ("Algorithm", "role = 'update'\ndef step(self, batch): ..."),
        ("Update", "def step(self, batch): self.learner.objective(0)\ndef losses(self, out): ..."),
        ("Penalty, torch.nn.Module", "def forward(self, x): ...\ndef losses(self, out): self(out)"),
    ],
)
def test_helpers_are_the_authors_own(base, body):
    check_members(*registry.parse(plug_in(body, base)))
