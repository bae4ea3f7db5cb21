import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from dgcli.exporting import export, onnx_graph
from tests.support.cli import dgcli
from tests.support.small_models import save_small_dinov2, save_small_siglip
from tests.support.toy import FINE_TUNE, FROZEN, toy_dataset


def train(*flags):
    toy_dataset()
    dgcli("train", *flags, "--out", "runs/toy")


def resized(file, rule):
    """Resizes a square image as the ONNX file's metadata says to."""
    image = Image.open(file)
    size = rule["size"]
    if rule["method"] == "squash":
        return image.resize((size, size), Image.Resampling.BILINEAR)
    short_side = rule["short_side"]
    start = round((short_side - size) / 2)
    image = image.resize((short_side, short_side), Image.Resampling.BILINEAR)
    return image.crop((start, start, start + size, start + size))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tuned", "joined"])
def test_the_file_answers_as_predict_does(kind):
    if kind == "tuned":
        train(*FINE_TUNE, "--steps", 30)
    else:
        siglip = save_small_siglip(Path("siglip").absolute())
        dinov2 = save_small_dinov2(Path("dinov2").absolute())
        train("--preset", "laptop", "--backbone", f"hf:{siglip}+hf:{dinov2}", "--image-size", 32, "--steps", 30)
    result = dgcli("export", "toy", "--out", "served/toy.onnx", "--abstain-rate", 0.5, "--json").json
    assert [file.name for file in Path("served").glob("[!.]*")] == [Path(result["file"]).name] == ["toy.onnx"]
    assert str(Path(export.__file__).parent).encode() not in Path(result["file"]).read_bytes()
    assert {entry.domain: entry.version for entry in onnx.load(result["file"]).opset_import}[""] == 18
    session = onnxruntime.InferenceSession(result["file"])
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    rows = dgcli("predict", "toy", "toy-images/mid", "--abstain-rate", 0.5, "--precision", "float32", "--json").json
    pixels = np.stack([resized(row["path"], metadata["resize"]) for row in rows])
    probability, confidence, abstain = session.run(None, {"pixels": pixels})
    assert [metadata["classes"][label] for label in probability.argmax(1)] == [row["label"] for row in rows]
    assert probability.max(1) == pytest.approx([row["probability"] for row in rows], abs=1e-3)
    assert confidence == pytest.approx([row["confidence"] for row in rows], abs=1e-3)
    assert np.mean(abstain == [row["abstain"] for row in rows]) > 0.9
    assert 0 < abstain.mean() < 1


@pytest.mark.slow
def test_a_file_that_differs_is_not_kept_and_telemetry_is_off_meanwhile(monkeypatch):
    train(*FROZEN, "--steps", 20)
    to_onnx = onnx_graph.to_onnx
    switches = []

    def export_then_change(serving, example):
        switches.append(os.environ["ORT_DISABLE_TELEMETRY"])
        graph = to_onnx(serving, example)
        serving.model.network.classifier.weight.detach().neg_()
        return graph

    monkeypatch.setattr(onnx_graph, "to_onnx", export_then_change)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "the user's")
    assert "differ from the run's" in dgcli("export", status=1).err
    assert not list(Path().glob("*.onnx*"))
    assert (switches, os.environ["ORT_DISABLE_TELEMETRY"]) == (["1"], "the user's")


def test_what_cannot_be_exported_is_refused_with_the_reason():
    train(*FROZEN, "--algo", "mtl", "--steps", 2)
    assert "MTL is transductive" in dgcli("export", status=2).err
    Path("mine.onnx").write_bytes(b"another model")
    assert "did not write" in dgcli("export", "--out", "mine.onnx", status=2).err
    assert ".onnx" in dgcli("export", "--out", "model.pt", status=2).err
