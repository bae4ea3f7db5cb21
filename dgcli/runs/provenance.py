"""Making the record of a new run: its config, and what it takes to repeat it."""

import platform
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from dgcli.algorithms.method_files import files_of
from dgcli.config.run_config import RunConfig
from dgcli.dataset.protocols import protocol_of
from dgcli.runs.commands import train_command
from dgcli.runs.records import InitialWeights, ModelSearch, Purpose, RunRecord

_LIBRARIES = ("dgcli", "torch", "numpy", "pillow", "timm", "transformers", "open_clip_torch", "openvino")


def new_record(
    asked: RunConfig,
    config: RunConfig,
    weights: InitialWeights,
    machine: dict[str, Any],
    purpose: Purpose,
    search: ModelSearch | None,
) -> RunRecord:
    """Returns the content of a new run's `run.json`. `asked` is its config as it was before the model search."""
    fields = config.to_dict()
    fields["code"] = asked.code
    method_files = {method.name: file.argument(method) for method, file in files_of(config.methods).items()}
    if method_files:
        fields["method_files"] = method_files
    if search:
        fields["model_search"] = search
        fields["replaced"] = {name: value for name, value in asked.values.items() if value != config.values[name]}
    environment = machine | _versions()
    return RunRecord(**fields, command=rerun_command(config), weights=weights, environment=environment, purpose=purpose)


def rerun_command(config: RunConfig) -> str:
    """Returns the command line that trains this run."""
    request = config.request
    algo = request.algo if request.algo and files_of(config.methods) else config.algorithm
    request = replace(request, algo=algo, dataset=request.dataset or config.dataset.name, preset=config.preset)
    if not protocol_of(config.dataset).chooses_domains:
        return train_command(replace(request, targets=(), sources=()))
    sources = config.sources if request.sources else ()
    return train_command(replace(request, targets=config.targets or ["none"], sources=sources))


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            versions[library] = "not installed"
    return versions
