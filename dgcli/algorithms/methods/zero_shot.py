"""Classifying by the classes' names alone."""

from __future__ import annotations

from typing import ClassVar

from dgcli.algorithms.base import Algorithm, Batch, Report
from dgcli.algorithms.lazy import F, torch


class ZeroShot(Algorithm):
    name, label, paper = "zero-shot", "Zero-shot", "Radford et al., 2021"
    summary = "An image-text model with a head made from the class names. Nothing is trained."
    role = "update"
    defaults: ClassVar = {"backbone": "open_clip:ViT-B-32-quickgelu/openai", "head_init": "class-names", "steps": 1}

    def step(self, batch: Batch) -> Report:
        with torch.no_grad():
            return {"loss": F.cross_entropy(self.network.eval()(batch.x), batch.y)}
