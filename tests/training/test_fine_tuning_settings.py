"""AdamW, layer-wise decay, clipping, LP-FT, WiSE-FT, depth, pooling, views, the central crop and prompts."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from dgcli import Request, load
from dgcli.algorithms import registry
from dgcli.algorithms.optimization import Optimization
from dgcli.config.resolve import resolve
from dgcli.core.errors import UserError
from dgcli.models import class_names, size_guard
from dgcli.models.model import Model
from dgcli.training.trainer import Trainer
from tests.support.cli import dgcli
from tests.support.hf import SMALL_VIT, tiny_hf
from tests.support.small_models import save_small_resnet, save_small_siglip
from tests.support.toy import toy_dataset

CPU = torch.device("cpu")
MODERN = {
    "optimizer": "adamw",
    "weight_decay": 0.1,
    "layer_decay": 0.5,
    "clip_norm": 1,
    "linear_probe": True,
    "wise_ft": 0.5,
}


@pytest.fixture
def dataset():
    return toy_dataset(per_class=5, captions=True)


@pytest.fixture
def vit():
    return tiny_hf(Path("vit").absolute(), "dinov2", **SMALL_VIT | {"num_hidden_layers": 3})[0]


def trainer_for(dataset, backbone, algo="erm", **settings):
    settings = {"steps": 4, "lr": 1e-3, "precision": "float32"} | settings
    request = Request(
        algo, preset="laptop", backbone=backbone, frozen=False, image_size=32, batch_size=4, overrides=settings
    )
    return Trainer(resolve(request, dataset), CPU)


def options_by_name(trainer):
    groups = {weight: group for group in trainer.learner.optimizer.param_groups for weight in group["params"]}
    return {name: groups[weight] for name, weight in trainer.model.network.named_parameters() if weight in groups}


def test_each_block_learns_more_slowly_than_the_next_and_vectors_do_not_decay(dataset, vit):
    options = options_by_name(trainer_for(dataset, vit, **MODERN))
    for part, lr in {
        "embeddings.": 1 / 8,
        "layer.0.": 1 / 4,
        "layer.1.": 1 / 2,
        "layer.2.": 1,
        "classifier": 1,
    }.items():
        assert {group["lr"] for name, group in options.items() if part in name} == {lr * 1e-3}
    assert (options["classifier.weight"]["weight_decay"], options["classifier.bias"]["weight_decay"]) == (0.1, 0)


def test_a_plug_ins_own_optimizer_gets_the_decay_too(dataset, vit):
    code = """
        import torch
        from dgcli.algorithms import Penalty
        class Own(Penalty):
            def make_optimizer(self, groups):
                return torch.optim.RMSprop(groups, lr=1)
    """
    Path("own.py").write_text(code.replace("\n        ", "\n"), encoding="utf-8")
    options = options_by_name(trainer_for(dataset, vit, "own.py", layer_decay=0.5))
    assert {group["lr"] for group in options.values()} == {1 / 8, 1 / 4, 1 / 2, 1}


def test_depth_and_tuned_blocks_leave_the_right_ones(dataset, vit):
    trainer = trainer_for(dataset, vit, depth=2, tuned_blocks=1)
    trained = " ".join(options_by_name(trainer))
    assert [part in trained for part in ("embeddings", "layer.0", "layer.1", "layer.2")] == [False, False, True, False]
    assert not any("layer.2" in name for name in trainer.model.state_dict())


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_gradient_is_clipped_after_loss_scaling_is_undone(precision):
    weight = torch.zeros(2, requires_grad=True)
    optimization = Optimization("sgd", CPU, precision, clip_norm=1)
    optimization.minimize(weight @ torch.tensor([3.0, 4.0]), optimization.make([{"params": [weight]}], 1, 0))
    assert weight.tolist() == pytest.approx([-0.6, -0.8])


def test_a_probed_head_classifies_before_the_first_step(dataset, vit):
    def accuracy(linear_probe):
        trainer = trainer_for(dataset, vit, linear_probe=linear_probe, pooling="patches", augment="none")
        return trainer.validator.validate(trainer.model.network, trainer.splits.validation).validation_score

    assert accuracy(True) > 0.9 > accuracy(False)


def test_wise_ft_ends_between_the_initial_and_the_tuned_weights(dataset, vit):
    def weights(trainer):
        return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])

    plain, mixed = (trainer_for(dataset, vit, wise_ft=share, selection_margin=0.99) for share in (0, 0.25))
    initial = weights(plain)
    assert (plain.fit().step, mixed.fit().final_average) == (3, True)
    torch.testing.assert_close(weights(mixed), 0.25 * initial + 0.75 * weights(plain))


def test_eight_views_give_one_answer_however_the_image_lies(dataset, vit):
    images = torch.randn(3, 3, 32, 32)
    for views, is_invariant in ((1, False), (8, True)):
        trainer = trainer_for(dataset, vit, views=views, pooling="patches")
        trainer.fit()
        network = trainer.model.network.eval()
        assert torch.allclose(network(images), network(images.rot90(1, (2, 3))), atol=1e-5) == is_invariant


@pytest.mark.slow
def test_they_combine_with_every_method(dataset):
    backbone = f"hf:{save_small_resnet(Path('resnet').absolute())}"
    for name in registry.algorithms().keys() - {"zero-shot"}:
        extra = {"text_encoder": "ste"} if name == "gvrt" else {}
        trainer = trainer_for(dataset, backbone, name, augment="flip+stain", pooling="patches", **MODERN, **extra)
        assert np.isfinite(trainer.fit().validation.validation_loss), name


@pytest.mark.slow
def test_a_cropping_model_is_served_from_the_whole_image_like_any_other(dataset, vit):
    settings = ("center_crop=0.5", "views=4", "depth=2", "pooling=patches", "linear_probe=true", "precision=float32")
    flags = [word for setting in (*settings, "selection_metric=balanced_accuracy") for word in ("--set", setting)]
    dgcli(
        "train",
        "--preset",
        "laptop",
        "--no-frozen",
        "--backbone",
        vit,
        "--image-size",
        16,
        "--steps",
        3,
        *flags,
        "--out",
        "run",
    )
    dgcli("export", "run")
    session = onnxruntime.InferenceSession("model.onnx")
    resize = json.loads(session.get_modelmeta().custom_metadata_map["resize"])
    assert (resize["method"], resize["size"]) == ("squash", 32)
    files = sorted(Path("toy-images/mid").glob("*/*.png"))
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    probability, _, abstain = session.run(None, {"pixels": pixels})
    model = load("run")
    np.testing.assert_allclose(probability, model.logits(files).softmax(1), atol=1e-4)
    np.testing.assert_allclose(probability, model.module(torch.from_numpy(pixels)).detach(), atol=1e-4)
    assert abstain.tolist() == [answer["abstain"] for answer in model.predict(files)]


def test_the_users_prompts_are_the_ones_embedded(dataset, monkeypatch):
    embedded = []
    embed = class_names.embed_sentences
    monkeypatch.setattr(
        class_names, "embed_sentences", lambda name, texts, on: embedded.extend(texts) or embed(name, texts, on)
    )
    backbone = f"hf:{save_small_siglip(Path('siglip').absolute())}"
    dgcli(
        "train",
        "--algo",
        "zero-shot",
        "--backbone",
        backbone,
        "--image-size",
        32,
        "--set",
        "prompts=a {} cell | {x} {}",
    )
    assert embedded[:3] == ["a blue cell", "{x} blue", "a green cell"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"views": 3}, "Choose from: 1, 2, 4, 8"),
        ({"depth": 4}, "has 3 blocks"),
        ({"center_crop": 0.5, "augmentation": "crop"}, "Leave out center_crop"),
        ({"prompts": "a {}"}, "head_init=class-names"),
        ({"prompts": "a cell", "head_init": "class-names"}, "the same for every class"),
        ({"prompts": "{text}", "head_init": "class-names"}, "--class-texts"),
        ({"linear_probe": True, "head_init": "class-names"}, "would undo"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_a_remedy(dataset, vit, settings, message):
    with pytest.raises(UserError, match=message):
        trainer_for(dataset, vit, **settings)


def test_a_deep_network_that_was_cut_short_loads_again(dataset, monkeypatch):
    monkeypatch.setattr(size_guard, "_SPARE_NUMBERS", 0)  # as for a network that is large beside the allowance
    deep, _ = tiny_hf(Path("deep").absolute(), "dinov2", **SMALL_VIT | {"num_hidden_layers": 24})
    trainer_for(dataset, deep, depth=1).model.save(Path())
    assert Model.load(Path(), CPU).architecture.depth == 1
