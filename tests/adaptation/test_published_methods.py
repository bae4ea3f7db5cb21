"""The published ways to adapt, each beside its paper's definition written out plainly."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from torch.nn import functional as F

from dgcli import Request
from dgcli.adaptation import evidence as evidence_module
from dgcli.adaptation.evidence import Evidence
from dgcli.adaptation.methods import adabn, centring, coral, t3a, tent
from dgcli.adaptation.site import target_site
from dgcli.config.resolve import resolve
from dgcli.core.errors import UserError
from dgcli.inference.calibration import Calibration
from dgcli.inference.loading import load_model
from dgcli.runs.folder import find_run
from dgcli.training.trainer import Trainer
from tests.support.cli import dgcli
from tests.support.toy import FINE_TUNE, toy_dataset

CPU = torch.device("cpu")


@pytest.fixture
def evidence():
    toy_dataset(per_class=5, domains=3)
    run = find_run(dgcli("train", *FINE_TUNE, "--steps", 3, "--device", "cpu", "--json").json["run"])
    model = load_model(run, "cpu")
    return Evidence(run, model, Calibration.of(run, model), target_site(run))


def entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def test_tent_minimizes_entropy_through_batch_norms_gains_and_biases_alone(evidence, monkeypatch):
    monkeypatch.setattr(evidence_module, "_BATCH_SIZE", 5)
    before = copy.deepcopy(evidence.model.network)
    expected = copy.deepcopy(before)
    gains_and_biases = [weight for norm in expected.batch_norms() for weight in (norm.train().weight, norm.bias)]
    velocities = [0] * len(gains_and_biases)
    for images in evidence.batches():
        gradients = torch.autograd.grad(entropy(expected(images)).mean(), gains_and_biases)
        velocities = [0.9 * velocity + gradient for velocity, gradient in zip(velocities, gradients, strict=True)]
        for weight, velocity in zip(gains_and_biases, velocities, strict=True):
            weight.data -= 0.00025 * velocity

    tent.adapt(evidence)
    for ours, theirs, start in zip(
        *(net.parameters() for net in (evidence.model.network, expected, before)), strict=True
    ):
        assert (ours - theirs).norm() <= 0.05 * (theirs - start).norm()


def test_adabn_gives_what_the_whole_site_as_one_batch_would(evidence):
    expected = copy.deepcopy(evidence.model.network)
    (images,) = evidence.batches()
    first = expected.batch_norms()[0]
    inputs = []
    first.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    expected(images)
    adabn.adapt(evidence)
    ours = evidence.model.network.batch_norms()[0]
    assert torch.allclose(ours.running_mean, inputs[0].mean((0, 2, 3)), atol=1e-5)
    assert torch.allclose(ours.running_var, inputs[0].var((0, 2, 3)), atol=1e-5)
    assert not ours.training


def test_t3a_ends_with_the_centroids_of_each_classs_surest_support(evidence, monkeypatch):
    monkeypatch.setattr(t3a, "_SUPPORT", 3)
    head = evidence.head
    supports = [[weight] for weight in head.weight]
    for feature in evidence.features:
        support = supports[head(feature).argmax()]
        support[:] = sorted([*support, feature], key=lambda member: entropy(head(member)))[:3]
    centroids = torch.stack([F.normalize(torch.stack(support)).mean(0) for support in supports])
    t3a.adapt(evidence)
    assert torch.allclose(F.normalize(evidence.head.weight), F.normalize(centroids), atol=1e-5)
    assert evidence.head.weight.norm(dim=1).std() < 1e-3 and not evidence.head.bias.any()


def test_centring_and_coral_give_the_site_the_sources_moments(evidence):
    head = evidence.head
    site = evidence.features
    source = coral._source_features(evidence)
    centring.adapt(evidence)
    assert torch.allclose(evidence.logits, head(site - site.mean(0) + source.mean(0)), atol=1e-4)

    evidence.head = head
    roots = [sqrtm(np.cov(features.T) + np.eye(site.shape[1])).real for features in (site.numpy(), source.numpy())]
    aligned = (site - site.mean(0)).numpy() @ np.linalg.inv(roots[0]) @ roots[1]
    coral.adapt(evidence)
    assert torch.allclose(evidence.logits, head(torch.tensor(aligned).float() + source.mean(0)), atol=1e-4)


def trainer_for(algo, dataset, **flags):
    overrides = {"unlabelled_target": True, "precision": "float32"}
    request = Request(algo, preset="demo", frozen=True, image_size=24, batch_size=4, overrides=overrides, **flags)
    return Trainer(resolve(request, dataset), CPU)


@pytest.mark.parametrize("algo", ["coral", "mmd"])
def test_an_unlabelled_target_is_aligned_like_one_more_source(algo):
    trainer = trainer_for(algo, toy_dataset(per_class=5, domains=2))
    batch = trainer.batches.at(0)
    (method,) = trainer.learner.methods
    ours = method.losses(trainer.learner.forward(batch))["penalty"].value
    method.hp = replace(method.hp, unlabelled_target=False)
    as_source = replace(batch, x=torch.cat([batch.x, batch.target]), domains=[0, 1], target=None)
    assert ours.item() == pytest.approx(method.losses(trainer.learner.forward(as_source))["penalty"].value.item())
    assert ours > 0


def test_dann_tells_the_target_from_the_source_and_never_gets_its_labels():
    dataset = toy_dataset(per_class=5, domains=2)

    def trained(labels):
        trainer = trainer_for("dann", replace(dataset, samples=replace(dataset.samples, label=labels)))
        assert trainer.learner.methods[0].discriminator[-1].out_features == 2
        return [trainer.learner.update(trainer.batches.at(step)) for step in range(4)]

    labels = dataset.samples.label
    losses = trained(labels)
    assert losses[1]["disc_loss"] > 0.1
    assert trained(labels[:15] + labels[15:][::-1]) == losses
    with pytest.raises(UserError, match="exactly one"):
        trainer_for("dann", dataset, targets=("none",))
    with pytest.raises(UserError, match="needs each image's class"):
        trainer_for("cdann", dataset)
