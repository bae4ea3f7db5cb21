"""`--recall`: the threshold finds the share that was asked for, on new images."""

from types import SimpleNamespace

import pytest
import torch

from dgcli.cli.options import parse_recall
from dgcli.core.errors import UserError
from dgcli.inference.operating_point import at_recall
from dgcli.models.confidence import Thresholds

CLASSES = ["ok", "crack", "dust"]


def overlapping(count, seed):
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return SimpleNamespace(labels=labels, logits=torch.eye(3)[labels] + noise)


@pytest.mark.parametrize("wanted", [0.3, 0.95])
def test_new_images_are_found_at_that_rate_even_from_few_validation_images(wanted):
    new = overlapping(3000, seed=1000)
    recalls = []
    for seed in range(200):
        thresholds, point = at_recall(Thresholds(), overlapping(57, seed), CLASSES, {"Crack": wanted})
        assert point["recall"] >= wanted
        recalls.append((thresholds.decide(new.logits).argmax(1)[new.labels == 1] == 1).float().mean())
    assert torch.stack(recalls).mean().item() == pytest.approx(wanted, abs=0.025)


def test_it_costs_precision_and_the_confidence_is_that_of_the_answer_given():
    thresholds, point = at_recall(Thresholds(), overlapping(900, 0), CLASSES, {"crack": 0.95})
    assert point["precision"] < point["precision_before"]
    logits = torch.tensor([[1.0, 0.5, 0]])
    assert thresholds.decide(logits).argmax() == 1
    assert thresholds.judge(logits)[0] == logits.softmax(1)[0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crack=0.99", "at least 99 validation images of crack, and there are 19"),
        ("crack=95", "between 0 and 1"),
        ("crack=nan", "between 0 and 1"),
        ("crak=0.9", "Did you mean 'crack'"),
        ("0.9", "CLASS=SHARE"),
    ],
)
def test_what_cannot_be_met_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        at_recall(Thresholds(), overlapping(57, 0), CLASSES, parse_recall(text))


@pytest.mark.parametrize("text", ["a=b=0.95", " a=b = 95% ", "a=b=0,95"])
def test_the_share_is_read_as_people_type_it(text):
    assert parse_recall(text) == {"a=b": 0.95}
