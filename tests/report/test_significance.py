"""The tests against a baseline, and their correction."""

import numpy as np
import pytest
from scipy import stats

import dgcli as package
from dgcli.report.statistics import holm, paired_difference
from tests.support.cli import dgcli
from tests.support.written_runs import dataset, write_row, write_run

BASE = np.array([0.5, 0.6, 0.7])


def write_method(gains, algorithm, **options):
    write_row([[value, None, None, None] for value in BASE + np.array(gains) / 100], algorithm=algorithm, **options)


def gaps(*flags, key="versus_baseline"):
    return {row["label"]: row[key] for row in dgcli("report", "--json", *flags).json["rows"] if row[key]}


def scores(values):
    return {"target": {(trial, 0): value for trial, value in enumerate(values)}}


@pytest.mark.parametrize("methods", [2, 20])
def test_noise_is_called_a_difference_in_at_most_one_table_of_twenty(methods):
    """Accuracies on 50 images, so that ties occur. tests/benchmarks/false_alarms.py does this with trained models."""
    tables = 2.0 * np.random.default_rng(0).binomial(50, 0.8, (4000 // methods, methods, 3))
    tests = [[paired_difference(scores(row), scores(erm)) for row in rows] for erm, *rows in tables.tolist()]
    alarms = [any(gap.verdict in ("better", "worse") for gap in holm(table)) for table in tests]
    assert np.mean(alarms) <= 0.05
    uncorrected = [any(gap.p < 0.05 for gap in table) for table in tests]
    assert np.mean(uncorrected) > 0.015 * methods


def test_holm_steps_down_within_each_dataset_and_skips_rows_that_were_not_tested():
    gains = {"a": [5, 5.1, 5.3], "b": [3, 4, 5], "c": [3, 4.1, 5.2], "d": [-1, 1, 2]}
    write_method(0, "erm")
    for name, gain in gains.items():
        write_method(gain, name)
    write_run(0.99, algorithm="once", target="art_painting")
    for name, gain in (("erm", 0), ("alone", gains["b"])):
        write_method(gain, name, data=dataset("vlcs"))
    a, b, c, d = (stats.ttest_1samp(gain, 0).pvalue for gain in gains.values())
    assert a < b < c < 0.05 < d
    found = gaps()
    expected = {"A": 4 * a, "B": 3 * b, "C": 3 * b, "D": d, "ONCE": None, "ALONE": b}
    assert {label: gap["p_adjusted"] for label, gap in found.items()} == pytest.approx(expected)
    assert [label for label, gap in found.items() if gap["verdict"] == "better"] == ["A", "ALONE"]
    assert found["C"]["p"] == pytest.approx(c)
    assert "Holm's correction for 4 comparisons" in dgcli("report").out


@pytest.mark.parametrize(
    ("gain", "trials", "p", "verdict"),
    [(0, 3, 1, "no clear difference"), (0.1, 3, 0.25, "no clear difference"), (-0.1, 6, 1 / 32, "worse")],
)
def test_differences_without_spread_get_the_sign_test(gain, trials, p, verdict):
    erm = [100 * trial / 7 for trial in range(trials)]
    gap = paired_difference(scores([value + gain for value in erm]), scores(erm))
    assert (gap.p, gap.verdict) == (p, verdict)


def test_a_method_is_the_baseline_of_the_rows_trained_like_it_and_of_its_ablations():
    write_method(0, "erm")
    write_method([1, 2, 3], "mine", overrides={"weight": 3}, record={"code": {"mine": "abc"}})
    write_method([4, 4, 7], "mine", overrides={"weight": 3, "centre": "zero"}, record={"code": {"mine": "abc"}})
    write_method(9, "irm", overrides={"lr": 0.1})
    found = {label: gap["mean"] for label, gap in gaps("--baseline", "Mine").items()}
    assert found == pytest.approx({"ERM": -2, "MINE (centre=zero, weight=3)": 3})
    assert gaps("--baseline", "mine", key="versus_erm") == gaps()
    printed = package.render_report(package.build_report("runs", baseline="mine"))
    assert "difference from MINE" in printed
    assert "No MINE row shares the settings of: IRM (lr=0.1)." in printed
    assert ",minus_baseline," in dgcli("report", "--baseline", "mine", "--format", "csv").out


def test_a_label_names_one_row_and_a_wrong_or_ambiguous_name_is_refused():
    write_method(0, "erm")
    for gain, weight in ((1, 1), (3, 2)):
        write_method(gain, "sd", overrides={"sd_reg": weight})
    assert "'SD (sd_reg=1)', 'SD (sd_reg=2)'" in dgcli("report", "--baseline", "sd", status=2).err
    assert "Did you mean 'erm'" in dgcli("report", "--baseline", "ermm", status=2).err
    found = {label: gap["mean"] for label, gap in gaps("--baseline", "SD (sd_reg=2)").items()}
    assert found == pytest.approx({"ERM": -3, "SD (sd_reg=1)": -2})


def test_erm_plus_plus_is_shown_by_its_papers_name():
    write_run(algorithm="erm++", record={"algorithm_label": "ERMPlusPlus"})
    assert dgcli("report").out.splitlines()[3].startswith("ERM++ ")


def test_a_flag_that_is_erms_default_but_not_a_methods_leaves_erm_as_its_baseline():
    write_method(0, "erm", hparams={"batch_size": 32})
    write_method([1, 2, 3], "arm", hparams={"batch_size": 32}, overrides={"batch_size": 32})
    write_method(9, "irm", hparams={"batch_size": 16}, overrides={"batch_size": 16})
    assert [label.partition(" ")[0] for label in gaps()] == ["ARM"]


def test_a_method_with_its_own_backbone_is_tested_against_its_presets_erm():
    siglip = "hf:google/siglip2-base-patch16-224"
    own = {"backbone": siglip, "model_search": False, "frozen": True, "head_init": "class-names", "steps": 1}
    write_method(0, "erm", preset="auto", settings={"backbone": "auto", "model_search": True, "frozen": None})
    write_method([1, 2, 3], "zero-shot", preset="auto", settings=own)
    write_method(9, "zero-shot", preset="auto", settings=own, overrides={"image_size": 112})
    ((label, gap),) = gaps().items()
    assert label == f"ZERO-SHOT (backbone={siglip})"
    assert gap["mean"] == pytest.approx(2)


def test_the_suggested_erm_run_has_the_settings_that_the_method_chose_and_is_then_its_baseline():
    write_method(0, "erm")
    write_method([4, 5, 6], "arm-bn", settings={"freeze_bn": False})
    assert "--set freeze_bn=false" in str(dgcli("report", "--json").json["answers"]).lower()
    write_method(1, "erm", overrides={"freeze_bn": False})
    assert gaps()["ARM-BN (freeze_bn=false)"]["mean"] == pytest.approx(4)
