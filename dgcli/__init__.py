"""Domain generalization: train on some domains, test on an unseen one, and explain why.

The names in `__all__` are the public Python interface, described in docs/python.md. Each is imported on first use, so
that `import dgcli` stays quick.
"""

import importlib
from typing import Any

_HOMES = {
    "DgcliError": "builders.base.errors",
    "UserError": "builders.base.errors",
    "Options": "builders.options",
    "prepare": "builders.prepare",
    "Request": "dgcli.runs.request",
    "open_run": "dgcli.runs.folder",
    "train": "dgcli.training.train",
    "merge": "dgcli.training.merge",
    "evaluate": "dgcli.inference.evaluate",
    "predict": "dgcli.inference.predict",
    "explain_run": "dgcli.explain.explain:explain",
    "score_sentences": "dgcli.scoring.metrics",
    "Spec": "dgcli.sweep.spec",
    "Local": "dgcli.sweep.local",
    "Slurm": "dgcli.sweep.slurm",
    "run_sweep": "dgcli.sweep.sweep:sweep",
    "build_report": "dgcli.report.tables",
    "render_report": "dgcli.report.formats:render",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dgcli' has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    return getattr(importlib.import_module(module), attribute or name)
