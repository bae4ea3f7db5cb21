"""A report answers first, in the metric and with the rows that were asked for."""

import shlex
from pathlib import Path

import pytest

from dgcli import build_report, render_report
from tests.support.browser import opened
from tests.support.cli import dgcli
from tests.support.written_runs import PACS, log_line, write_row, write_run

ERM = [[0.70, 0.60, 0.90, 0.50], [0.72, 0.60, 0.90, 0.50], [0.71, 0.61, 0.91, 0.51]]
LOG = [log_line(0, 0.2), log_line(300, 0.9), log_line(600, 0.8)]


def shifted(gaps):
    return [[value + gap for value in line] for line, gap in zip(ERM, gaps, strict=True)]


def write_methods():
    write_row(ERM, log=LOG)
    write_row(shifted([0.05, 0.051, 0.052]), algorithm="ridg", log=LOG)
    write_row(shifted([0.03, -0.02, 0.0]), algorithm="coral", log=LOG)


def answer(*flags):
    (text,) = dgcli("report", "--json", *flags).json["answers"]
    return text


def test_the_answer_names_the_best_and_whether_it_clearly_beats_erm():
    write_methods()
    assert answer().startswith("RIDG has the best result on pacs: 73.1 ± 0.3% accuracy")
    assert "It clearly beats ERM (+5.1 points, 95% interval +4.9 to +5.3, 3 trials)" in answer()
    assert "It does not clearly beat ERM" in answer("--row", "erm,coral")
    assert "It clearly beats" in answer("--row", "ridg")  # against a row that is not shown


def test_a_row_that_saw_the_target_or_lacks_a_hard_one_is_not_called_best():
    write_row(ERM)
    write_row(shifted([0.09] * 3), algorithm="dann", hparams={"unlabelled_target": True}, record={"saw_target": True})
    write_row([[None, None, 0.99, None]], algorithm="coral")
    assert answer().startswith("ERM on pacs has")


def test_one_run_says_that_erm_is_missing_and_how_to_add_it():
    write_run(algorithm="ridg", target="photo")
    said, _, command = answer().partition("Add one with: ")
    assert "no ERM run" in said
    assert shlex.split(command)[:10] == shlex.split(
        "dgcli train --algo erm --dataset pacs --preset ridg-paper --target photo"
    )


def test_a_metric_changes_cells_tests_and_the_worst_domain():
    for algorithm, plain, balanced in (("erm", 0.9, 0.5), ("ridg", 0.8, 0.7)):
        scores = [{"accuracy": plain, "balanced_accuracy": balanced + gap} for gap in (0.1, -0.1, 0, 0)]
        for target, of_target in zip(PACS["domains"], scores, strict=True):
            write_run({target: of_target}, target=target, algorithm=algorithm)
    _, ridg = dgcli("report", "--metric", "Balanced Accuracy", "--json").json["rows"]
    assert (ridg["average"], ridg["worst"], ridg["versus_erm"]["mean"]) == pytest.approx((70, 60, 20))
    assert (ridg["metric"], ridg["published"]) == ("balanced_accuracy", [])
    assert "Average  Worst" in dgcli("report", "--metric", "macro-f1").out
    assert answer().startswith("ERM")
    assert "two classes" in dgcli("report", "--metric", "auroc", status=2).err


def test_runs_that_were_selected_by_balanced_accuracy_are_ranked_by_it():
    for algorithm, plain, balanced in (("erm", 0.9, 0.5), ("ridg", 0.8, 0.7)):
        scores = {"sketch": {"accuracy": plain, "balanced_accuracy": balanced}}
        scores["sketch"] |= {"majority_baseline": 0.2, "recall": {}}
        result = {"selection_metric": "balanced_accuracy", "test_balanced_accuracy": balanced, "majority_baseline": 0.2}
        write_run(scores, algorithm=algorithm, result=result)
    assert answer().startswith("RIDG has the best result on pacs: 70.0% balanced accuracy on sketch")


def test_rows_are_chosen_named_and_ordered_for_a_captioned_table():
    write_methods()
    write_row(ERM, overrides={"lr": 0.1})
    report = build_report(rows=["ridg=Ours, a=b", "ERM (lr=0.1)=Fast", "ERM"])
    assert [row.label for row in report.rows] == ["Ours, a=b", "Fast", "ERM"]
    latex = render_report(report, "booktabs", caption="100% new", label="tab:main")
    assert r"\caption{100\% new." in latex
    assert [line for line in latex.splitlines() if "label{" in line] == [r"\label{tab:main}", r"\label{tab:main-2}"]
    assert "Did you mean" in dgcli("report", "--row", "rigd", status=2).err
    assert "only letters" in dgcli("report", "--label", "a}b", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height"), [(1280, 800), (390, 740)])
def test_the_first_screen_has_the_verdict_and_a_cell_leads_to_its_runs(width, height):
    write_methods()
    dgcli("report", "--out", "report.html")
    with opened(Path("report.html"), width, height) as visit:
        page = visit.page
        for selector in (".answer h2", ".ranking .tag.good"):
            box = page.locator(selector).bounding_box()
            assert box["x"] + box["width"] <= width
            assert box["y"] + box["height"] <= height
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.locator("article.accuracy button", has_text="CSV").click()
        assert page.evaluate("navigator.clipboard.readText()").startswith("Algorithm,Preset,art_painting")
        page.locator("table.accuracy a").first.click()
        runs = page.locator(".runs:visible")
        assert runs.locator("h3").inner_text() == "ERM on art_painting"
        assert runs.locator("polyline").count() == 3
        assert "lr=5e-05" in runs.inner_text()
        assert not visit.errors


@pytest.mark.slow
def test_the_plot_of_gains_pairs_each_trial_with_erms():
    write_methods()
    dgcli("report", "--row", "erm,ridg", "--plots", "figures")
    *_, average = Path("figures/pacs-gains.csv").read_text(encoding="utf-8").splitlines()
    label, target, *numbers = average.split(",")
    assert (label, target) == ("RIDG", "(average)")
    assert list(map(float, numbers)) == pytest.approx([5.1, 0.047, 3], abs=0.001)
