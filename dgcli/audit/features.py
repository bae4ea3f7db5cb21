"""The frozen features that an audit looks at: those that a run has cached, or those that `train` will want."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dgcli.config.recipe import Defaults, resolve
from dgcli.config.request import Request
from dgcli.config.settings import Settings
from dgcli.core.devices import fastest_precision
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.paths import runs_dir
from dgcli.data.transforms import Preprocessing
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits
from dgcli.models.frozen import FrozenBackbone
from dgcli.runs.folder import runs_under
from dgcli.training.pilot import describe, run_pilot


def features_of(dataset: Dataset, rows: np.ndarray, backbone: str | None, device: torch.device) -> tuple[str, Tensor]:
    """The backbone's name, and a row of features for each of `rows`."""
    settings = _of_newest_run(dataset, backbone) or _of_auto(dataset, rows, backbone, device)
    precision = settings.precision if settings.precision == fastest_precision(device) else "float32"
    frozen = FrozenBackbone.named(settings.backbone, settings.image_size, settings.pretrained, device, precision)
    spec = frozen.spec
    preprocessing = Preprocessing(settings.image_size, settings.augmentation, spec.mean, spec.std, dataset.scale)
    return spec.name, frozen.features(dataset, preprocessing, rows, runtime=settings.runtime).load(rows).cpu()


def _of_newest_run(dataset: Dataset, backbone: str | None) -> Settings | None:
    for run in sorted(runs_under(runs_dir()), key=lambda run: -run.record_file.stat().st_mtime_ns):
        with suppress(UserError):  # a damaged run, or another program's
            settings, name = run.record.typed_settings(), run.record.weights["name"]
            if settings.frozen and run.record.dataset["name"] == dataset.name and backbone in (None, name):
                say(f"Using the features of {name}, as {run.path} does; --backbone chooses others.")
                return replace(settings, backbone=name)
    return None


def _of_auto(dataset: Dataset, rows: np.ndarray, backbone: str | None, device: torch.device) -> Settings:
    request = Request(preset="auto", backbone=backbone, frozen=True)
    settings = resolve(request, dataset, Defaults("auto", fastest_precision(device))).settings
    if backbone:
        return settings
    pilot = run_pilot(dataset, Splits({"all": rows}, {}, {}), settings, device, None)
    say(describe(pilot))
    for warning in pilot.warnings:
        warn(warning)
    return replace(settings, backbone=pilot.chosen.backbone)
