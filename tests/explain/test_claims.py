"""Claims and reasons on drawn lorries, where the right phrases, places and causes are known."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from dgcli.explain.because import distinct_reasons, judge
from dgcli.explain.claims.grammar import Grammar, tokens_of
from dgcli.explain.claims.locator import Locator
from dgcli.explain.claims.phrases import Phrases
from dgcli.explain.claims.reader import PhraseReader, Readout
from dgcli.explain.claims.regression import affine, principal_axes, ridge
from dgcli.explain.patches import Patches
from dgcli.models.patch_grid import SIDE
from tests.support.cli import dgcli
from tests.support.needs import without_java

PAINTS = {"red": (215, 40, 40), "green": (40, 180, 70), "blue": (40, 80, 220), "yellow": (240, 215, 50)}
PATTERNS = (
    "this lorry has a {cab} cab and a {trailer} trailer.",
    "a lorry with a {trailer} trailer and a {cab} cab.",
    "the cab is {cab} and the trailer is {trailer}.",
)


def draw_lorries(*, marked):
    """Writes a captioned dataset, and returns where each image's phrases truly are.

    The class is the cab's colour or, if `marked`, only the shade of a square in the corner.
    """
    rng = np.random.default_rng(0)
    truth = {}
    for domain, grey in (("dawn", 110), ("day", 170), ("dusk", 140)):
        for number in range(80):
            cab, trailer = rng.choice([*PAINTS], 2)
            label = ("old", "new")[number % 2] if marked else cab
            image = Image.fromarray(rng.normal(grey, 6, (96, 128, 3)).astype(np.uint8))
            pen = ImageDraw.Draw(image)
            x = rng.integers(68, 104)
            y = rng.integers(45, 78)
            pen.ellipse((x - 13, y - 13, x + 13, y + 13), fill=PAINTS[cab], outline="white", width=2)
            pen.rectangle((x - 62, y - 11, x - 26, y + 11), fill=PAINTS[trailer], outline="black", width=2)
            if marked:
                pen.rectangle((7, 5, 23, 17), fill=("black", "white")[number % 2])
            file = Path("lorries", domain, label, f"{number}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            image.save(file)
            captions = "\n".join(pattern.format(cab=cab, trailer=trailer) for pattern in PATTERNS)
            file.with_suffix(".txt").write_text(captions, encoding="utf-8")
            places = {f"{cab} cab": (x / 128, y / 96), f"{trailer} trailer": ((x - 44) / 128, y / 96)}
            truth[file.relative_to("lorries").as_posix()] = places
    return truth


def train_and_explain(monkeypatch, *flags, augmentation="resize"):
    without_java(monkeypatch)
    dgcli("prepare", "folder", "--from", "lorries", "--name", "lorries")
    settings = ("--set", f"augmentation={augmentation}", "--set", "precision=float32", "--set", "eval_every=99")
    settings += ("--set", "split=published")  # so short a run learns the target's background only from some splits
    assert dgcli("train", "--preset", "demo", "--steps", 100, *settings, "--json").json["test_accuracy"] > 0.9
    result = dgcli("explain", "--cards", 20, *flags, "--json").json
    return result, json.loads(Path(result["results"]).read_text(encoding="utf-8"))


@pytest.mark.slow
def test_claims_are_true_lie_on_their_part_and_are_reasons_only_if_they_mattered(monkeypatch):
    truth = draw_lorries(marked=False)
    result, entries = train_and_explain(monkeypatch, "--against", "Yellow")
    claims = [(entry, claim) for entry in entries for claim in entry["claims"]]
    assert len(claims) > 1.7 * len(entries)
    assert all(set(claim["phrase"].split()) <= set(tokens_of(entry["caption"])) for entry, claim in claims)
    places = [truth[entry["image_id"]].get(claim["phrase"], (9, 9)) for entry, claim in claims]
    errors = np.abs(np.array(places) - [(claim["x"], claim["y"]) for _, claim in claims])
    assert np.mean(errors.max(1) < 0.15) > 0.9
    assert result["scores"]["CIDEr-D"] > 1.2 * max(result[key]["CIDEr-D"] for key in ("class_baseline", "swapped"))

    assert result["reliance"]["shortcuts"] == []

    tested = [entry for entry in entries if entry["because"]]
    assert len(tested) == 20
    assert all((entry["because"]["rival"] == "yellow") == (entry["prediction"] != "yellow") for entry in tested)
    reasons = [claim["phrase"].split()[1] for _, claim in claims if claim["reason"]]
    assert reasons.count("cab") >= 15
    assert reasons.count("trailer") <= 3
    assert all(claim["reason"] is None for entry, claim in claims if not entry["because"])


@pytest.mark.slow
@pytest.mark.parametrize("captions", [True, False])
def test_a_planted_mark_is_the_reason_and_not_the_object(monkeypatch, captions):
    draw_lorries(marked=True)
    if not captions:
        for file in Path("lorries").rglob("*.txt"):
            file.unlink()
    result, entries = train_and_explain(monkeypatch)
    assert any(entry["claims"] for entry in entries) == captions
    assert not any(claim["reason"] for entry in entries for claim in entry["claims"])
    first = [entry["because"]["regions"][0] for entry in entries if entry["because"]]
    assert np.mean([region["reason"] and max(region["x"], region["y"]) < 0.25 for region in first]) >= 0.9
    assert sum("because of the region at the top left" in one["explanation"] for one in result["explanations"]) >= 5
    (shortcut,) = result["reliance"]["shortcuts"]
    assert shortcut["point"] == pytest.approx([15 / 128, 11 / 96], abs=0.06)
    assert "from a small region at the top left." in Path(result["gallery"]).read_text(encoding="utf-8")


def test_a_usual_colour_is_not_claimed_where_the_pixels_show_another():
    locator = Locator(features=1, looks=2, parts=1, modifiers=2).requires_grad_(False)
    locator.namer += 2 * torch.eye(2)
    always_the_first = torch.zeros(1, 8, 3)
    always_the_first[0, -1] = torch.tensor([3.0, -3.0, 1.0])
    yes = torch.tensor([True])
    readout = Readout(always_the_first, yes, ~yes, torch.tensor([-1.0]), yes[None], torch.tensor([0.4, 0.4]))
    one_colour_each = Patches(torch.zeros(2, SIDE**2, 1), torch.eye(2)[:, None].expand(-1, SIDE**2, -1))
    sightings = PhraseReader([locator, locator], readout).read(one_colour_each, torch.zeros(2, 1))
    assert sightings.confidence[:, 0, 0].tolist() == pytest.approx([0.95, 0], abs=0.01)


def test_a_region_is_a_reason_only_if_it_matters_twice_as_much_as_the_others():
    points = torch.tensor([[0.1, 0.1], [0.5, 0.5], [0.9, 0.9]])

    def reasons(*margin_drops):
        return [trial.decisive for trial in judge(points, 4.0, torch.tensor(margin_drops))]

    assert reasons(2.1, 1.0, 1.0) == [True, False, False]
    assert reasons(1.9, 1.0, 1.0) == reasons(0.1, 0.0, 0.0) == reasons(-1.0, -3.0, -3.0) == [False] * 3


def test_a_place_is_given_as_a_reason_once_and_by_its_claim():
    points = torch.tensor([[0.1, 0.1], [0.15, 0.1], [0.9, 0.9], *[[0.5, 0.5]] * 6])
    trials = judge(points, 4.0, torch.tensor([2.0, 4.0, 3.0, *[0.0] * 6]))
    assert distinct_reasons(trials, claims=1) == [2, 0]
    assert distinct_reasons(trials, claims=0) == [1, 2]


@pytest.mark.parametrize(
    ("pattern", "phrases"),
    [
        ("A vase with a {0} rim, and its handles are {1}.", ["pink rim", "blue handles"]),
        ("The vase has a {0} rim and {1} handles, but no {0} base.", ["pink rim", "blue handles"]),
        ("Un jarrón con el borde {0} y la base {1}.", ["borde pink", "base blue"]),
    ],
)
def test_phrases_are_found_without_a_list_of_nouns_or_colours(pattern, phrases):
    colours = ["pink", "blue", "green", "black"]
    images = [[tokens_of(pattern.format(first, second))] for first in colours for second in colours]
    grammar = Grammar.of(images)
    statements = grammar.statements(tokens_of(pattern.format("pink", "blue")))
    described = [statement for statement in statements if statement.modifiers]
    assert [grammar.phrase(one.description, noun) for one in described for noun in one.nouns] == phrases


def test_a_part_is_named_as_most_captions_name_it():
    captions = ["this bird has black rectrices and a red wing"] * 5 + ["this bird has a red rectrice and black wings"]
    images = [[tokens_of(caption)] for caption in captions]
    assert {"rectrices", "wing"} <= set(Phrases.fit(images).usual_nouns(images))


@pytest.mark.parametrize("outputs", [1, 3])
def test_ridge_gives_affine_weights_and_held_out_predictions_on_the_targets_scale(outputs):
    torch.manual_seed(0)
    inputs = torch.randn(50, 4) + 2
    targets = inputs @ torch.randn(4, outputs) + 7
    weights, held_out = ridge(inputs, targets)
    torch.testing.assert_close(affine(inputs, weights), targets, atol=0.01, rtol=0)
    torch.testing.assert_close(held_out, targets, atol=0.01, rtol=0)


@pytest.mark.filterwarnings("error")
def test_principal_axes_take_few_rows_and_constant_inputs():
    torch.manual_seed(0)
    inputs = torch.randn(5, 20) + 100
    projected = affine(inputs, principal_axes(inputs, count=8))
    assert projected.var(0, correction=0).sum() == pytest.approx(1, abs=1e-3)
    constant = torch.zeros(5, 20)
    assert not affine(constant, principal_axes(constant, count=8, whitening=0.5)).any()
