"""Shortcuts and joint reasons, for models whose rule is known."""

import numpy as np
import pytest
import torch

from dgcli.explain import wording
from dgcli.explain.because import OcclusionTest, distinct_reasons, judge
from dgcli.explain.shortcuts import measure_reliance

SIDE = 48


class Rule(OcclusionTest):
    """Stands in for a model, with a margin that is a function of the pixels."""

    def __init__(self, margin):
        self.margin = margin

    def logits(self, pixels):
        margins = self.margin(pixels.float() - 128)
        return torch.stack([-margins, margins], 1) / 2


class Drawn:
    """Training images of two sources. `draw` paints the class, as -1 or 1, into an image."""

    def __init__(self, draw, rule):
        self.labels = np.arange(40) % 2
        self.domains = ["north"] * 20 + ["south"] * 20
        self.images = torch.randint(118, 138, (40, SIDE, SIDE, 3), generator=torch.Generator().manual_seed(0))
        for image, label, source in zip(self.images, self.labels, self.domains, strict=True):
            draw(image, 2 * int(label) - 1, source)
        self.logits = rule.logits(self.images)
        self.predicted = self.logits.argmax(1)

    def pixels(self, rows):
        return self.images[rows].byte()


def in_the_middle(image, sign, _):
    image[16:32, 16:32] += 60 * sign


def in_a_corner(image, sign, _):
    image[40:45, 2:7] += 100 * sign


def in_a_corner_of_one_source(image, sign, source):
    (in_a_corner if source == "south" else in_the_middle)(image, sign, source)


def in_the_border(image, sign, _):
    inside = image[2:-2, 2:-2].clone()
    image += 100 * sign
    image[2:-2, 2:-2] = inside


def in_the_background(image, sign, _):
    image += 50 * sign
    image[16:32, 16:32] = 128


@pytest.mark.parametrize(
    ("draw", "said"),
    [
        (in_the_middle, "No shortcut was found. The model reads the class mostly from the middle"),
        (in_a_corner, "from a small region at the bottom left."),
        (in_a_corner_of_one_source, "from a small region at the bottom left, in south only."),
        (in_the_border, "from the image's border."),
        (in_the_background, "from the background's colour."),
    ],
)
def test_the_summary_names_where_the_class_is_read(draw, said):
    rule = Rule(lambda pixels: pixels.mean((1, 2, 3)))
    assert said in measure_reliance(rule, Drawn(draw, rule))["summary"]


def test_a_model_that_guesses_from_noise_in_a_corner_has_no_shortcut():
    rule = Rule(lambda pixels: 100 * (pixels[:, :8, :8].mean((1, 2, 3)) + 0.5))
    assert measure_reliance(rule, Drawn(in_the_middle, rule)) is None


def test_a_mark_is_the_reason_where_any_flat_disc_looks_like_a_defect():
    image = torch.linspace(40, 220, SIDE)[None, :, None].repeat(SIDE, 1, 3).byte()
    image[8:11, 8:11] = 255
    points = torch.tensor([[0.2, 0.2], [0.85, 0.8], [0.85, 0.5], [0.15, 0.8], [0.85, 0.2], [0.15, 0.55]])

    def intactness(pixels):
        has_mark = pixels.amax((1, 2, 3)) > 120
        has_flat_patch = (pixels.abs() < 4).all(3).sum((1, 2)) > 3 * SIDE
        return 4.0 + 2 * has_mark - 3 * has_flat_patch

    occlusions = Rule(intactness)(image, points, 1, 0)
    assert [occlusion.decisive for occlusion in occlusions] == [True] + [False] * 5


def test_regions_that_stand_in_for_each_other_are_a_reason_together():
    image = torch.full((SIDE, SIDE, 3), 128, dtype=torch.uint8)
    image[8:11, 8:11] = image[37:40, 37:40] = 255
    points = torch.tensor([[0.2, 0.2], [0.8, 0.8], [0.5, 0.5], [0.2, 0.8], [0.8, 0.2], [0.5, 0.1]])
    rule = Rule(lambda pixels: pixels.amax((1, 2, 3)) / 30 + pixels.mean((1, 2, 3)) / 10)
    occlusions = rule(image, points, 1, 0)
    assert not any(occlusion.decisive for occlusion in occlusions)
    assert sorted(rule.together(image, occlusions, 1, 0).regions) == [0, 1]

    everywhere = Rule(lambda pixels: 4 + pixels.mean((1, 2, 3)))
    assert everywhere.together(image, everywhere(image, points, 1, 0), 1, 0) is None


def test_only_what_was_tested_follows_because_and_each_place_once():
    assert "because" not in wording.tested("cat", "dog", [], None, together=False)
    regions = [{"phrase": phrase, "x": 0.5, "y": 0.5} for phrase in ("red ear", None, None)]
    assert wording.tested("cat", "dog", regions, None, together=True) == (
        "This is a cat, not a dog, because of the red ear and the regions at the centre together."
    )
    two_claims_at_one_place = torch.tensor([[0.1, 0.1], [0.12, 0.1], *[[0.5, 0.5]] * 4])
    assert distinct_reasons(judge(two_claims_at_one_place, 4.0, torch.tensor([2.0, 3, 0, 0, 0, 0])), claims=2) == [1]
