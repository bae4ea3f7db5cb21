"""Every message that docs/install.md quotes is one that dgcli gives."""

import re
import shutil
import sys
from collections import namedtuple
from functools import cache
from pathlib import Path

import pytest

from dgcli import UserError, open_run
from tests.support.cli import dgcli
from tests.support.needs import ROOT, without_java
from tests.support.server import Server
from tests.support.toy import toy_dataset, toy_folder
from tests.support.written_runs import write_run

QUOTED = re.findall(r"^> (.*)", (ROOT / "docs/install.md").read_text(encoding="utf-8"), re.MULTILINE)
PROVOKED = {}


def gives(quoted):
    def register(provoke):
        PROVOKED[quoted] = provoke
        return provoke

    return register


def refused(*arguments):
    return dgcli(*arguments, status=2).err


def planned(*flags):
    """A dry run checks a method's needs as `train` does, without the seconds that importing torch takes."""
    toy_dataset(per_class=1)
    return refused("sweep", *flags, "--device", "cpu", "--dry-run")


@gives("... needs the extra 'export'. Install it with: ...")
def no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    return refused("export")


@gives("Java was not found. METEOR is left out")
def no_java(monkeypatch):
    without_java(monkeypatch)
    Path("sentences.txt").write_text("a red bird\na blue bird\n", encoding="utf-8")
    return dgcli("score", "sentences.txt", "sentences.txt").err


@gives("Cannot tell classes from domains in ...")
def mixed_layout(_):
    toy_folder(Path("photos"), per_class=1, domains=2).joinpath("dark/red").rename("photos/red")
    return refused("prepare", "folder", "--from", "photos")


@gives("Found no columns called path and label in ...")
def other_columns(_):
    Path("table.csv").write_text("a,b,c\nx,y,z\n", encoding="utf-8")
    return refused("prepare", "folder", "--from", "table.csv")


@gives("... cannot be read: ... Replace or remove them, or add --skip-bad to continue without them.")
def damaged_image(_):
    toy_folder(Path("photos"), per_class=1).joinpath("dark/red/00.png").write_bytes(b"no image")
    return refused("prepare", "folder", "--from", "photos")


@gives("Could not download ...")
def dead_link(_):
    with Server() as server:
        return refused("prepare", "vlcs", "--url", f"{server.url}/VLCS.tar.gz")


@gives("... will not fit on the disk: it needs at least ...")
def full_disk(monkeypatch):
    shutil.make_archive("photos", "zip", toy_folder(Path("photos"), per_class=1))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(0))
    return refused("prepare", "folder", "--from", "photos.zip")


@gives("No dataset has been prepared in ...")
def no_dataset(_):
    return refused("sweep", "--device", "cpu")


@gives("... has changed since ... was prepared: ...")
def removed_image(_):
    toy_dataset(per_class=2).image_path(0).unlink()
    return refused("sweep", "--device", "cpu")


@gives("... compares sources, so it needs at least two.")
def one_source(_):
    return planned("--algo", "coral", "--single-source")


@gives("... which frozen features do not have. Add --no-frozen.")
def pixels_of_frozen_features(_):
    return planned("--algo", "mixup", "--frozen")


@gives("... learns from text, and ... has none.")
def no_captions(_):
    return planned("--algo", "gvrt")


@gives("... is in use by another process.")
def locked_run(_):
    run = write_run()
    with run.claimed(), pytest.raises(UserError) as error, run.claimed():
        pass
    return str(error.value)


@gives("There is no finished run under ...")
def no_run(_):
    with pytest.raises(UserError) as error:
        open_run()
    return str(error.value)


@gives("It did not record the target's accuracy, which the ... rule needs.")
def oracle_without_tracking(_):
    write_run()
    return dgcli("report", "--selection", "oracle", "--json").json["problems"][0]["message"]


@gives("This would replace ..., but dgcli did not write it.")
def file_in_the_way(_):
    Path("notes.md").write_text("Mine.\n", encoding="utf-8")
    return refused("report", "--out", "notes.md")


@cache
def source():
    """The product's code, with the string literals that continue on the next line joined."""
    files = (file for package in ("dgcli", "builders") for file in (ROOT / package).rglob("*.py"))
    return [re.sub(r'"\n\s*f?"', "", file.read_text(encoding="utf-8")) for file in files]


def pieces(quoted):
    return [re.escape(piece.strip()) for piece in quoted.split("...") if piece.strip()]


def test_each_provoked_message_is_on_the_page():
    assert PROVOKED.keys() <= set(QUOTED)


@pytest.mark.parametrize("quoted", PROVOKED)
def test_the_message_is_given(quoted, monkeypatch):
    assert re.search(".*".join(pieces(quoted)), " ".join(PROVOKED[quoted](monkeypatch).split()))


@pytest.mark.parametrize("quoted", [quoted for quoted in QUOTED if quoted not in PROVOKED])
def test_a_message_that_is_slow_to_provoke_is_in_the_source(quoted):
    """One file has all of its sentences, which the code may put together from several strings."""
    patterns = [".*".join(pieces(sentence)) for sentence in re.split(r"(?<=[a-z])\.(?: |$)", quoted)]
    assert any(all(re.search(pattern, text) for pattern in patterns) for text in source())
