"""The setting `augment`: its built-in augmentations, and the user's own."""

from pathlib import Path

import numpy as np
import pytest
import torch

from dgcli import Request, open_run
from dgcli.config.resolve import resolve
from dgcli.data.loader import ImageInputs
from dgcli.data.targeted import ShardDraws, augment_batch, central_square
from dgcli.data.transforms import AUGMENTATIONS, Preprocessing
from tests.support.cli import dgcli
from tests.support.toy import FINE_TUNE, toy_dataset

CPU = torch.device("cpu")
IMAGES = torch.rand(40, 3, 20, 20, generator=torch.Generator().manual_seed(0))
OWN = """
import random
import numpy as np
import torch

def augment(images):
    return images * (random.random() + np.random.rand() + torch.rand(len(images), 1, 1, 1)) / 3
"""


def augmented(names, images=IMAGES, rows=slice(None), size=16):
    draws = ShardDraws(np.random.default_rng(0), len(images), rows, CPU)
    return augment_batch(images[rows].clone(), names, size, draws)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_each_varies_the_images_within_their_range_and_alike_in_any_shard(name):
    whole = augmented([name])
    assert whole.shape == (40, 3, 16, 16)
    assert 0 <= whole.min() <= whole.max() <= 1
    assert (whole - central_square(IMAGES, 16)).abs().mean() > 0.005
    torch.testing.assert_close(augmented([name], rows=slice(7, 19)), whole[7:19])


def test_flips_and_turns_give_the_eight_symmetries_exactly():
    centre = central_square(IMAGES[:1], 16)
    symmetries = torch.cat([view.rot90(turns, (2, 3)) for view in (centre, centre.flip(3)) for turns in range(4)])
    views = augmented(["flip", "turn"], IMAGES[:1].repeat(80, 1, 1, 1))
    distances, nearest = torch.cdist(views.flatten(1), symmetries.flatten(1), p=float("inf")).min(1)
    assert distances.max() < 1e-4
    assert len(nearest.unique()) == 8


def test_only_stain_gives_a_grey_image_a_colour():
    grey = IMAGES[:, :1].repeat(1, 3, 1, 1)
    assert augmented(["rotate", "zoom", "light", "blur", "noise"], grey).std(1).max() < 1e-5
    assert augmented(["stain"], grey).std(1).mean() > 0.02


def test_training_and_evaluation_see_the_same_central_crop():
    dataset = toy_dataset(per_class=1)
    preprocessing = Preprocessing(16, "domainbed", (0,), (1,), center_crop=0.5)
    inputs = ImageInputs(dataset.image_path, dataset.decoding, preprocessing, CPU)
    inputs.augment = ["none"]
    rows = np.arange(4)
    whole = ImageInputs(dataset.image_path, dataset.decoding, preprocessing.uncropped, CPU).load(rows)
    torch.testing.assert_close(inputs.load(rows), whole[:, :, 8:24, 8:24])
    torch.testing.assert_close(inputs.load(rows, np.random.default_rng(0)), inputs.load(rows))


def test_names_in_any_spelling_and_order_are_one_run():
    dataset = toy_dataset(per_class=1)
    digests = {
        resolve(Request(augment=typed), dataset).digest for typed in ("flip+colour", "Color, flip", "colour+FLIP")
    }
    assert len(digests) == 1
    assert "Did you mean 'stain'" in dgcli("train", "--augment", "stian", status=2).err


def test_the_users_function_is_applied_repeatably_and_is_part_of_the_run():
    toy_dataset(per_class=4)
    Path("mine.py").write_text(OWN, encoding="utf-8")

    def losses(*flags):
        run = dgcli("train", *FINE_TUNE, "--steps", 3, "--json", *flags).json["run"]
        return run, [line["losses"] for line in open_run(run).log()]

    run, first = losses("--augment", "./mine.py")
    assert Path(run, "code/augment.file/mine.py").read_text(encoding="utf-8") == OWN
    assert losses("--augment", "./mine.py", "--out", "again")[1] == first
    assert losses("--augment", "none")[1] != first
    Path("mine.py").write_text(OWN.replace("/ 3", "/ 4"), encoding="utf-8")
    assert losses("--augment", "./mine.py")[0] != run


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "There is no file"),
        ("def other(images): return images", "must define a function augment(images)"),
        ("def augment(images): pass", "returned a NoneType"),
        ("def augment(images): return images[:, :, :4]", "of shape (18, 3, 4, 24)"),
        ("def augment(images): return images * 255", "returned values from"),
        ("def augment(images): return images / 0 * 0", "returned values from nan"),
        ("def augment(images):\n    return images.nothing", "mine.py, line 2"),
    ],
)
def test_a_faulty_function_is_named_and_leaves_no_run(code, message):
    toy_dataset(per_class=4)
    if code:
        Path("mine.py").write_text(code, encoding="utf-8")
    assert message in dgcli("train", *FINE_TUNE, "--steps", 2, "--augment", "mine.py", status=2).err
    assert not list(Path().glob("runs/*/run.json"))
