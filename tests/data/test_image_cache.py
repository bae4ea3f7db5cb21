from pathlib import Path

import h5py
import pytest
from PIL import Image

from dgcli import open_run
from tests.support.cli import dgcli
from tests.support.own_data import encoded, noise, prepared, write
from tests.support.toy import FINE_TUNE, toy_dataset


@pytest.mark.parametrize("portrait", [0, 1])
def test_the_cache_of_large_photos_follows_the_training_size(portrait):
    for number in range(10):
        photo = noise(str(number)).resize((900, 1200) if number < portrait else (1200, 900), Image.Resampling.NEAREST)
        write(f"images/{'ab'[number % 2]}/{number}.jpg", encoded(photo, "JPEG"))
    prepared("images")
    dgcli("train", *FINE_TUNE, "--target", "none", "--steps", 1, "--set", "pack=exact")
    assert open_run(None).record["settings"]["pack"] == "resized"
    (cache,) = Path("cache/pixels").glob("*.h5")
    with h5py.File(cache) as file:
        assert file["values"].shape == (10, 27, 27 if portrait else 36, 3)


def test_small_images_are_cached_unchanged():
    toy_dataset(per_class=2, domains=2)
    dgcli("train", *FINE_TUNE, "--steps", 1, "--set", "pack=exact")
    assert open_run(None).record["settings"]["pack"] == "native"
