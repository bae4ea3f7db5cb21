"""Plain warnings about a model whose accuracy hides that it is of little use."""

from collections.abc import Iterator

from dgcli.core.messages import first_few
from dgcli.runs.records import Scores

_LEAST_GAIN = 0.1
"""A balanced accuracy less than this above chance is little better than a constant answer."""
_LEAST_RECALL = 0.25
_FEWEST_IMAGES = 10
"""Fewer images of a class say too little about its recall."""


def find_weaknesses(where: str, scores: Scores, classes: list[str]) -> Iterator[str]:
    """Yields a warning if the model is little better than the majority baseline, and one if it misses a class."""
    recall = scores["recall"]
    chance = 1 / len(recall)
    balanced = scores["balanced_accuracy"]
    if len(recall) > 1 and scores["n"] >= 2 * _FEWEST_IMAGES and balanced < chance + _LEAST_GAIN:
        yield (
            f"On {where}, the model is little better than the majority baseline. Its balanced accuracy is "
            f"{balanced:.1%} and its accuracy {scores['accuracy']:.1%}, where always answering the commonest class "
            f"gets {chance:.1%} and {scores['majority_baseline']:.1%}."
        )
    counts = dict.fromkeys(classes, 0)
    for label, _, count in scores["confusion"]:
        counts[classes[label]] += count
    missed = [
        f"{name} ({round(recall[name] * counts[name])} of {counts[name]} found)"
        for name in sorted(recall, key=recall.__getitem__)
        if recall[name] < _LEAST_RECALL and counts[name] >= _FEWEST_IMAGES
    ]
    if missed:
        yield f"On {where}, the model misses most images of {first_few(missed)}."
