"""Methods in a package of someone else's, as pip would install them."""

import os
import subprocess
import sys
from pathlib import Path

PLUG_IN = """
from dataclasses import dataclass
from typing import Literal

from dgcli.algorithms import Loss, Penalty, choice, hparam

from mine_helpers import WEIGHT


class Mine(Penalty):
    name, label = "mine", "Mine"

    @dataclass(frozen=True)
    class Hparams:
        momentum: float = hparam(0.9, "Shares its name with RIDG's.")
        norm: Literal["l1", "l2"] = hparam("l1", "The norm.", choice("l1", "l2"))

    def losses(self, out):
        return {"size": Loss(out.features.abs().mean(), WEIGHT)}
"""


def install_package(module, source, entries, group="dgcli.algorithms"):
    """Returns the environment of a process that finds it."""
    installed = Path(f"site/{module}-1.0.dist-info")
    installed.mkdir(parents=True, exist_ok=True)
    (installed / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n", encoding="utf-8")
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (installed / "entry_points.txt").write_text("\n".join(lines), encoding="utf-8")
    Path(f"site/{module}.py").write_text(source, encoding="utf-8")
    path = os.pathsep.join([str(Path("site").absolute()), str(Path(__file__).parents[2])])
    return {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}


def install_plug_in(source=PLUG_IN, weight=0.1):
    environment = install_package("mine", source, {"mine": "mine:Mine"})
    Path("site/mine_helpers.py").write_text(f"WEIGHT = {weight}\n", encoding="utf-8")
    return environment


def python(script, environment):
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout
