import os
import subprocess
import sys
from pathlib import Path

import pytest

from dgcli.algorithms import registry
from dgcli.config import presets
from dgcli.config.names import SettingNames
from dgcli.config.request import Request
from dgcli.config.resolve import default_preset
from dgcli.core.files import locked
from tests.support.cli import command_line, dgcli, dgcli_process
from tests.support.learners import listed_dataset, resolve_for_gpu
from tests.support.toy import FROZEN, toy_dataset, toy_folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["--help"], ["list"], ["list", "ridg"], ["list", "sweeps"], ["report"], ["cache"]]
)
def test_light_commands_do_not_import_torch(arguments):
    toy_dataset(per_class=2)
    dgcli("train", *FROZEN, "--steps", 1)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dgcli", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert "torch" not in imported


def test_version_and_shell_completion():
    assert dgcli("--version").out.startswith("dgcli 0.")
    asking = {**os.environ, "_DGCLI_COMPLETE": "complete_bash", "COMP_WORDS": "dgcli tr", "COMP_CWORD": "1"}
    assert dgcli_process(env=asking).out.split() == ["train"]
    assert "--install-completion" in dgcli("--help").out


@pytest.mark.parametrize(
    ("command", "remedy"),
    [("train", "dgcli prepare"), ("explain", "dgcli train"), ("evaluate", "dgcli train"), ("report", "dgcli train")],
)
def test_in_an_empty_folder_each_command_names_the_one_to_run_first(command, remedy):
    assert remedy in dgcli(command, status=2).err


@pytest.mark.slow
def test_names_outside_ascii_work_in_an_ascii_locale_without_a_terminal():
    for domain in toy_folder(Path("images"), per_class=2).iterdir():
        (domain / "red").rename(domain / "červená")
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    dgcli_process("prepare", "folder", "--from", "images", env=plain)
    dgcli_process("train", *FROZEN, "--steps", 1, env=plain)
    assert "červená" in dgcli("evaluate").out


def test_list_shows_datasets_and_runs_even_damaged_ones():
    toy_dataset(per_class=2)
    for name in ("good", "bad"):
        dgcli("train", *FROZEN, "--steps", 1, "--out", f"runs/{name}")
    Path("runs/bad/result.json").write_text("{", encoding="utf-8")
    listed = dgcli("list", "--json").json
    assert [row["name"] for row in listed["datasets"] if row["prepared"]] == ["toy"]
    assert [row["status"] for row in listed["runs"]] == ["damaged", "done"]
    assert "10^U(-2, -1)" in dgcli("list", "RIDG").out
    assert "holdout_fraction" in dgcli("list", "settings").out


def test_caches_are_listed_and_cleared_and_runs_survive_it():
    toy_dataset(per_class=2)
    dgcli("train", *FROZEN, "--steps", 1)

    def used(*flags):
        return {row["name"] for row in dgcli("cache", *flags, "--json").json if row["bytes"]}

    assert used() == {"backbones", "features", "checks", "copies", "thumbnails"}
    with locked(next(Path("cache/features").glob("*.lock")), "", wait=False):
        assert used("--clear", "all") == {"features"}
    assert used("--clear", "features") == set()
    assert dgcli("evaluate", "--json").json["domains"]["mid"]["n"] == 5


def test_doctor_gives_the_fix_for_each_problem(monkeypatch):
    Path("a-file").touch()
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("DGCLI_RUNS", "a-file")
    findings = {row["subject"]: row for row in dgcli("doctor", "--json").json}
    assert "Java" in findings["java"]["mend"]
    assert "DGCLI_RUNS" in findings["runs"]["mend"]
    assert "cores" in findings["device"]["state"]


@pytest.mark.slow
def test_cuda_visible_devices_is_respected():
    toy_dataset(per_class=2)
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command_line("train", "--device", "cuda"), env=hidden, capture_output=True, text=True)
    assert done.returncode == 2
    assert "CUDA_VISIBLE_DEVICES" in done.stderr


def sections(section, methods=()):
    """Yields a preset's section and all those nested in it, each with the methods that it applies to."""
    yield section, methods
    for key in ("when-frozen", "when-fine-tuning", "wilds"):
        if key in section:
            yield from sections(section[key], methods)
    for inner in section.get("datasets", {}).values():
        yield from sections(inner, methods)
    for name, inner in section.get("algorithms", {}).items():
        yield from sections(inner, registry.parse(name))


@pytest.mark.parametrize("name", presets.presets())
def test_every_value_in_a_preset_is_a_valid_setting(name):
    for section, methods in sections(presets.presets()[name]):
        fields = SettingNames(methods).fields
        for key, value in presets.values_of(section).items():
            assert fields[key].parse(value) == (None if (key, value) == ("frozen", "none") else value)
        assert set(presets.searches_of(section)) <= set(fields)


def test_default_presets_and_the_papers_released_forms():
    kinds = ("pacs", "cub-dg", "fmow", "folder")
    assert [default_preset(kind, gpu=True) for kind in kinds] == ["domainbed", "gvrt-paper", "wilds", "auto"]
    assert {default_preset(kind, gpu=False) for kind in kinds} == {"auto"}
    dataset = listed_dataset([[0, 1]] * 4, captions=[["a"]] * 8)

    def hparams(algo, preset):
        return resolve_for_gpu(Request(algo, preset=preset), dataset).hparams

    for algo in ("mtl", "arm", "selfreg"):
        for preset, as_released in (("domainbed", True), ("ridg-paper", True), ("best", False)):
            assert hparams(algo, preset)["as_released"] == as_released
    for preset, algo in (("best", "ridg+erm++"), ("laptop", "erm")):
        assert resolve_for_gpu(Request(preset=preset), dataset).algorithm == algo
    exact = {"lambda_align": 1, "lambda_expl": 1, "reward_weight": 1, "reward_start": 0, "reward_baseline": False}
    assert hparams("gvrt", "gvrt-paper").items() >= {**exact, "lr": 5e-5, "head_lr_factor": 10, "text_batch": 0}.items()
