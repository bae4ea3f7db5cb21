import contextlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgcli.config.resolve import resolve
from dgcli.core.errors import UserError
from dgcli.dataset import manifest
from dgcli.runs.sweep_plan import SweepPlan, extend_plan
from dgcli.sweep.files import shipped
from dgcli.sweep.spec import Spec
from dgcli.sweep.sweep import run_sweep
from tests.support import needs
from tests.support.cli import dgcli
from tests.support.golden import golden
from tests.support.sweeps import Inline, listed_dataset

DOMAINS = ["art", "cartoon", "photo", "sketch"]


@pytest.fixture(autouse=True)
def pacs():
    listed_dataset("pacs", DOMAINS)


def jobs(file=None, **flags):
    if file and "=" in file:
        Path("mine.toml").write_text(file, encoding="utf-8")
        file = "mine.toml"
    return run_sweep(Spec(**flags), file=file, executor=Inline(gpu=True), dry_run=True).jobs


def rows(*arguments, **flags):
    return list({job.row: (job.request.algo, job.request.overrides) for job in jobs(*arguments, **flags)}.values())


def test_golden_jobs_and_seeds_of_a_domainbed_sweep():
    cases = golden("hparams")["sweep_jobs"]
    expected = [
        (c["algorithm"].lower(), c["test_envs"], c["hparams_seed"], c["trial_seed"], c["seed"])
        for c in cases
        if c["dataset"] == "PACS"
    ]
    dataset = manifest.load(Path("data/pacs"))
    found = []
    for job in jobs(algo=sorted({case[0] for case in expected}), draws=2, trials=2, selection="leave-one-out"):
        request = job.request
        held_out = [DOMAINS.index(name) for name in request.targets]
        seed = resolve(request, dataset, preset="demo").seed
        found.append((request.algo, held_out, request.draw, request.trial, seed))
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    ("flags", "splits"),
    [
        ({}, ["to-art", "to-cartoon", "to-photo", "to-sketch"]),
        ({"target": "Sketch,art", "selection": "oracle"}, ["to-art", "to-sketch"]),
        (
            {"target": "photo", "selection": "leave-one-out"},
            ["to-photo", "to-art+photo", "to-cartoon+photo", "to-photo+sketch"],
        ),
        ({"single_source": True}, ["from-art", "from-cartoon", "from-photo", "from-sketch"]),
        ({"single_source": True, "source": "art,photo", "target": "photo"}, ["from-art-to-photo"]),
        ({"source": "photo,art"}, ["from-art+photo"]),
        ({"target": "none"}, ["to-none"]),
    ],
)
def test_the_rule_and_the_domains_decide_the_jobs(flags, splits):
    found = jobs(trials=1, **flags)
    assert [job.split for job in found] == splits
    assert {job.request.track_target for job in found} == {"selection" in flags}


def test_domains_with_alike_names_get_folders_of_their_own():
    listed_dataset("odd", ["a b", "a&b", "../<b>"])
    folders = {job.folder for job in jobs(dataset="odd", trials=1)}
    assert len(folders) == 3
    assert all(re.fullmatch(r"odd/[\w-]+/[\w-]+/trial0-draw0", folder) for folder in folders)


def test_a_value_or_grid_applies_to_the_methods_that_have_its_key():
    assert rows(algo="erm,ridg", set={"lr": 0.1}, grid={"RIDG-reg": "1,2"}) == [
        ("erm", {"lr": 0.1}),
        ("ridg", {"lr": 0.1, "ridg_reg": "1"}),
        ("ridg", {"lr": 0.1, "ridg_reg": "2"}),
    ]


def test_a_folder_follows_the_settings_and_not_their_spelling():
    def folder(*arguments, **flags):
        return jobs(*arguments, **flags)[0].folder

    usual = folder(algo="ridg", steps=9, set={"lr": "1e-4"})
    assert usual == folder('Algo = "RIDG"\ndataset = "PACS"\nset = {lr = 0.0001, steps = 9}')
    assert folder() == folder(frozen=False, set={"activation_checkpointing": True})
    assert usual != folder(algo="ridg", steps=10, set={"lr": "1e-4"})
    assert usual != folder(algo="ridg", steps=9, set={"lr": "1e-4"}, seed=1)


FILE = """
steps = 7
[[variant]]
algo = ["erm", "ridg"]
[[variant]]
algo = "ridg"
grid.centre = ["first", "zero"]
"""


def test_flags_override_a_file_and_pick_among_its_variants():
    centres = [("ridg", {"steps": 7, "centre": centre}) for centre in ("first", "zero")]
    assert rows(FILE) == [("erm", {"steps": 7}), ("ridg", {"steps": 7}), *centres]
    assert rows(FILE, algo="ERM", steps=3) == [("erm", {"steps": 3})]
    assert rows(FILE, algo="ridg", set={"centre": "batch"}) == [("ridg", {"steps": 7, "centre": "batch"})]
    assert rows(FILE, algo="erm,coral") == [("erm", {"steps": 7}), ("coral", {"steps": 7})]
    with pytest.raises(UserError, match="Did you mean 'coral'"):
        jobs(FILE, algo="erm,corral")


@pytest.fixture
def mine():
    Path("mine.py").write_text("from dgcli.algorithms.methods.sd import SD\nclass Mine(SD): ...\n", encoding="utf-8")
    return "./mine.py"


def setups(found, algo):
    """Returns all that defines a method's jobs, but the method."""
    return [(job.split, replace(job.request, algo=None)) for job in found if job.request.algo == algo]


@pytest.mark.parametrize(
    ("file", "peer"), [("gvrt-table1", "erm"), ("gvrt-table-s1", "erm"), ("ridg-table2", "ridg"), ("gvrt-table3", "sd")]
)
def test_a_ready_sweep_runs_ones_own_method_as_it_runs_the_papers(file, peer, mine):
    found = jobs(file, algo=[peer, mine])
    assert setups(found, mine) == setups(jobs(file, algo=peer), peer) == setups(found, peer) != []
    assert {job.request.algo for job in jobs(file, algo=mine)} == {mine}


def test_a_method_that_the_table_has_only_on_other_datasets_is_not_dropped():
    assert [algo for algo, _ in rows("ridg-table2", dataset="iwildcam", algo="erm,cgd")] == ["erm", "cgd"]
    assert {job.request.dataset for job in jobs("ridg-table2", algo="cgd")} == {"camelyon17", "fmow"}
    with pytest.raises(UserError, match="Did you mean 'fmow'"):
        jobs("ridg-table2", dataset="iwildcam,fmov")


def test_a_combination_picks_its_variants_in_any_order():
    file = '[[variant]]\nalgo = "erm"\nsteps = 1\n[[variant]]\nalgo = "ridg+swad"\nsteps = 2'
    assert rows(file, algo="swad+ridg") == [("ridg+swad", {"steps": 2})]


def test_a_default_value_makes_no_row_of_its_own():
    plain = jobs(algo="ridg")
    assert jobs(algo="ridg", set={"lr": "5e-5"}, batch_size=32) == plain
    grid = jobs(algo="ridg", grid={"lr": [5e-5, 1e-4], "ridg_reg": [0.01, 1]})
    singles = [*jobs(algo="ridg", set={"lr": 1e-4}), *jobs(algo="ridg", set={"ridg_reg": 1})]
    assert {job.folder for job in grid} > {job.folder for job in (*plain, *singles)}
    assert len(rows('algo = "ridg"\n[[variant]]\n[[variant]]\ngrid.ridg_reg = [0.01, 1]')) == 2


def test_a_default_that_is_kept_out_of_a_search_is_another_row():
    file = 'algo = "ridg"\ndraws = 2\n[[variant]]\n[[variant]]\nset.ridg_reg = 0.01'
    assert rows(file) == rows(file, draws=1) == [("ridg", {}), ("ridg", {"ridg_reg": 0.01})]
    assert rows(file, draws=1, set={"lr": 5e-5}) == rows(file)
    extend_plan(Path("runs/sweep"), SweepPlan([job.folder for job in jobs(draws=2)]))
    assert rows(set={"lr": 5e-5}) == [("erm", {"lr": 5e-5})]


def test_numbers_in_a_file_can_name_domains():
    listed_dataset("turned", ["0", "15", "30"])
    assert [job.split for job in jobs('dataset = "turned"\ntrials = 1\ntarget = [0, 30]')] == ["to-0", "to-30"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_sweep(encoding):
    Path("windows.toml").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    assert jobs("windows.toml") == jobs(FILE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trails = 3", "mine.toml: Unknown key 'trails'. Did you mean 'trials'"),
        ("trials = true", "trials cannot be True"),
        ("algo = erm", "mine.toml is not valid TOML"),
        ("grid.lr = []", "grid lr cannot be"),
        ('[[variant]]\nalgo = "erm"\nset.ridg_reg = 1\n[[variant]]\nalgo = "ridg"', "'ridg_reg'"),
        ('[[variant]]\nselection = "oracle"', "Unknown key 'selection'"),
        ('[set]\n"dann.lambda" = 1\ndann.lambda = 2', "dann.lambda is given twice"),
        ("trials = 1_000_000_000_000", "limit of 2,000 rows or 250,000 jobs"),
        ("".join(f"grid.{key} = {[*range(8, 99)]}\n" for key in ("lr", "steps", "image_size")), "limit of 2,000 rows"),
        ("a." * 20_000 + "a = 1", "line 1 has more than 200 dots"),
        ("algo = " + "[" * 20 + "]" * 20, "in 10 levels"),
        ("steps = " + "9" * 5000, "not valid TOML"),
        ("steps = 0x" + "f" * 5000, "64 bits"),
        ('backbone = "' + "a+" * 20_000 + '"', "over 1,000 characters"),
        ("steps = 1\n" + "#" * 100_000, "over 100.0 kB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_file_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        jobs(text)


VALUES = [
    "1",
    "-1",
    "nan",
    "true",
    '"erm"',
    '""',
    "[]",
    "[1, {}]",
    "{lr = 1}",
    "{lr = [[]]}",
    "[{draws = 2}]",
    "2020-01-01",
]
LINES = st.dictionaries(st.sampled_from(list(Spec.model_fields)), st.sampled_from(VALUES), max_size=2)


@given(st.binary() | LINES.map(lambda lines: "".join(f"{key} = {value}\n" for key, value in lines.items()).encode()))
def test_any_file_gives_jobs_or_our_own_error(content):
    Path("any.toml").write_bytes(content)
    with contextlib.suppress(UserError):
        assert jobs("any.toml")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--algo erm,coral --set ridg_reg=1", "'ridg_reg'"),
        ("--algo ridg --grid ridg_rag=1,2", "Did you mean 'ridg_reg'"),
        ("--algo erm,rigd", "Did you mean 'ridg'"),
        ("--grid lr=0.1,fast", "fast"),
        ("--grid lr", "KEY=A,B"),
        ("--steps 5 --grid steps=1,2", "given twice"),
        ("--target skech", "Did you mean 'sketch'"),
        ("--target art --source art", "art"),
        ("--trials 0", "trials cannot be 0"),
        ("--parallel 0", "--parallel"),
        ("--single-source --selection leave-one-out", "three or more domains"),
        ("--single-source --algo mldg", "mldg on pacs"),
        ("--partition gpu", "only with --executor slurm"),
        ("--executor slurm", "--gpus"),
        ("--keep best", "winners, all"),
        ("ridg-tabel1", "Did you mean 'ridg-table1'"),
        ("ridg-table1", "Also not prepared: office-home, terra-incognita, domain-net"),
    ],
)
def test_wrong_flags_are_refused_before_anything_is_written(flags, cause):
    assert cause in dgcli("sweep", "--device", "cpu", *flags.split(), status=2).err
    assert not Path("runs").exists()


def test_a_dry_run_counts_the_jobs_and_writes_nothing():
    before = sorted(Path().rglob("*"))
    outcome = dgcli("sweep", "--algo", "erm,ridg", "--draws", 2, "--device", "cpu", "--dry-run", "--json")
    assert (outcome.json["jobs"], outcome.json["done"], outcome.json["failed"]) == (2 * 4 * 2 * 3, 0, 0)
    assert outcome.err.startswith("48 jobs")
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("ridg-table6 --draws 2 --trials 1", 18 * 22 * 2),
        ("gvrt-table1", 168),
        ("--dataset Camelyon17,colored-mnist,RotatedMNIST --algo erm,irm", 2 * (1 + 3 + 6) * 3),
    ],
)
def test_a_dry_run_needs_no_data(flags, count, monkeypatch):
    monkeypatch.setenv("DGCLI_DATA", "empty")
    planned = dgcli("sweep", *flags.split(), "--executor", "slurm", "--dry-run", "--json")
    assert planned.json["jobs"] == count and "dgcli prepare" in planned.err
    assert not Path("runs").exists() and not Path("empty").exists()


def test_a_dry_run_without_data_still_checks_the_domains_and_cannot_guess_the_users_own():
    assert "Did you mean 'SUN09'" in dgcli("sweep", "--dataset", "vlcs", "--target", "sun9", "--dry-run", status=2).err
    assert "Unknown prepared dataset 'mine'" in dgcli("sweep", "--dataset", "mine", "--dry-run", status=2).err


@pytest.mark.parametrize(("gpus", "preset"), [(1, "domainbed"), (0, "auto")])
def test_on_slurm_the_preset_follows_the_nodes_and_not_this_machine(gpus, preset):
    assert f"preset: {preset}" in dgcli("sweep", "--executor", "slurm", "--gpus", gpus, "--dry-run").err


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped())
def test_every_job_kind_of_a_shipped_file_resolves_and_the_manual_has_its_size(name):
    for dataset in ("vlcs", "office-home", "terra-incognita"):
        listed_dataset(dataset, DOMAINS)
    listed_dataset("domain-net", [*DOMAINS, "quickdraw", "real"])
    listed_dataset("cub-dg", ["Photo", "Cartoon", "Art", "Paint"], "cub-dg")
    for dataset in ("iwildcam", "camelyon17", "rxrx1", "fmow"):
        listed_dataset(dataset, [str(group) for group in range(12)], "wilds")
    listed_dataset("prepared-last", DOMAINS, "cub-dg")
    manual = (needs.ROOT / "docs/sweeps.md").read_text(encoding="utf-8")
    assert re.search(rf"\| `{name}` \|.*\| {len(jobs(name)):,} \|", manual)
    assert shipped()[name]


def test_each_backbone_gets_a_row():
    listed_dataset("four", "abcd")
    flags = ("--backbone", "resnet18", "--backbone", "resnet50", "--trials", 1, "--device", "cpu")
    assert [row["jobs"] for row in dgcli("sweep", *flags, "--dry-run", "--json").json["rows"]] == [4, 4]


def test_a_dry_run_refuses_a_backbone_that_does_not_exist():
    listed_dataset("four", "abcd")
    assert "no-such-net" in dgcli("sweep", "--backbone", "no-such-net", "--dry-run", "--device", "cpu", status=2).err
