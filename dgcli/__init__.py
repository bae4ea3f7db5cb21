"""Domain generalization: train on some domains, test on an unseen one, and explain why.

The names in `__all__` are the public Python interface, described in docs/python.md. Each is imported on first use, so
that `import dgcli` stays quick.
"""

import importlib
from typing import TYPE_CHECKING

_MODULES = {
    "DgcliError": "dgcli.core.errors",
    "UserError": "dgcli.core.errors",
    "Options": "builders.options",
    "prepare": "builders.prepare",
    "Request": "dgcli.config.request",
    "open_run": "dgcli.runs.public",
    "train": "dgcli.training.train",
    "merge": "dgcli.training.merge",
    "evaluate": "dgcli.inference.evaluate",
    "predict": "dgcli.inference.predict",
    "load": "dgcli.inference.predict",
    "compare": "dgcli.inference.compare",
    "adapt": "dgcli.adaptation.adapt",
    "export": "dgcli.exporting.export",
    "audit_dataset": "dgcli.audit.audit",
    "explain_run": "dgcli.explain.explain",
    "score_sentences": "dgcli.scoring.metrics",
    "Spec": "dgcli.sweep.spec",
    "Local": "dgcli.sweep.local",
    "Slurm": "dgcli.sweep.slurm",
    "run_sweep": "dgcli.sweep.sweep",
    "build_report": "dgcli.report.analysis.tables",
    "render_report": "dgcli.report.render.formats",
}
__all__ = [*_MODULES]

if TYPE_CHECKING:
    from builders.options import Options as Options
    from builders.prepare import prepare as prepare
    from dgcli.adaptation.adapt import adapt as adapt
    from dgcli.audit.audit import audit_dataset as audit_dataset
    from dgcli.config.request import Request as Request
    from dgcli.core.errors import DgcliError as DgcliError
    from dgcli.core.errors import UserError as UserError
    from dgcli.explain.explain import explain_run as explain_run
    from dgcli.exporting.export import export as export
    from dgcli.inference.compare import compare as compare
    from dgcli.inference.evaluate import evaluate as evaluate
    from dgcli.inference.predict import load as load
    from dgcli.inference.predict import predict as predict
    from dgcli.report.analysis.tables import build_report as build_report
    from dgcli.report.render.formats import render_report as render_report
    from dgcli.runs.public import open_run as open_run
    from dgcli.scoring.metrics import score_sentences as score_sentences
    from dgcli.sweep.local import Local as Local
    from dgcli.sweep.slurm import Slurm as Slurm
    from dgcli.sweep.spec import Spec as Spec
    from dgcli.sweep.sweep import run_sweep as run_sweep
    from dgcli.training.merge import merge as merge
    from dgcli.training.train import train as train
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'dgcli' has no attribute {name!r}")
        package, _, module = _MODULES[name].partition(".")
        if package == "builders":
            return getattr(importlib.import_module("dgcli.preparing").import_builders(module), name)
        return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
