"""Scoring a domain that has classes which the model never learnt."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import dgcli
from tests.support.toy import toy_folder


@pytest.mark.parametrize("where", ["in the target", "in another dataset"])
def test_the_h_score_and_auroc_are_those_of_predicts_answers(where):
    root = toy_folder(Path("images"))
    site = root / "mid"

    def add_grey_class():
        (site / "grey").mkdir()
        for number, pixels in enumerate(np.random.default_rng(0).integers(90, 160, (12, 24, 24, 3), np.uint8)):
            Image.fromarray(pixels).save(site / f"grey/{number}.png")

    if where == "in the target":
        add_grey_class()
    dgcli.prepare("folder", dgcli.Options(source=root, name="toy"))
    request = dgcli.Request(targets="mid", preset="demo", steps=40, image_size=16, batch_size=6)
    run = dgcli.train(request, device="cpu")["run"]
    if where == "in the target":
        result = dgcli.evaluate(run, device="cpu")
    else:
        add_grey_class()
        site = Path(shutil.copytree(site, "other/mid"))
        dgcli.prepare("folder", dgcli.Options(source="other", name="other"))
        result = dgcli.evaluate(run, dataset="other", device="cpu")

    rows = dgcli.predict(run, site, device="cpu")
    labels = np.array([Path(row["path"]).parent.name for row in rows])
    answers = np.array(["abstain" if row["abstain"] else row["label"] for row in rows])
    known = np.mean([np.mean(answers[labels == name] == name) for name in set(labels) - {"grey"}])
    unknown = np.mean(answers[labels == "grey"] == "abstain")
    familiarity = [row["familiarity"] for row in rows]
    assert result["h_score"] == pytest.approx(2 * known * unknown / (known + unknown), abs=0.02)
    assert result["h_score"] > 0.3
    assert result["open_set_auroc"] == pytest.approx(roc_auc_score(labels != "grey", familiarity), abs=0.01)
    assert result["domains"]["mid" if where == "in the target" else "all"]["recall"]["grey"] == 0
    assert "never learnt grey" in result["warnings"][-1]
