import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from dgcli.inference.metrics import class_scores, split_scores
from tests.support.learners import listed_dataset


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), min_size=1, max_size=40))
def test_scores_agree_with_scikit_learn(pairs):
    labels, predicted = np.array(pairs).T
    ours = class_scores(labels, predicted, list(map(str, range(100))))
    with warnings.catch_warnings(action="ignore"):
        assert ours["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
        assert ours["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
        assert ours["macro_f1"] == pytest.approx(
            metrics.f1_score(labels, predicted, labels=np.unique(labels), average="macro")
        )
    matrix = metrics.confusion_matrix(labels, predicted, labels=range(8))
    assert ours["confusion"] == [[true, chosen, matrix[true, chosen]] for true, chosen in np.argwhere(matrix).tolist()]


def test_macro_f1_leaves_out_a_class_that_is_only_predicted():
    # Class 0: precision 1, recall 1/2. Class 1: precision 1, recall 1.
    assert class_scores(np.array([0, 0, 1]), np.array([0, 2, 1]), "abc")["macro_f1"] == pytest.approx((2 / 3 + 1) / 2)


def test_the_worst_region_leaves_out_other_and_regions_without_images():
    dataset = listed_dataset([[0] * 8])
    regions = ["Asia", "Asia", "Africa", "Africa", "Africa", "Africa", "Other", "Europe"]
    dataset = replace(dataset, samples=replace(dataset.samples, extra={"region": regions}))
    scores = split_scores(dataset, np.arange(7), np.zeros(7, int), np.array([0, 1, 0, 0, 0, 1, 1]), "ab")
    assert scores["accuracy_by_region"] == {"Africa": 0.75, "Asia": 0.5, "Other": 0}
    assert scores["worst_region_accuracy"] == 0.5
