"""Run folders with chosen results, written through the real formats and without training."""

import base64
import io
import json
import zlib
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from dgcli.config.request import Request
from dgcli.runs.folder import RunFolder
from dgcli.runs.records import EXPLANATION_FORMAT, LOG_FORMAT, RESULT_FORMAT, RUN_FORMAT


def dataset(name="pacs", **changes):
    return {
        "name": name,
        "kind": name,
        "protocol": "random",
        "variant": "",
        "fingerprint": "0123456789abcdef",
        "classes": ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"],
        "domains": ["art_painting", "cartoon", "photo", "sketch"],
    } | changes


PACS = dataset()
CUB = dataset("cub-dg", protocol="cub-dg", domains=["Photo", "Cartoon", "Art", "Paint"])
SETTINGS = {
    "backbone": "resnet18.tv_in1k",
    "pretrained": True,
    "frozen": False,
    "steps": 5001,
    "image_size": 224,
    "eval_every": 300,
    "holdout_fraction": 0.2,
    "freeze_bn": True,
    "precision": "fp32",
}
HPARAMS = {"lr": 5e-5, "batch_size": 32, "weight_decay": 0.0, "resnet_dropout": 0.0}


def _write(path, text):
    # Without the rename and fsync of the product, which ten thousand runs would wait for.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def log_line(step, validation, test=None, holdout=None):
    tracked = {} if test is None else {"test": test, "test_holdout": holdout or {}}
    scores = {"validation": {}, "validation_score": validation, "validation_loss": 1 - validation}
    return {"step": step, **scores, "losses": {"loss": 1 - validation}, "centres": {}, "seconds": step / 5, **tracked}


def write_run(
    test=0.5,
    validation=0.9,
    *,
    algorithm="erm",
    target=None,
    sources=None,
    trial=0,
    draw=0,
    seed=None,
    data=PACS,
    preset="ridg-paper",
    settings=None,
    hparams=None,
    overrides=None,
    log=(),
    status="done",
    folder=None,
    root="runs",
    record=None,
    result=None,
):
    """`test` is an accuracy, or by target an accuracy or its metrics. A `status` of None leaves the run unfinished."""
    rest = [name for name in data["domains"] if name not in (sources or ())]
    targets = [target] if isinstance(target, str) else target if target is not None else rest if sources else rest[-1:]
    overrides, settings = overrides or {}, SETTINGS | (settings or {})
    tracked = any("test" in line for line in log)
    request = Request(algorithm, data["name"], tuple(targets), tuple(sources or ()), seed=seed, track_target=tracked)
    content = {
        "request": asdict(request),
        "algorithm": algorithm,
        "algorithm_label": algorithm.upper(),
        "preset": preset,
        "trial": trial,
        "draw": draw,
        "seed": zlib.crc32(repr((algorithm, targets, trial, draw)).encode()) if seed is None else seed,
        "sources": [] if data["protocol"] == "wilds" else sources or [name for name in rest if name not in targets],
        "targets": targets,
        "settings": settings | {name: value for name, value in overrides.items() if name in settings},
        "hparams": HPARAMS | (hparams or {}) | {name: v for name, v in overrides.items() if name not in settings},
        "overrides": overrides,
        "transductive": False,
        "dataset": data,
        "weights": {"name": settings["backbone"], "digest": "0" * 64},
        "environment": {"device": "cpu"},
        "command": f"dgcli train --algo {algorithm} --trial {trial} --draw {draw}",
    } | (record or {})
    name = f"{len(targets)}-{trial}-{draw}-{zlib.crc32(json.dumps(content).encode()):08x}-{content['seed']}"
    run = RunFolder(Path(root, folder or name))
    _write(run.record_file, RUN_FORMAT.format.dumps(content))
    if log:
        _write(run.log_file, "".join(LOG_FORMAT.format.dumps(line, indent=None) + "\n" for line in log))
    if status is not None:
        scores = {name: _scores(test[name] if isinstance(test, dict) else test, data) for name in targets}
        ended = _done(validation, scores) if status == "done" else {"status": status, "error": "The loss was nan."}
        _write(run.result_file, RESULT_FORMAT.format.dumps(ended | (result or {})))
    return run


def _scores(given, data):
    metrics = given if isinstance(given, dict) else {"accuracy": given}
    accuracy, classes = metrics["accuracy"], len(data["classes"])
    right = round(100 * accuracy)
    confusion = [row for k in range(classes) for row in ([k, k, right], [k, (k + 1) % classes, 100 - right])]
    return {"balanced_accuracy": accuracy, "macro_f1": accuracy, "n": 100 * classes, "confusion": confusion} | metrics


def _done(validation, scores):
    accuracies = [one["accuracy"] for one in scores.values()]
    return {
        "status": "done",
        "selected_step": 300,
        "validation_accuracy": validation,
        "validation_score": validation,
        "test_accuracy": sum(accuracies) / len(accuracies) if accuracies else None,
        "test": scores,
        "collapsed": False,
        "seconds": 1.0,
    }


def write_row(accuracies, **options):
    """A run for each trial and target; `accuracies` holds a list for each trial, in domain order."""
    domains = options.get("data", PACS)["domains"]
    return [
        write_run(accuracy, target=target, trial=trial, **options)
        for trial, line in enumerate(accuracies)
        for target, accuracy in zip(domains, line, strict=True)
        if accuracy is not None
    ]


def write_explanation(run, cider=40.0, label="dog", sentence="this bird has a red crown", **changes):
    picture = Image.new("RGB", (64, 48), "teal")
    picture.save(jpeg := io.BytesIO(), "JPEG")
    image = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    names = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr-D")
    summary = {
        "images": 10,
        "domains": run.record.targets,
        "limit": None,
        "scores": dict(zip(names, (90.0, 75.0, 60.0, 48.5, 31.5, 61.5, cider), strict=True)),
        "constant_sentence": "this bird is grey",
        "constant_baseline": dict(zip(names, (91.0, 81.0, 71.0, 60.5, 29.5, 71.5, 23.5), strict=True)),
        "class_baseline": dict(zip(names, (92.0, 82.0, 72.0, 62.5, 32.5, 72.5, 38.5), strict=True)),
        "swapped": dict(zip(names, (89.0, 74.0, 59.0, 47.5, 30.5, 60.5, 35.5), strict=True)),
        "distinct": 0.425,
        "sentence_accuracy": 0.335,
        "human_accuracy": 0.445,
        "samples": [{"image": image, "label": label, "prediction": label, "sentence": sentence}],
    }
    _write(run.explanation_file, EXPLANATION_FORMAT.dumps(summary | changes))
    picture.save(run.explanation_file.with_name("tsne.png"))


def write_domainbed(folder, records, done=True):
    _write(Path(folder, "results.jsonl"), "".join(json.dumps(record, sort_keys=True) + "\n" for record in records))
    if done:
        _write(Path(folder, "done"), "done")
    return Path(folder, "results.jsonl")


def domainbed_record(step, inside, outside, recorded=None, **args):
    """A PACS record whose four domains all score `inside` and `outside`. `recorded` adds hyper-parameters."""
    defaults = {"dataset": "PACS", "algorithm": "ERM", "test_envs": [3], "hparams_seed": 0, "trial_seed": 0, "seed": 0}
    scores = {f"env{i}_{part}_acc": value for i in range(4) for part, value in (("in", inside), ("out", outside))}
    return {"args": defaults | args, "step": step, "hparams": HPARAMS | (recorded or {}), "loss": 0.5, **scores}
