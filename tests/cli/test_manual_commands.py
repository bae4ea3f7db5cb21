"""Every `dgcli` command in the manual is parsed. Those set apart as examples also run, at toy size."""

import json
import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import openpyxl
import pytest
import typer

from dgcli.cli.main import app
from dgcli.sweep.local import Local
from tests.support import birds
from tests.support.cli import dgcli
from tests.support.miniatures import miniature
from tests.support.needs import ROOT, without_java
from tests.support.sweeps import Inline
from tests.support.toy import COLOURS, toy_folder
from tests.support.written_runs import domainbed_record, write_domainbed, write_run

PAGES = {file.name: file.read_text(encoding="utf-8") for file in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}

ONLY_PARSED = {
    r"prepare cub-dg(?! --release)": "it runs the style networks; tests/builders/test_cub.py does, on a miniature",
    r"prepare .*--url": "it downloads; tests/builders/test_domainbed.py does, from a local server",
    r"predict .*--recall": "it needs 19 validation images of the class; tests/inference has them",
    r"export .*--small": "it downloads a network; tests/inference/test_small_export.py has a stand-in",
}
RUN_AS_TYPED_IN_TEST_DOCS = ("tutorial.md",)
# The pages whose examples take the dataset prepared last to have captions.
ON_BIRDS = ("README.md", "explanations.md", "sweeps.md")
TINY = ["--backbone", "tiny-cnn", "--image-size", "16", "--steps", "2"]
MOST_JOBS = 24
"""A larger sweep is only planned, with --dry-run, which checks every job's settings."""


def examples(text):
    lines = re.findall(r"^ *(dgcli .*)", text.replace("\\\n", " "), re.MULTILINE)
    blocks = "".join(re.findall(r"```.*?```|^    [^\n]*", text, re.DOTALL | re.MULTILINE))
    return [shlex.split(line, comments=True)[1:] for line in lines if line.split("  ")[0].strip() in blocks]


def mentions(text):
    found = (shlex.split(line)[1:] for line in re.findall(r"`(dgcli [a-z][^`]*)`", text))
    return [words for words in found if len(words) > 1]


@pytest.mark.parametrize("page", PAGES)
def test_every_command_is_parsed(page):
    root = typer.main.get_command(app)
    for name, *words in examples(PAGES[page]) + mentions(PAGES[page]):
        command = root.commands[name]
        _, surplus, _ = command.make_parser(typer.Context(command)).parse_args(words)
        assert surplus == [], (name, words)


def test_examples_are_found_in_both_kinds_of_block():
    text = "dgcli is a tool.\n\n    dgcli list  # all\n\n```sh\ndgcli train \\\n    --steps 1\n```\n"
    assert examples(text) == [["list"], ["train", "--steps", "1"]]


def write_the_readers_files():
    """What the examples suppose that the reader has."""
    photos = toy_folder(Path("photos"), per_class=3, domains=3)
    images = sorted(photos.rglob("*.png"))
    shutil.make_archive("photos", "zip", photos)
    shutil.copy(images[0], "bird.jpg")
    write("captions.csv", "path,caption", *(f"{image.relative_to(photos).as_posix()},a square" for image in images))
    write("scans.csv", "path,label,domain", *(f"{image},{image.parts[2]},{image.parts[1]}" for image in images))
    for copy in ("mnt/scans", "PACS/kfold", "domainnet", "blood"):
        shutil.copytree(photos, copy)
    Path("blood/dim").rename("blood/bccd")
    shutil.copytree(photos, "new-site")
    shutil.copytree(photos / "dim", "checked/dim")
    for colour, animal in zip(COLOURS, ("dog", "horse", "person"), strict=False):
        Path("checked/dim", colour).rename(Path("checked", animal))
    Path("checked/dim").rmdir()
    rows = [(image.relative_to(photos).as_posix(), list(COLOURS).index(image.parts[2])) for image in images]
    book = openpyxl.Workbook()
    for row in [("path", "label"), *rows]:
        book.active.append(row)
    book.save("labels.xlsx")
    Path("PACS/splits").mkdir()
    for split, some in (("train", rows[::2]), ("test", rows[1::2])):
        write(f"clipart_{split}.txt", *(f"{path} {label}" for path, label in some))
        shutil.copy(f"clipart_{split}.txt", f"PACS/splits/{split}_kfold.txt")
    sentences = [{"image_id": 1, "caption": "a red bird"}, {"image_id": 2, "caption": "a blue bird"}]
    write("results.json", json.dumps(sentences))
    write("captions_val2014.json", json.dumps({"annotations": sentences}))
    for name in ("generated.txt", "first.txt", "second.txt"):
        write(name, "a red bird", "a blue bird")
    write("shrink.py", re.search("```python(.*?)```", PAGES["researcher.md"], re.DOTALL)[1])
    write("spread.py", re.search("```python(.*?)```", PAGES["methods.md"], re.DOTALL)[1])
    write_domainbed("~/DomainBed/sweep_output/job", [domainbed_record(0, 0.5, 0.5)])
    write_run(folder="a"), write_run(folder="b", trial=1)
    for algorithm in ("coral", "ridg", "teacher"):
        write_run(algorithm=algorithm)


def write(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")


def at_toy_size(words):
    """A miniature stands in for a published dataset, and a tiny network and two steps for the preset's."""
    if words[0] == "prepare" and words[1] not in ("folder", "demo"):
        folder = Path("published", words[1])
        source = birds.write_release(folder) if words[1] == "cub-dg" else miniature(words[1], folder)
        return [*without(words, "--from"), "--from", source, *["--no-verify"] * (words[1] != "cub-dg")]
    if words[0] in ("train", "sweep"):
        return [*without(words, "--backbone", "--image-size", "--steps"), *TINY]
    return ["runs/trained" if word == "RUN" else word.lstrip("/") for word in words]


def without(words, *flags):
    return [word for before, word in pairwise(["", *words]) if word not in flags and before not in flags]


def run(words):
    smaller = at_toy_size(words)
    # GVRT's own generator stands in for the text model, which is a download.
    own_texts = ["--set", "text_encoder=ste"] * (words[0] in ("train", "sweep") and "gvrt" in words)
    if words[0] == "sweep":
        planned = dgcli(*words, "--dry-run", "--json").json
        needs_text_tower = any("zero-shot" in word for word in words)  # which the tiny network lacks
        if planned["jobs"] > MOST_JOBS or needs_text_tower or "slurm" in words or not words[1].startswith("--"):
            write_run(root=planned["sweep"])
            return
    dgcli(*smaller, *own_texts)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if examples(PAGES[p]) and p not in RUN_AS_TYPED_IN_TEST_DOCS])
def test_the_examples_run(page, monkeypatch, brief_fitting):
    monkeypatch.setattr(Local, "execute", lambda _, *arguments, **options: Inline().execute(*arguments, **options))
    monkeypatch.setenv("HOME", str(Path("~").absolute()))
    without_java(monkeypatch)
    write_the_readers_files()
    datasets = [["prepare", "cub-dg", "--release"], ["prepare", "pacs"]]
    for words in reversed(datasets) if page in ON_BIRDS else datasets:
        run(words)
    with_sentences = ["--algo", "gvrt", "--set", "refit_generator=false"] * (page in ON_BIRDS)
    run(["train", "--out", "runs/trained", *with_sentences])
    for words in examples(PAGES[page]):
        if not any(re.match(pattern, " ".join(words)) for pattern in ONLY_PARSED):
            run(words)
