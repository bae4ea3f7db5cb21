"""`dgcli adapt`: from a run and a site's images to a new run."""

import importlib
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

import torch

from dgcli.adaptation import estimates
from dgcli.adaptation.evidence import Evidence
from dgcli.adaptation.methods import LABELS, auto
from dgcli.adaptation.saving import save_adapted_run
from dgcli.adaptation.site import Site, read_site, target_site
from dgcli.core.devices import explaining_memory_errors, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.files import digest_of, file_digest
from dgcli.core.log import say, warn
from dgcli.core.messages import counted
from dgcli.core.names import as_names, choose
from dgcli.core.paths import StrPath, as_paths, runs_dir
from dgcli.inference.calibration import Calibration
from dgcli.inference.loading import load_model
from dgcli.models.model import Model
from dgcli.runs.folder import RunFolder, find_run
from dgcli.runs.records import Adapted, ExpectedAccuracy, Result, Scores, SiteFiles

_UNLABELLED_IMAGES = 500
_UNLABELLED_PER_CLASS = 20
"""More than the larger of these would take longer, and tell little more."""
_FEWEST_LABELS_TO_CALIBRATE = 10


class Adaptation(TypedDict):
    """The result of `adapt`. docs/deploying.md describes each key."""

    run: str
    adapted_from: str
    method: str
    reason: str
    changed: float
    images: int
    labelled: int
    class_shares: dict[str, float]
    expected: ExpectedAccuracy | None
    test: dict[str, Scores]


@restoring_torch_state()
@explaining_memory_errors()
def adapt(
    run: StrPath,
    paths: StrPath | Iterable[StrPath] = (),
    *,
    labelled: StrPath | None = None,
    out: StrPath | None = None,
    method: str = "auto",
    skip_bad: bool = False,
    columns: str | Sequence[str] = (),
    encoding: str | None = None,
    device: str = "auto",
) -> Adaptation:
    """Fits a run's model to one site, and saves it as a new run. Returns what `--json` prints.

    Args:
        paths: The site's unlabelled images, or folders of them. Without any images, the site is the run's own target.
        labelled: A folder of `class/image`, or a table of paths and labels.
        out: The new run's folder. By default, one under `runs/`.
        method: `auto`, or a published method, which takes no labels.
        columns, encoding: How to read the table, as for `prepare`.
    """
    started = time.monotonic()
    original = find_run(run)
    method = choose(method, LABELS, "way to adapt")
    if labelled and method != "auto":
        raise UserError(f"{LABELS[method]} takes no labels. Leave out --labelled, or --method.")
    files = SiteFiles(
        paths=[str(path) for path in as_paths(paths)],
        labelled=str(Path(labelled)) if labelled else None,
        skip_bad=skip_bad,
        columns=list(as_names(columns)),
        encoding=encoding,
    )
    model = load_model(original, device)
    calibration = _check_adaptable(original, model)
    most_unlabelled = max(_UNLABELLED_IMAGES, _UNLABELLED_PER_CLASS * len(model.classes))
    site = target_site(original) if files.are_the_target else read_site(original, files, most_unlabelled)

    digest = _identity(original, method, site)
    new = RunFolder(Path(out) if out else runs_dir() / f"{original.path.resolve().name}-adapted-{digest[:6]}")
    with new.claimed():
        if new.record_file.exists() and not (new.record.adapted and new.record.adapted.digest == digest):
            raise UserError(f"{new.path} holds another run. Choose another --out.")
        if new.result() is None:
            labels = int(site.is_labelled.sum())
            say(f"Adapting {original.path} to {counted(len(site.rows), 'image')}, {labels:,} of them labelled")
            evidence = Evidence(original, model, calibration, site)
            warnings = estimates.doubts_about_site(evidence)
            for warning in warnings:
                warn(warning)
            adapted, calibration = _adapt(evidence, method, files, digest)
            save_adapted_run(new, evidence, adapted, calibration, warnings, started)
    return _summary(new)


def _check_adaptable(run: RunFolder, model: Model) -> Calibration:
    """Returns the run's calibration, which stands for its sources."""
    if run.record.adapted:
        raise UserError(
            f"{run.path} has been adapted already. Adapt {run.record.adapted.run} again, with all the site's images."
        )
    if model.architecture.support or model.architecture.summary != "none":
        raise UserError(f"{run.record.label} adapts to each batch by itself. Train with another method to use adapt.")
    if model.network.own_head is not None:
        raise UserError(f"{run.record.label} has a predict of its own, and adapt needs a linear head. Use another run.")
    calibration = Calibration.of(run, model)
    if calibration is None:
        raise UserError(f"{run.path} has no record of its sources. Use it once beside its dataset.")
    return calibration


def _identity(run: RunFolder, method: str, site: Site) -> str:
    return digest_of([file_digest(run.model_file), method, site.digests[:, 1].tobytes().hex(), site.labels.tolist()])


def _adapt(evidence: Evidence, method: str, files: SiteFiles, digest: str) -> tuple[Adapted, Calibration]:
    """Changes the model in place. Returns the record of that, and the model's new calibration."""
    site = evidence.site
    classes = evidence.model.classes
    labels = site.labels[site.is_labelled]
    before = evidence.logits.argmax(1)
    if method == "auto":
        choice = auto.adapt(evidence)
    else:
        importlib.import_module(f"dgcli.adaptation.methods.{method}").adapt(evidence)
        choice = auto.Choice(method, "It was asked for.")
    logits = evidence.logits
    if not logits.isfinite().all():
        raise UserError(f"{LABELS[method]} diverged on these images, so nothing was saved. Try another --method.")

    calibration = evidence.calibration
    expected = None
    if choice.held_out_logits is not None:
        expected = estimates.expected_accuracy(labels, choice.held_out_logits, classes)
        if len(labels) >= _FEWEST_LABELS_TO_CALIBRATE:
            calibration = calibration.with_labels(choice.held_out_logits, torch.from_numpy(labels))
    changed = (logits.argmax(1) != before).float().mean().item()
    if choice.method != "none" or len(labels):
        if choice.held_out_logits is not None:  # the model is surer of the images that it learnt
            logits[site.is_labelled] = choice.held_out_logits
        calibration = calibration.for_site(evidence.features, logits)
    adapted = Adapted(
        run=str(evidence.run.path),
        files=files,
        digest=digest,
        asked=method,
        method=choice.method,
        reason=choice.reason,
        changed=changed,
        images=len(site.rows),
        labelled=len(labels),
        class_shares=estimates.class_shares(evidence.logits, classes),
        expected=expected,
    )
    return adapted, calibration


def _summary(run: RunFolder) -> Adaptation:
    adapted = run.record.adapted
    result = run.result()
    assert adapted and isinstance(result, Result)
    return {
        "run": str(run.path),
        "adapted_from": adapted.run,
        "method": adapted.method,
        "reason": adapted.reason,
        "changed": adapted.changed,
        "images": adapted.images,
        "labelled": adapted.labelled,
        "class_shares": adapted.class_shares,
        "expected": adapted.expected,
        "test": result.test,
    }
