"""Datasets and runs that earlier releases wrote. A fixture is never made again: add one for each new format version."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.cli import dgcli

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*.zip"))


def test_there_is_a_fixture():
    assert FIXTURES


@pytest.mark.parametrize("archive", FIXTURES, ids=lambda file: file.stem)
def test_stored_datasets_and_runs_open_whole(archive):
    shutil.unpack_archive(archive)
    expected = json.loads(Path("expected.json").read_text(encoding="utf-8"))
    for run, then in expected["runs"].items():
        assert dgcli("evaluate", run, "--json").json["test_accuracy"] == then["test_accuracy"]
        (prediction,) = dgcli("predict", run, expected["image"], "--json").json
        assert (prediction["label"], prediction["probability"]) == (
            then["label"],
            pytest.approx(then["probability"], abs=1e-3),
        )
    explained = dgcli("explain", expected["image"], "--run", "runs/frozen", "--sentences", "generator", "--json")
    assert "Fitting" not in explained.err
    assert explained.json["explanations"][0]["sentence"] == expected["sentence"]
    report = dgcli("report", "--json").json
    assert (
        sorted(row["algorithm"] for row in report["rows"] if any(cell["n"] for cell in row["cells"]))
        == expected["reported"]
    )
    assert report["explanations"][0]["scores"]["CIDEr-D"] == expected["CIDEr-D"]

    resumed = dgcli(*expected["unfinished"], "--json")
    assert "Resuming from step" in resumed.err
    assert resumed.json["status"] == "done"
