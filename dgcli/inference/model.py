"""A run's selected model, ready for images."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from dgcli.core.devices import choose_device, has_precision
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.names import choose
from dgcli.core.runtime import Runtime
from dgcli.data.loader import ImageInputs, Inputs
from dgcli.data.transforms import Preprocessing
from dgcli.dataset.division import make_splits
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.splits import Splits
from dgcli.models.backbones.joined import part_specs
from dgcli.models.frozen import BACKBONE_FORMAT, FrozenBackbone
from dgcli.models.predictor import Predictor
from dgcli.models.saved import load_model
from dgcli.runs.datasets import dataset_of
from dgcli.runs.folder import RunFolder


class TrainedModel:
    def __init__(self, run: RunFolder, device: str = "auto", precision: str | None = None) -> None:
        _check_has_model(run)
        self.run, self.device = run, choose_device(device)
        self.network, self.spec = load_model(run.model_file)
        precision = choose(
            precision or self.spec.precision, {"float32": 0, self.spec.precision: 0}, "precision for this run"
        )
        if not has_precision(self.device, precision):
            say(f"The run used {precision}, which this device lacks; it is computed in float32.")
            precision = "float32"
        self.precision = precision
        self.runtimes: list[Runtime] = ["torch"] * len(part_specs(self.spec.backbone))
        if self.spec.runtimes and self.device.type == "cpu":
            self.runtimes = list(self.spec.runtimes)
        self.network.place(self.device, precision)
        self.backbone = (
            FrozenBackbone.of_run(run.backbone_file, self.spec.backbone, self.device, precision)
            if self.spec.architecture.frozen
            else None
        )
        if self.backbone and self.backbone.digest != self.spec.backbone_digest:
            raise BACKBONE_FORMAT.damaged(run.backbone_file, "it is not the backbone that the model was trained on")

    def own_data(self, dataset: Dataset | None = None) -> tuple[Dataset, Splits]:
        """The dataset that the run was trained on, divided as it was then."""
        record, dataset = self.run.record, dataset or dataset_of(self.run)
        fraction = record.typed_settings().holdout_fraction
        return dataset, make_splits(dataset, record.sources, record.targets, record.trial, fraction)

    def preprocessing_for(self, dataset: Dataset) -> Preprocessing:
        return replace(self.spec.preprocessing, scale=self.spec.preprocessing.scale or dataset.scale)

    def dataset_inputs(self, dataset: Dataset, needed: np.ndarray) -> Inputs:
        preprocessing = self.preprocessing_for(dataset)
        if self.backbone:
            return self.backbone.features(dataset, preprocessing, needed, runtime=self.spec.runtimes or "torch")
        return ImageInputs(dataset.image_path, dataset.decoding, preprocessing, self.device)

    @cached_property
    def predictor(self) -> Predictor:
        """Made on first use, since cached features need no backbone."""
        frozen = self.backbone.module if self.backbone else None
        return Predictor(self.spec.preprocessing, frozen, self.network, self.precision)


def _check_has_model(run: RunFolder) -> None:
    result, again = run.result(), run.record.command
    if result is None:
        raise UserError(f"{run.path} is unfinished. Finish it with: {again} --out {run.path}")
    if result.status != "done":
        raise UserError(f"{run.path} failed, and has no model: {result.error}")
    if not run.model_file.exists():
        raise UserError(
            f"{run.model_file} is missing; a sweep keeps only the winning models unless given --keep all. "
            f"Train it again with: {again}"
        )
