"""The versions of the baselines that each paper's authors ran, as their presets select them."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from dgcli.algorithms.draws import Draws
from dgcli.config.request import Request
from dgcli.models.backbones import load_backbone
from tests.support.learners import (
    LinearFeaturizer,
    assert_close,
    listed_dataset,
    make_batch,
    make_learner,
    resolve_for_gpu,
)

LABELS = np.array([[0, 1, 1, 2], [0, 0, 1, 1], [2, 1, 0, 1]])
Y = torch.from_numpy(LABELS)


def hparams(algo, preset):
    return resolve_for_gpu(Request(algo, preset=preset), listed_dataset([[0, 1]] * 4)).hparams


def learner_for(algo, preset, **changes):
    torch.manual_seed(0)
    values = hparams(algo, preset) | changes
    return make_learner(algo, values, LinearFeaturizer(6, 5), 5, listed_dataset(LABELS), [6])


def batch(step, domains=(0, 1, 2)):
    x = np.random.default_rng(step).normal(size=(3, 4, 6))
    return make_batch(x[[*domains]], LABELS[[*domains]], Draws(0, step), [*domains])


def assert_same_weights(ours, theirs):
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(one, other)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def assert_follows(learner, objective, steps=3):
    """Checks that the learner's weights follow those of plain Adam on this objective."""
    plain = copy.deepcopy(learner.network)
    adam = torch.optim.Adam(plain.parameters(), 5e-5)
    for step in range(steps):
        descend(adam, objective(plain, batch(step)))
        learner.update(batch(step))
        assert_same_weights(learner.network, plain)


def test_ridgs_selfreg_only_draws_classmates_features_together():
    def objective(network, batch):
        z = network.features(batch.x)
        partners = batch.draws.permutation_within("a", batch.labels)
        return F.cross_entropy(network.logits(z), batch.y) + 0.3 * F.mse_loss(z, z[partners])

    learner = learner_for("selfreg", "ridg-paper")
    learner.update = lambda batch, update=learner.update: update(without_blend(batch))
    assert_follows(learner, objective)


def without_blend(batch):
    batch.draws.beta = lambda *_: np.ones(1)
    return batch


def irm_penalty(logits):
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    total = 0
    for source, y in zip(logits, Y, strict=True):
        halves = [F.cross_entropy(scale * source[first::2], y[first::2]) for first in (0, 1)]
        (even,), (odd,) = (torch.autograd.grad(half, scale, create_graph=True) for half in halves)
        total = total + even * odd / len(Y)
    return total


def vrex_penalty(logits):
    return torch.stack([F.cross_entropy(source, y) for source, y in zip(logits, Y, strict=True)]).var(correction=0)


@pytest.mark.parametrize(("algo", "penalty"), [("irm", irm_penalty), ("vrex", vrex_penalty)])
def test_gvrts_irm_and_vrex_keep_a_weight_of_one_past_domainbeds_switch(algo, penalty):
    learner = learner_for(algo, "gvrt-paper")
    learner.global_step = 499
    assert_follows(learner, lambda net, b: F.cross_entropy(net(b.x), b.y) + penalty(b.by_domain(net(b.x))))


@pytest.mark.parametrize("algo", ["dann", "cdann"])
def test_gvrts_adversaries_step_both_sides_on_every_batch(algo):
    learner = learner_for(algo, "gvrt-paper")
    network, (a, b, c) = copy.deepcopy((learner.network, learner.kept[f"{algo}.discriminator"]))
    table = copy.deepcopy(
        learner.kept.get("cdann.class_embedding", torch.nn.Embedding.from_pretrained(torch.zeros(3, 5)))
    )
    sides = (network, torch.nn.ModuleList([a, b, c, table]))
    for_network, for_adversary = (torch.optim.Adam(side.parameters(), 5e-5, (0.5, 0.9)) for side in sides)

    def domain_loss(x):
        total = 0
        for domain, (z, y) in enumerate(zip(network.features(x).view(3, 4, 5), Y, strict=True)):
            losses = -c(b(a(z + table(y)).relu()).relu()).log_softmax(1)[:, domain]
            total += (losses / (y.bincount()[y] * (y.max() + 1))).sum() if algo == "cdann" else losses.mean()
        return total / 3

    for step in range(3):
        x = batch(step).x
        descend(for_adversary, domain_loss(x))
        descend(for_network, F.cross_entropy(network(x), Y.flatten()) - 0.1 * domain_loss(x))
        learner.update(batch(step))
        assert_same_weights(learner.network, network)
    assert c.out_features == 4


def test_gvrts_sagnet_takes_nothing_from_another_source():
    def change_in_loss(preset, third):
        """Returns how the content loss changes with the first two sources' images, for one seed of the third's."""
        losses = []
        for first in (0, 1):
            x = torch.cat([batch(first).x[:8], batch(third).x[8:]]).view(3, 4, 6)
            losses.append(learner_for("sagnet", preset).update(make_batch(x, LABELS))["loss_c"].item())
        return losses[1] - losses[0]

    assert change_in_loss("gvrt-paper", 2) == pytest.approx(change_in_loss("gvrt-paper", 3), abs=1e-12)
    assert change_in_loss("domainbed", 2) != pytest.approx(change_in_loss("domainbed", 3), abs=1e-6)


def test_gvrts_arm_trains_its_context_network_on_each_source_alone():
    values = hparams("arm", "gvrt-paper")
    backbone = load_backbone("tiny-cnn", 16)
    backbone.add_input_channel()
    learner = make_learner("arm", values, backbone, 64, listed_dataset(LABELS), [3, 16, 16])
    x = np.random.default_rng(0).normal(size=(3, 4, 3, 16, 16))
    before = copy.deepcopy(learner.network)
    x += np.arange(3).reshape(3, 1, 1, 1, 1)
    expected = sum(F.cross_entropy(before(torch.from_numpy(source)), y) for source, y in zip(x, Y, strict=True)) / 3
    assert_close(learner.update(make_batch(x, LABELS))["loss"], expected)
    assert not torch.equal(learner.network.context[0].weight, before.context[0].weight)
    assert values["batch_size"] == 32


@pytest.mark.parametrize("preset", ["domainbed", "ridg-paper"])
@pytest.mark.parametrize("algo", ["dann", "cdann"])
def test_the_older_gradient_penalty_is_zero_with_every_source_in_the_batch(algo, preset):
    def loss(domains=(0, 1, 2), **changes):
        return learner_for(algo, preset, **changes).update(batch(0, domains))["gen_loss"].item()

    assert loss(grad_penalty=100) == pytest.approx(loss(), abs=1e-12)
    assert loss(grad_penalty=100, grad_penalty_of="loss") < loss() - 1e-3
    assert loss((0, 2), grad_penalty=100) < loss((0, 2)) - 1e-3
