"""Classifying by the classes' names alone."""

from __future__ import annotations

from typing import ClassVar

from dgcli.algorithms.base import Batch, LoggedValues
from dgcli.algorithms.lazy import F, torch
from dgcli.algorithms.roles import Update


class ZeroShot(Update):
    name, label, paper = "zero-shot", "Zero-shot", "Radford et al., 2021"
    summary = "An image-text model with a head made from the class names. Nothing is trained."
    defaults: ClassVar = {"backbone": "open_clip:ViT-B-32-quickgelu/openai", "head_init": "class-names", "steps": 1}

    def step(self, batch: Batch) -> LoggedValues:
        with torch.no_grad():
            return {"loss": F.cross_entropy(self.network.eval()(batch.x), batch.y)}
