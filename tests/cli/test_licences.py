"""Whatever dgcli downloads by itself has a row in the table of licences."""

import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from builders.catalogue import BUILDERS
from builders.styles.models import MODELS
from dgcli.algorithms.hparams import fields_of
from dgcli.algorithms.registry import algorithms
from dgcli.auto import candidates
from dgcli.config.presets import presets
from dgcli.config.run_config import AUTO, RunConfig
from dgcli.data.texts import SELF_SUPERVISED
from tests.support.needs import ROOT


def models_in(table):
    for key, value in table.items():
        if key in ("backbone", "text_encoder"):
            yield from value if isinstance(value, list) else [value]
        else:
            for inner in value if isinstance(value, list) else [value]:
                yield from models_in(inner) if isinstance(inner, dict) else ()


def default_models():
    methods = algorithms().values()
    holders = [RunConfig, *(method.Hparams for method in methods)]
    tables = [
        *presets().values(),
        *(tomllib.loads(file.read_text(encoding="utf-8")) for file in ROOT.glob("dgcli/sweep/shipped/*.toml")),
        *(method.defaults for method in methods),
        *({name: field.default for name, field in fields_of(holder).items()} for holder in holders),
        *({"backbone": list(names)} for names in (*candidates.FROZEN, *candidates.FROZEN_ON_A_GPU)),
        *(network.settings for network in candidates.TUNABLE),
    ]
    return {name for table in tables for name in models_in(table)} - {AUTO, SELF_SUPERVISED}


@pytest.mark.parametrize(
    "names", [set(BUILDERS) - {"folder"}, set(MODELS), default_models()], ids=["datasets", "styles", "weights"]
)
def test_every_download_has_a_row(names):
    first_cells = re.findall(r"^\|([^|]*)\|", (ROOT / "docs/install.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert names
    assert names - set(re.findall(r"`([^`]+)`", " ".join(first_cells))) == set()


def test_the_gpl_of_pillow_heifs_wheels_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert not any("heif" in Requirement(line).name for line in project["dependencies"])
    assert re.search(r"^\| `pillow-heif` .*GPL 2", (ROOT / "docs/install.md").read_text("utf-8"), re.MULTILINE)


def test_the_citation_is_of_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert citation["version"] == project["version"]
