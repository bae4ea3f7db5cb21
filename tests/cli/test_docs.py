"""What the manual tells people to type does work."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

import dgcli as package
from dgcli import open_run
from dgcli.sweep.local import Local
from tests.support.cli import dgcli, dgcli_process
from tests.support.needs import ROOT
from tests.support.plugins import install_package
from tests.support.small_models import use_small_candidates
from tests.support.sweeps import Inline
from tests.support.toy import FROZEN, toy_dataset, toy_folder

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
ADDING_A_METHOD = "methods.md#Adding a method"


def page(name):
    """A page of the manual, or with `page#Heading` its last section."""
    file, _, heading = name.partition("#")
    text = (ROOT / "docs" / file).read_text(encoding="utf-8")
    return text[text.index(f"\n## {heading}\n") :] if heading else text


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def commands(name):
    return [shlex.split(line)[1:] for block in blocks(name, "sh") for line in block.splitlines()]


@pytest.mark.slow
def test_the_tutorial_leads_to_a_file_that_answers_without_dgcli_or_torch(monkeypatch):
    """As typed, but for fewer steps and a small backbone."""
    use_small_candidates(monkeypatch)
    monkeypatch.setattr(Local, "execute", lambda _, *arguments, **options: Inline().execute(*arguments, **options))
    toy_folder(Path("photos"), per_class=4, domains=2).joinpath("dim").rename("photos/river")
    toy_folder(Path("this-week"), per_class=4, domains=1, seed=1)
    smaller = ("--steps", 40, "--image-size", 32)
    printed = "".join(dgcli(*c, *smaller * (c[0] in ("train", "sweep"))).out for c in commands("tutorial.md"))
    assert all(words in printed for words in ("Doubtful labels", "Test accuracy on river", "on a new source"))
    assert "RIDG" in Path("report.html").read_text(encoding="utf-8")

    Path("bare").mkdir()
    for pattern in ("numpy", "numpy.libs", "PIL", "pillow.libs", "onnxruntime"):
        for folder in Path(sysconfig.get_path("platlib")).glob(pattern):
            Path("bare", folder.name).symlink_to(folder)
    shutil.copy("photos/river/red/00.png", "animal.jpg")
    script = [sys.executable, "-S", "-P", "-c", blocks("tutorial.md", "python")[0]]
    served = subprocess.run(script, env=os.environ | {"PYTHONPATH": "bare"}, capture_output=True, encoding="utf-8")
    assert served.stdout.split()[:1] == ["red"], served.stderr


@pytest.mark.slow
def test_a_method_from_another_package():
    source = blocks(ADDING_A_METHOD, "python")[0]
    (project,) = blocks(ADDING_A_METHOD, "toml")
    ((group, entries),) = tomllib.loads(project)["project"]["entry-points"].items()
    environment = install_package("spread", source, entries | {"broken": "missing:Method"}, group)
    toy_dataset()
    Path("spread.py").write_text(source, encoding="utf-8")
    show, train = commands(ADDING_A_METHOD)
    assert "spread_weight" in dgcli(*show).out
    assert dgcli(*train, *FROZEN, "--steps", 2, "--json").json["algorithm"] == "spread+swad"
    Path("spread.py").unlink()
    show, train = ([word.replace("./spread.py", "spread") for word in words] for words in (show, train))
    shown = dgcli_process(*show, env=environment)
    assert "spread_weight" in shown.out
    assert "missing:Method was not loaded" in shown.err
    assert dgcli_process(*train, *FROZEN, "--steps", 150, "--json", env=environment).json["test_accuracy"] > 0.7
    assert open_run(None).log()[-1]["losses"]["spread.penalty"] > 0
    assert dgcli("predict", open_run(None).path, "toy-images/mid/red/00.png", "--json").json[0]["label"] == "red"


def test_the_python_example_runs_and_every_public_name_is_documented(capsys):
    toy_folder(Path("photos"), per_class=3)
    exec(blocks("python.md", "python")[0], {})
    assert "RIDG" in capsys.readouterr().out
    for name in package.__all__:
        assert callable(getattr(package, name))
        assert f"`{name}" in page("python.md")


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", file.read_text(encoding="utf-8")):
        linked = file.parent / target if target else file
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
