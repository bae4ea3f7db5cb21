"""`export --small`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from dgcli.core.errors import DgcliError
from dgcli.exporting import agreement, onnx_graph
from tests.support.cli import dgcli
from tests.support.small_models import use_small_candidates
from tests.support.toy import FROZEN, toy_dataset


@pytest.mark.slow
def test_a_small_file_answers_as_the_run_does_at_its_site(monkeypatch):
    use_small_candidates(monkeypatch)
    monkeypatch.setattr(onnx_graph, "_FEWEST_NUMBERS_TO_QUANTIZE", 1000)
    toy_dataset(per_class=20, domains=3)
    dgcli("train", *FROZEN, "--steps", 60, "--target", "dim", "--device", "cpu", "--out", "run")
    site = "toy-images/dim"
    flags = ("--small", "--images", site, "--minutes", 0.5, "--recall", "red=0.8", "--device", "cpu", "--json")
    result = dgcli("export", "run", *flags).json
    assert result["agreement"] >= 0.9
    assert [(part["name"], part["images"]) for part in result["small"]["held_out"]] == [("sources", 24), ("site", 15)]
    assert result["small"]["quantized"]
    assert result["bytes"] == Path("model.onnx").stat().st_size

    answers = dgcli("predict", "run", site, "--device", "cpu", "--json").json
    pixels = np.stack([np.asarray(Image.open(answer["path"])) for answer in answers])
    session = onnxruntime.InferenceSession("model.onnx")
    probability, _, _ = session.run(None, {"pixels": pixels})
    labels = np.array(result["classes"])[probability.argmax(1)]
    assert np.mean(labels == [answer["label"] for answer in answers]) > 0.85
    assert np.allclose(session.run(None, {"pixels": pixels[:1]})[0], probability[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("figures", "is_refused"),
    [
        ({}, False),
        ({"agreement": 0.8}, True),
        ({"balanced_agreement": 0.5}, True),
        ({"agreement": 0.8, "balanced_accuracy": 0.79, "run_balanced_accuracy": 0.8}, False),
        ({"agreement": 0.8, "balanced_accuracy": 0.7, "run_balanced_accuracy": 0.8}, True),
    ],
)
def test_a_poor_copy_is_refused(figures, is_refused):
    part = {"name": "site", "images": 50, "agreement": 0.95, "balanced_agreement": 0.95} | figures
    if is_refused:
        with pytest.raises(DgcliError, match="no file was written"):
            agreement._refuse_poor_copy(part, 0.9)
    else:
        assert agreement._refuse_poor_copy(part, 0.9) is None


def test_flags_without_small_and_too_few_images_are_refused():
    toy_dataset(per_class=5, domains=2)
    dgcli("train", *FROZEN, "--steps", 1, "--device", "cpu")
    assert "Add --small" in dgcli("export", "--minutes", 3, status=2).err
    assert "too few to teach" in dgcli("export", "--small", "--images", "toy-images/dim", status=2).err
