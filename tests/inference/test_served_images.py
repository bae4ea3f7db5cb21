"""The tutorial's ONNX example gives the model the same pixels as `predict` does."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from dgcli.data.transforms import Preprocessing
from dgcli.dataset.manifest import Scale
from dgcli.exporting.onnx_graph import resize_rule
from dgcli.inference.images import Pixels, given_images
from tests.support.needs import ROOT


def example():
    source = re.search(r"```python\n(.*?)\nsession = ", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.DOTALL)[1]
    names = {}
    exec(source, names)
    return names["read"], names["resize"]


def swapped_profile():
    """A profile whose red and blue are those of sRGB, exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = re.sub(b"[rb]XYZ", lambda tag: b"bXYZ" if tag[0] == b"rXYZ" else b"rXYZ", profile)
    return profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))


def write_images():
    rng = np.random.default_rng(0)
    rgba = Image.fromarray(rng.integers(256, size=(37, 53, 4), dtype=np.uint8))
    rgb = rgba.convert("RGB")
    deep = rng.integers(4096, size=(53, 37), dtype=np.uint16)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    files = {
        "plain.jpg": (rgb, {}),
        "turned.jpg": (rgb, {"exif": turned}),
        "turned.tif": (rgb, {"exif": turned}),
        "bad-exif.png": (rgb, {"exif": b"Exif\0\0junk"}),
        "alpha.png": (rgba, {}),
        "alpha.webp": (rgba, {}),
        "grey-alpha.png": (rgba.convert("LA"), {}),
        "palette.gif": (rgb.quantize(4), {"transparency": 1}),
        "one-bit.png": (rgb.convert("1"), {}),
        "cmyk.jpg": (rgb.convert("CMYK"), {}),
        "profile.png": (rgba, {"icc_profile": swapped_profile()}),
        "bad-profile.jpg": (rgb, {"icc_profile": b"junk"}),
        "deep.png": (Image.fromarray(deep), {"transparency": int(deep[26, 18])}),
        "float.tif": (Image.fromarray(deep.astype(np.float32) / 4096), {}),
        "signed.tif": (Image.fromarray(deep.astype(np.int32) - 1000), {}),
    }
    for name, (image, options) in files.items():
        image.save(name, **options)
    return list(files)


@pytest.mark.parametrize(("transform", "scale"), [("domainbed", None), ("crop", Scale((0, 4095), (0, 2)))])
def test_the_example_reads_every_kind_of_file_as_predict_does(transform, scale):
    read, resize = example()
    preprocessing = Preprocessing(24, transform, (0, 0, 0), (1, 1, 1), scale)
    rule = json.loads(json.dumps(resize_rule(preprocessing)))
    files = write_images()
    expected = Pixels(given_images(files), preprocessing, torch.device("cpu")).load(np.arange(len(files)))
    for file, pixels in zip(files, expected.numpy(), strict=True):
        assert np.array_equal(resize(read(file, rule["scale"]), rule), pixels), file
