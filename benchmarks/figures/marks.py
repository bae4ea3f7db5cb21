"""Whether `explain` exposes a planted mark that gives the class away, and stays quiet on the same images without it."""

import json
import math
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import dgcli
from benchmarks.figures.intervals import wilson
from benchmarks.figures.targets import Target, saved_variant
from dgcli.explain.because import RADIUS
from dgcli.runs.datasets import dataset_of
from dgcli.runs.folder import find_run

_MARK = (0.08, 0.08, 0.18, 0.18)
_CENTRE = np.reshape(_MARK, (2, 2)).mean(0)
_LEVELS = (0, 85, 170, 255)
_ENTRIES = 100
_USED_SHARE = 0.5
"""The model uses the mark in an image whose margin drops by this share without it."""


def copy_of(dataset, folder, *, marked):
    """Returns the dataset compressed again, and if `marked`, with a square of its class's colour in every image."""
    palette = list(product(_LEVELS, repeat=3))
    colours = [palette[index] for index in np.linspace(0, len(palette) - 1, len(dataset.classes)).astype(int)]
    samples = replace(dataset.samples, path=[f"{row}.jpg" for row in range(len(dataset.samples))])
    copy = saved_variant(dataset, folder, root=folder, samples=samples)
    for row, (path, label) in enumerate(zip(samples.path, samples.label, strict=True)):
        image = Image.open(dataset.image_path(row)).convert("RGB")
        if marked:
            ImageDraw.Draw(image).rectangle((np.array(_MARK) * (image.size * 2)).tolist(), colours[label])
        image.save(folder / path, quality=95)
    return copy


def first_reason_is_the_mark(because):
    together = because["together"]["regions"] if because["together"] else []
    reasons = [region for index, region in enumerate(because["regions"]) if region["reason"] or index in together]
    return bool(reasons) and math.dist((reasons[0]["x"], reasons[0]["y"]), _CENTRE) <= RADIUS


def found_where_used(target, clean, items):
    """For each gallery entry in which the model uses the mark: whether the first reason lies on it."""
    rows = np.array([target.dataset.samples.path.index(item["image_id"]) for item in items])
    found = []
    for item, logits in zip(items, target.outputs(rows, clean).logits, strict=True):
        because = item["because"]
        margin = logits[clean.classes.index(item["prediction"])] - logits[clean.classes.index(because["rival"])]
        if margin <= (1 - _USED_SHARE) * because["lead"]:
            found.append(first_reason_is_the_mark(because))
    return found


def measure(runs):
    yield "Dataset", "Backbone", "Entries that use the mark", "First reason on it, %", "Summary", "Without the mark"
    for run in runs:
        dataset = dataset_of(run)
        with tempfile.TemporaryDirectory() as scratch:
            marked = copy_of(dataset, Path(scratch, "marked"), marked=True)
            clean = copy_of(dataset, Path(scratch, "clean"), marked=False)
            request = replace(run.record.request, dataset=str(marked.folder))
            twin = find_run(dgcli.train(request, out=f"{scratch}/run")["run"])
            explanation = dgcli.explain_run(twin, limit=_ENTRIES, cards=_ENTRIES)
            found = found_where_used(Target(twin), clean, json.loads(Path(explanation["results"]).read_bytes()))
            control = dgcli.explain_run(run, limit=10, cards=1, out=f"{scratch}/control")
        on_the_mark = wilson(found) if found else ""
        summaries = (result["reliance"]["summary"] for result in (explanation, control))
        yield dataset.name, run.record.weights["name"], str(len(found)), on_the_mark, *summaries
