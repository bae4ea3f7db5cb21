"""How many planted wrong labels and copies `audit` finds, beside simple searches on the same features."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import dgcli
from benchmarks.figures.intervals import wilson
from benchmarks.figures.targets import first_trial, saved_variant
from dgcli.dataset.manifest import Samples
from dgcli.inference.loading import load_model
from dgcli.runs.datasets import dataset_of

_WRONG_SHARE, _COPIES = 0.05, 150


def write_copy(original, kind, path, rng):
    image = Image.open(original).convert("RGB")
    if kind == 0:
        image = image.resize((np.array(image.size) * rng.uniform(0.4, 0.8)).astype(int).tolist())
    elif kind == 1:
        cuts = rng.uniform(0, 0.08, 4) * (image.size * 2)
        image = image.crop((*cuts[:2], *(image.size - cuts[2:])))
    image.save(path, quality=int(rng.integers(20, 61)) if kind == 2 else 95)


def planted(dataset, folder):
    """The altered dataset, the rows with a wrong label, and the originals of its last rows. Of CUB-DG, only Photo."""
    rng, samples, root = np.random.default_rng(0), dataset.samples, folder / "images"
    rows = [row for row, domain in enumerate(samples.domain) if dataset.kind != "cub-dg" or domain == 0]
    paths, labels = [f"original/{samples.path[row]}" for row in rows], np.array(samples.label)[rows]
    order, count = rng.permutation(len(rows)), int(_WRONG_SHARE * len(rows))
    wrong, originals = order[:count], order[count : count + _COPIES]
    labels[wrong] = (labels[wrong] + rng.integers(1, len(dataset.classes), count)) % len(dataset.classes)
    root.mkdir()
    (root / "original").symlink_to(dataset.root.absolute())
    for number, row in enumerate(originals):
        paths.append(f"copy{number}.jpg")
        write_copy(root / paths[row], number % 3, root / paths[-1], rng)
    every = [*range(len(rows)), *originals]
    columns = Samples(paths, labels[every].tolist(), np.array(samples.domain)[rows][every].tolist())
    plain = replace(dataset, domains=dataset.domains[: max(columns.domain) + 1], protocol="random", image_size=None)
    return saved_variant(plain, folder / "planted", root=root, samples=columns), wrong, originals


def closest_pairs(features, count):
    distances, nearest = (own[:, 0] for own in NearestNeighbors(n_neighbors=1).fit(features).kneighbors())
    pairs = dict.fromkeys(frozenset((row, nearest[row])) for row in np.argsort(distances))
    return list(pairs)[:count]


def measure(runs):
    run = first_trial(runs)[0]
    with tempfile.TemporaryDirectory() as scratch:
        dataset, wrong, originals = planted(dataset_of(run), Path(scratch))
        found = dgcli.audit_dataset(dataset.folder, backbone=run.record.weights["name"], out=f"{scratch}/audit.html")
        every, labels = np.arange(len(dataset.samples)), np.array(dataset.samples.label)
        features = normalize(load_model(run).network_inputs(dataset, every).load(every).cpu().numpy())
    row_of, first = dict(zip(dataset.samples.path, every, strict=True)), int(1.5 * len(wrong))
    ours = [row_of[suspect["path"]] for suspect in found["suspect_labels"]]
    probe = cross_val_predict(LogisticRegression(C=10, max_iter=1000), features, labels, method="predict_proba")
    rankings = ours, np.argsort(probe[every, labels])
    yield f"Wrong labels, % of {len(wrong)}", *(wilson(np.isin(wrong, ranking[:first])) for ranking in rankings)
    yield "Suspects listed", str(len(ours)), ""

    groups = [{row_of[path] for path in group} for group in found["duplicates"]]
    pairs = [set(pair) for pair in zip(originals, every[-len(originals) :], strict=True)]
    searches = groups, closest_pairs(features, len(groups))
    yield f"Copies, % of {len(pairs)}", *(wilson([any(p <= g for g in search) for p in pairs]) for search in searches)
    yield "Other groups", *(str(sum(not any(p <= g for p in pairs) for g in search)) for search in searches)
