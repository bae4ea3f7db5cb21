"""`--restart`, `--config`, paired trials, and runs that began before their preset changed."""

import json
import signal
from pathlib import Path

import pytest

from dgcli import Request, Spec, open_run, run_sweep, train
from dgcli.algorithms.learner import Learner
from dgcli.config.presets import presets
from dgcli.core.ownership import writing_outputs
from dgcli.runs.config_files import read_request
from dgcli.runs.folder import RunFolder, runs_under
from dgcli.runs.records import RUN_FORMAT
from tests.support.cli import dgcli
from tests.support.learners import listed_dataset, resolve_for_gpu
from tests.support.sweeps import QUICK, Inline
from tests.support.toy import FROZEN, toy_dataset

SMALL = (*FROZEN, "--steps", 3, "--json")


@pytest.fixture(autouse=True)
def toy():
    toy_dataset(per_class=5, captions=True)


def test_restart_replaces_what_dgcli_made_and_nothing_else():
    dgcli("train", *SMALL, "--out", "run")
    ours, theirs = Path("run/explain/gallery.html"), [Path("run/notes.txt"), Path("run/explain/mine.png")]
    with writing_outputs([ours]):
        for file in (ours, *theirs):
            file.write_text("x", encoding="utf-8")
    assert "--restart" in dgcli("train", *SMALL, "--out", "run", "--algo", "sd", status=2).err
    dgcli("train", *SMALL, "--out", "run", "--restart", "--backbone", "no-such-network", status=2)
    assert open_run("run").result()["status"] == "done"

    assert dgcli("train", *SMALL, "--out", "run", "--algo", "sd", "--restart").json["algorithm"] == "sd"
    assert "sd.penalty" in open_run("run").log()[0]["losses"]
    assert (ours.exists(), [file.exists() for file in theirs]) == (False, [True, True])


def test_restart_does_not_resume():
    request, steps = Request(preset="demo", frozen=True, steps=4, image_size=16), []
    with pytest.raises(KeyboardInterrupt):
        train(request, on_progress=lambda *_: signal.raise_signal(signal.SIGINT))
    train(request, restart=True, on_progress=lambda done, _: steps.append(done))
    assert (steps, len([*runs_under(Path("runs"))])) == ([1, 2, 3, 4], 1)


CONFIGS = {
    "run.toml": 'algo = "dann"\ntarget = "dim"\nsteps = 3\nlr = 1e-4\ndann.lambda = 2\n[set]\neval_every = 2\n',
    "run.yaml": "\ufeffalgorithm: dann\r\ntargets: [dim]\r\nsteps: 3\r\nlr: 1e-4\r\ndann: {lambda: 2}\r\neval-every: 2",
    "run.json": json.dumps(
        {"algo": "dann", "target": ["dim"], "steps": 3, "set": {"lr": 1e-4, "lambda": 2}, "eval_every": 2}
    ),
}


def test_a_config_file_gives_the_run_of_the_same_flags_and_flags_win():
    flags = ("--algo", "dann", "--target", "dim", "--set", "lr=1e-4", "--set", "lambda=2", "--set", "eval_every=2")
    expected = dgcli("train", *SMALL, *flags).json["run"]
    for name, text in CONFIGS.items():
        Path(name).write_text(text, encoding="utf-8")
        assert dgcli("train", "--config", name, *FROZEN, "--json").json["run"] == expected
    dgcli("train", "--config", "run.toml", *FROZEN, "--set", "lr=0.01", "--set", "steps=2", "--target", "mid")
    record = open_run().record
    assert (record["hparams"]["lr"], record["settings"]["steps"], record["targets"]) == (0.01, 2, ["mid"])


def test_an_alias_may_repeat_a_value_and_null_leaves_a_flag_out():
    Path("c.yaml").write_text("steps: &n 3\neval_every: *n\n", encoding="utf-8")
    assert read_request(Path("c.yaml"), {}, "cpu") == Request(steps=3, overrides={"eval_every": "3"})
    Path("c.json").write_text('{"steps": 3, "target": null}', encoding="utf-8")
    assert read_request(Path("c.json"), {}, "cpu") == Request(steps=3)


def nested_aliases(form):
    """Returns YAML in which each line repeats the one before it, several times."""
    return "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} {form.format(f'*a{n}')}\n" for n in range(7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("c.toml", "algo = ", "c.toml is not valid TOML"),
        ("c.yaml", "- a", "c.yaml holds no settings"),
        ("c.yaml", "steps: many", "In c.yaml: steps cannot be 'many'"),
        ("c.yaml", "lr: 1\nset: {lr: 2}", "c.yaml gives lr twice"),
        ("c.yaml", "learning_rat: 1", "Unknown setting for erm: 'learning_rat'"),
        ("c.yaml", "lr: 1\nlr: 2", "gives lr twice"),
        ("c.json", '{"lr": 1, "lr": 2}', "gives lr twice"),
        ("c.yaml", "target: 015", "'015'"),
        ("c.ini", "steps=1", "ends in .toml"),
        ("c.json", '{"steps": true}', "steps cannot be true"),
        ("c.yaml", nested_aliases("[{0}, {0}, {0}, {0}, {0}, {0}]"), "limit of 5,000 values"),
        ("c.yaml", nested_aliases("{{a: {0}, b: {0}, c: {0}, d: {0}, e: {0}, f: {0}}}"), "limit of 5,000 values"),
        ("c.yaml", nested_aliases("[{0}, {0}, {0}, {0}, {0}, {0}]") + "? *a7\n: 1", "in place of a key"),
        ("c.yaml", "lr: &self [*self]", "recursive"),
        ("c.toml", "a." * 20_000 + "a = 1", "more than 200 dots"),
        ("c.json", '{"a": ' * 50 + "1" + "}" * 50, "in 10 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_file_is_named(name, text, expected):
    Path(name).write_text(text, encoding="utf-8")
    assert expected in dgcli("train", "--config", name, status=2).err


def test_a_stored_run_is_a_config_whatever_its_preset_says_today(monkeypatch):
    first = dgcli("train", *SMALL, "--algo", "sd", "--set", "sd_reg=1", "--draw", 2).json
    assert dgcli("train", "--config", f"{first['run']}/run.json", "--json").json == first
    monkeypatch.setitem(presets()["demo"], "head_lr_factor", 5)
    dgcli("train", "--config", first["run"], "--out", "again")
    assert Path("again/model.safetensors").read_bytes() == Path(first["run"], "model.safetensors").read_bytes()
    other = dgcli("train", "--config", first["run"], "--algo", "erm", "--trial", 1, "--json").json
    assert (other["algorithm"], open_run(other["run"]).record["trial"]) == ("erm", 1)


def forget(run, name):
    """As a release that had no such hyper-parameter stored it."""
    record = run.record
    RUN_FORMAT.write(
        run.record_file, record.model_copy(update={"hparams": {k: v for k, v in record.hparams.items() if k != name}})
    )


def test_a_gvrt_run_from_before_padding_resumes_unpadded_until_it_is_restarted(monkeypatch, capsys):
    request = Request("gvrt", preset="demo", frozen=True, steps=4, image_size=16)
    train(request, out="straight")
    with pytest.raises(KeyboardInterrupt):
        train(request, out="old", on_progress=lambda *_: signal.raise_signal(signal.SIGINT))
    forget(RunFolder(Path("old")), "padded_words")
    monkeypatch.setitem(presets()["demo"]["algorithms"]["gvrt"], "padded_words", 62)
    train(request, out="old")
    assert "keeps what it began with: padded_words=0 (now 62)" in capsys.readouterr().err
    assert Path("old/model.safetensors").read_bytes() == Path("straight/model.safetensors").read_bytes()
    train(request, out="old", restart=True)
    assert open_run("old").log()[0]["losses"]["gvrt.words"] != open_run("straight").log()[0]["losses"]["gvrt.words"]


def test_a_sweeps_row_goes_on_as_it_began_and_is_not_averaged_with_todays(monkeypatch):
    def sweep(out, trials):
        run_sweep(Spec(algo=["sagnet"], target=["mid"], trials=trials, **QUICK), out=out, executor=Inline())
        return [run.record.hparams.get("form") for run in runs_under(Path(out))]

    sweep("runs/old", 1)
    forget(next(runs_under(Path("runs/old"))), "form")
    monkeypatch.setitem(presets()["laptop"]["algorithms"], "sagnet", {"form": "gvrt"})
    assert sweep("runs/new", 1) == ["gvrt"]
    assert len(dgcli("report", "--json").json["rows"]) == 2
    assert sweep("runs/old", 2) == ["domainbed", "domainbed"]


def test_paired_methods_start_from_the_same_weights_and_see_the_same_batches(monkeypatch):
    seen, update = [], Learner.update

    def noting(learner, batch):
        seen.append(
            (batch.x.sum().item(), learner.global_step or sum(p.sum().item() for p in learner.network.parameters()))
        )
        return update(learner, batch)

    def inputs(algo, paired):
        seen.clear()
        train(Request(algo, preset="demo", steps=2, image_size=16, batch_size=4, overrides={"paired": paired}))
        return [*seen]

    monkeypatch.setattr(Learner, "update", noting)
    assert inputs("erm", False) == inputs("dann", True) == inputs("ridg+sma", True) != inputs("dann", False)


def test_only_auto_pairs_by_default():
    dataset = listed_dataset([[0, 1]] * 3)
    names = [name for name, preset in presets().items() if not preset.get("only_wilds")]
    seeds = {name: {resolve_for_gpu(Request(a, preset=name), dataset).seed for a in ("erm", "sd")} for name in names}
    assert [name for name in names if len(seeds[name]) == 1] == ["auto"]
