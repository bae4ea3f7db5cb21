import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from dgcli.core.extras import EXTRAS
from tests.support.cli import dgcli
from tests.support.needs import ROOT
from tests.support.toy import toy_folder


@pytest.fixture
def with_pip(monkeypatch):
    """An environment that uv made has no pip."""
    Path("site/pip").mkdir(parents=True)
    Path("site/pip/__init__.py").touch()
    monkeypatch.syspath_prepend("site")


def test_the_extras_are_those_that_the_package_declares():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    del declared["dev"]
    assert {extra: tuple(Requirement(line).name for line in lines) for extra, lines in declared.items()} == EXTRAS


@pytest.mark.parametrize(
    ("words", "absent", "installer"),
    [
        (["export"], ["onnx", "onnxscript"], [sys.executable, "-m", "pip", "install"]),
        (["train", "--log", "tensorboard"], ["tensorboard"], [sys.executable, "-m", "pip", "install"]),
        (["train", "--log", "wandb"], ["wandb"], ["uv", "pip", "install", "-p", sys.executable]),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(words, absent, installer, with_pip, monkeypatch):
    hidden = [*absent, "pip"] if "uv" in installer else absent
    for name in hidden:
        monkeypatch.setitem(sys.modules, name, None)
    message = dgcli(*words, status=2).err
    assert f"needs the extra '{words[-1]}'" in message
    assert shlex.split(message.partition("Install it with:")[2]) == installer + absent


@pytest.mark.parametrize(
    ("extra", "file", "content"),
    [("heic", "photos/dark/red/phone.heic", b"\0\0\0\x18ftypheic" + bytes(40)), ("parquet", "labels.parquet", b"PAR1")],
)
def test_a_file_whose_reader_is_missing_gives_the_command_too(extra, file, content, with_pip, monkeypatch):
    toy_folder(Path("photos"), per_class=1, domains=2)
    monkeypatch.setitem(sys.modules, *EXTRAS[extra], None)
    dgcli("prepare", "folder", "--from", "photos")
    Path(file).write_bytes(content)
    message = dgcli("prepare", "folder", "--from", file if extra == "parquet" else "photos", status=2).err
    assert shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]]) in message
