"""Classifying by the classes' names alone."""

from __future__ import annotations

from typing import ClassVar

from dgcli.algorithms.base import Batch, LoggedValues
from dgcli.algorithms.lazy import F, torch
from dgcli.algorithms.roles import Update


class ZeroShot(Update):
    name = "zero-shot"
    label = "Zero-shot"
    paper = "Radford et al., 2021"
    full_name = "Zero-shot CLIP"
    title = "Learning Transferable Visual Models From Natural Language Supervision"
    url = "https://arxiv.org/abs/2103.00020"
    summary = "Classifies by similarity to the text embeddings of the class names, with no training."
    takes_losses = False
    defaults: ClassVar = {"backbone": "open_clip:ViT-B-32-quickgelu/openai", "head_init": "class-names", "steps": 1}

    def step(self, batch: Batch) -> LoggedValues:
        with torch.no_grad():
            return {"loss": F.cross_entropy(self.network.eval()(batch.x), batch.y)}
