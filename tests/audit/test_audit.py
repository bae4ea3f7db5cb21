"""`dgcli audit`, on datasets with planted faults."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn import functional as F

from dgcli.audit.duplicates import _join_alike
from dgcli.audit.labels import CannotJudge, suspect_labels
from dgcli.data import neighbours
from tests.support.browser import opened
from tests.support.cli import dgcli, run_warnings
from tests.support.toy import COLOURS, FROZEN

ODD_NAME = "<b>&red"


def write_pictures():
    """Writes pictures of random clouds. The class is their tint, and `night` is darker than the other two."""
    rng = np.random.default_rng(0)
    for domain, light in (("east", 1), ("night", 0.6), ("west", 1)):
        for name, colour in zip(("blue", "green", ODD_NAME), COLOURS.values(), strict=True):
            Path("images", domain, name).mkdir(parents=True)
            for number in range(15):
                noise = Image.fromarray(rng.integers(0, 255, (14, 14), np.uint8))
                clouds = noise.resize((96, 96), Image.Resampling.BICUBIC)
                pixels = light * (np.asarray(clouds)[:, :, None] + np.array(colour)) / 2
                Image.fromarray(pixels.astype(np.uint8)).save(f"images/{domain}/{name}/{number}.png")


def plant_copies():
    """Copies four pictures into another domain, each with a different edit, and returns the pairs of paths."""
    edits = {
        "same.png": lambda image: image,
        "small.jpg": lambda image: image.resize((60, 60)),
        "cropped.jpg": lambda image: image.crop((4, 2, 92, 93)),
        "mirrored.png": ImageOps.mirror,
    }
    for number, (name, edit) in enumerate(edits.items()):
        edit(Image.open(f"images/east/blue/{number}.png")).save(f"images/west/blue/{name}")
    return [[f"east/blue/{number}.png", f"west/blue/{name}"] for number, name in enumerate(edits)]


def dataset_files():
    return {file: file.read_bytes() for top in ("images", "data") for file in Path(top).rglob("*.*")}


@pytest.mark.slow
def test_planted_faults_are_found_and_shown_and_no_file_changes():
    write_pictures()
    copies = plant_copies()
    Path("images/east/green/0.png").rename("images/east/blue/wrong.png")
    Path("images/west/blue/9.png").rename(f"images/west/{ODD_NAME}/wrong.png")
    Image.new("RGB", (96, 96), "black").save("images/east/green/blank.png")
    Path("images/east/green/text.png").write_bytes(b"not an image")
    shutil.rmtree("images/night/green")
    dgcli("prepare", "folder", "--from", "images", "--name", "toy", "--no-verify")
    before = dataset_files()
    result = dgcli("audit", "--backbone", "tiny-cnn", "--json").json
    assert dataset_files() == before

    assert sorted(result["duplicates"]) == copies
    assert sorted(result["duplicate_kinds"]) == [["across domains"]] * 3 + [["across domains", "exact"]]
    suspects = {(suspect["path"], suspect["label"], suspect["suggested"]) for suspect in result["suspect_labels"]}
    assert suspects == {("east/blue/wrong.png", "blue", "green"), (f"west/{ODD_NAME}/wrong.png", ODD_NAME, "blue")}
    assert result["blank"] == ["east/green/blank.png"]
    assert result["missing_classes"] == {"night": ["green"]}
    assert [image["path"] for image in result["unreadable"]] == ["east/green/text.png"]
    distances = result["domain_distances"]["east"]
    assert distances["east"] <= distances["west"] < 0.3 < 1 < distances["night"]
    with opened(result["page"], width=360) as visit:
        assert visit.page.locator("figure img").count() == 8 + 2 + 1
        assert visit.page.locator("b").count() == 0
        assert visit.page.evaluate("document.documentElement.scrollWidth") <= 360
        assert (visit.errors, visit.requests, visit.broken_images()) == ([], [], [])


def test_train_warns_of_near_copies_and_the_audit_reuses_its_features():
    write_pictures()
    for number in range(15):
        Image.open(f"images/east/blue/{number}.png").resize((70, 70)).save(f"images/west/blue/{number}.png")
    dgcli("prepare", "folder", "--from", "images", "--name", "toy")
    assert not run_warnings(dgcli("train", *FROZEN, "--steps", 2, "--target", "night", "--json").json)
    (warning,) = run_warnings(dgcli("train", *FROZEN, "--steps", 2, "--target", "west", "--json").json)
    assert warning.startswith("15 of the 45 images of west")
    done = dgcli("audit", "--json")
    assert "Extracting" not in done.err
    assert len(done.json["duplicates"]) == 15
    assert done.json["suspect_labels"] == []


def classes_of_features(distance, sizes, wrong_share=0.0):
    """Returns features around class centres that lie `distance` apart, their labels, and the rows with a wrong one."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    features = torch.randn(len(labels), 32, generator=generator) + distance / 2**0.5 * F.one_hot(labels, 32)
    wrong = torch.randperm(len(labels), generator=generator)[: int(wrong_share * len(labels))]
    labels[wrong] = (labels[wrong] + torch.randint(1, max(2, len(sizes)), wrong.shape, generator=generator)) % len(
        sizes
    )
    return neighbours.centred(features, features.mean(0)), labels, set(wrong.tolist())


@pytest.mark.parametrize(
    ("distance", "sizes"), [(0, [100] * 4), (2.2, [100] * 6), (1, [300, 300]), (0, [570, 30]), (8, [50]), (8, [50, 1])]
)
def test_no_label_is_accused_if_the_classes_cannot_be_told_apart(distance, sizes):
    features, labels, _ = classes_of_features(distance, sizes)
    with pytest.raises(CannotJudge):
        suspect_labels(features, labels, np.arange(len(labels)))


@pytest.mark.parametrize(
    ("sizes", "wrong_share"), [([100] * 6, 0.05), ([100] * 6, 0.3), ([300, 300], 0.1), ([500, 60, 30], 0.05)]
)
def test_good_features_find_few_or_many_wrong_labels_and_rank_them_by_confidence(sizes, wrong_share):
    features, labels, wrong = classes_of_features(7, sizes, wrong_share)
    suspects = suspect_labels(features, labels, np.arange(len(labels)))
    found = wrong & {suspect.row for suspect in suspects}
    assert len(found) >= 0.8 * max(len(wrong), len(suspects))
    confidences = [suspect.probability for suspect in suspects]
    assert confidences == sorted(confidences, reverse=True)


def write_look_alikes():
    """Writes 40 pictures of one pattern, each with a spot of its own. Their classes mean nothing."""
    rng = np.random.default_rng(0)
    pattern = Image.fromarray(rng.integers(40, 215, (14, 14), np.uint8)).resize((96, 96), Image.Resampling.BICUBIC)
    for number in range(40):
        pixels = np.array(pattern)
        top, left = 12 + 11 * np.array(divmod(number, 7))
        pixels[top : top + 8, left : left + 8] += 17
        folder = Path("images", "east" if number < 20 else "west", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")


@pytest.mark.slow
def test_look_alikes_are_not_copies_and_the_page_lists_every_path_and_says_why_labels_are_not_checked():
    write_look_alikes()
    Image.open("images/east/a/2.png").resize((70, 70)).save("images/west/a/small.png")
    ImageOps.mirror(Image.open("images/east/a/4.png")).save("images/west/a/mirrored.png")
    nine = ["east/a/0.png", *(f"west/a/<b>copy  {number}.png" for number in range(8))]
    for path in nine[1:]:
        shutil.copy("images/east/a/0.png", f"images/{path}")
    dgcli("prepare", "folder", "--from", "images", "--name", "toy")
    result = dgcli("audit", "--backbone", "tiny-cnn", "--json").json
    groups = [nine, ["east/a/2.png", "west/a/small.png"], ["east/a/4.png", "west/a/mirrored.png"]]
    assert result["duplicates"] == groups
    assert result["suspect_labels"] == []
    reason = result["labels_not_checked"]
    assert "do not tell the classes apart" in reason
    assert reason in dgcli("audit", "--backbone", "tiny-cnn").out

    with opened(result["page"], width=360) as visit:
        page = visit.page
        assert reason in page.inner_text("body")
        assert page.locator(".group").first.locator("li").all_inner_texts() == nine
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.evaluate("document.body.append(document.createElement('textarea'))")
        page.click("summary")
        for button, copied in ((".group button", [nine]), ("details button", groups)):
            page.click(button)
            page.fill("textarea", "")
            page.press("textarea", "ControlOrMeta+v")
            assert page.input_value("textarea").strip() == "\n\n".join("\n".join(group) for group in copied)
        assert visit.errors == []


def test_pairs_that_are_merely_alike_count_unless_they_form_a_mass():
    pictures = np.arange(20)
    mass = [[row, row + 1] for row in range(6)]
    pairs = [[row, row + 1] for row in range(10, 20, 2)]
    assert len(set(_join_alike(pictures, np.array(mass + pairs)))) == 20 - len(pairs)
    assert len(set(_join_alike(pictures, np.array(mass + pairs[:1])))) == 20


def test_among_many_rows_neighbours_are_found_cell_by_cell(monkeypatch):
    monkeypatch.setattr(neighbours, "_MOST_PAIRS", 0)
    generator = torch.Generator().manual_seed(0)
    bank = F.normalize(torch.randn(10_000, 16, generator=generator))
    queries = F.normalize(bank[::20] + 0.02 * torch.randn(500, 16, generator=generator))
    cosines, positions = neighbours.nearest(queries, bank, 2)
    assert positions[:, 0].tolist() == list(range(0, 10_000, 20))
    assert cosines[:, 1] == pytest.approx((queries * bank[positions[:, 1]]).sum(1), abs=1e-5)
