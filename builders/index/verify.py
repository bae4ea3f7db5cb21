"""What becomes of unreadable, truncated and identical images."""

from dataclasses import replace
from itertools import compress
from statistics import median_low
from typing import Any

import numpy as np

from builders.index.folder import OWNED_MARKER, UNREADABLE
from dgcli.core.errors import UserError
from dgcli.core.files import write_text
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.dataset.inspection import Findings, inspect
from dgcli.dataset.intensity import LEAST_CONTRAST, choose_scale
from dgcli.dataset.manifest import Dataset, Samples, Scale

_LISTED = 50
_EXAMPLES = 3


def verified(dataset: Dataset, *, verify: bool, skip_bad: bool) -> tuple[Dataset, np.ndarray, np.ndarray]:
    """The dataset without the images that were skipped; and the `FILE` record and pixels' digest of each other."""
    findings = inspect(dataset, verify=verify)
    paths = dataset.samples.path
    truncated = [paths[index] for index in sorted(findings.truncated)]
    if truncated:
        warn(f"{counted(len(truncated), 'truncated image')} will load only in part: {first_few(truncated)}")
    skipped = _report_unreadable(dataset, findings, skip_bad)
    scale = choose_scale(findings.extents.values())
    _report_appearance(paths, findings, scale)
    kept = np.ones(len(paths), bool)
    kept[list(findings.unreadable)] = False
    if skipped:
        dataset = _without(dataset, kept.tolist())
    notes = {"skipped": skipped, "truncated": truncated, "identical": _identical(dataset, findings.contents[kept])}
    provenance = {**dataset.provenance, **notes}
    if verify:
        dataset = replace(dataset, image_size=next(iter(findings.sizes)) if len(findings.sizes) == 1 else None)
        provenance["median_pixels"] = median_low(width * height for width, height in findings.sizes.elements())
    if any(extent.range_on(scale) != extent.range_on(None) for extent in findings.extents.values()):
        provenance["rescaled"] = True
    return replace(dataset, scale=scale, provenance=provenance), findings.files[kept], findings.contents[kept]


def _report_appearance(paths: list[str], findings: Findings, scale: Scale | None) -> None:
    for kind, extremes in vars(scale or Scale()).items():
        if extremes:
            say(f"In {kind} images of more than 8 bits, {extremes[0]:g} is read as black and {extremes[1]:g} as white.")
    faint = [index for index, extent in findings.extents.items() if extent.levels_on(scale) < LEAST_CONTRAST]
    problems = {
        "No contrast, as if blank, black or on another scale than the rest": findings.no_contrast + faint,
        "Several pages, of which only the first is used": findings.more_pages,
    }
    for problem, indices in problems.items():
        if indices:
            warn(f"{problem}, in {counted(len(indices), 'image')}: {first_few([paths[i] for i in sorted(indices)])}")


def _report_unreadable(dataset: Dataset, findings: Findings, skip_bad: bool) -> list[str]:
    bad = {dataset.samples.path[index]: reason for index, reason in sorted(findings.unreadable.items())}
    if not bad:
        return []
    lines = [f"  {path}: {reason}" for path, reason in bad.items()]
    if len(lines) > _LISTED and (dataset.folder / OWNED_MARKER).exists():
        write_text(dataset.folder / UNREADABLE, "\n".join(lines) + "\n")
        lines[_LISTED:] = [f"  ... all are listed in {dataset.folder / UNREADABLE}"]
    report = f"{counted(len(bad), 'image')} in {dataset.root} cannot be read:\n" + "\n".join(lines)
    if len(bad) == len(dataset.samples):
        raise UserError(f"{report}\nThat is all of them. Check the paths and the files.")
    if not skip_bad:
        raise UserError(f"{report}\nReplace or remove them, or add --skip-bad to continue without them.")
    warn(f"{report}\nContinuing without them.")
    return list(bad)


def _without(dataset: Dataset, kept: list[bool]) -> Dataset:
    columns: dict[str, Any] = {
        key: list(compress(column, kept)) for key, column in vars(dataset.samples).items() if isinstance(column, list)
    }
    extra = {key: list(compress(column, kept)) for key, column in dataset.samples.extra.items()}
    note = "" if dataset.kind == "folder" else f"without {counted(kept.count(False), 'unreadable image')}"
    variant = "; ".join(filter(None, (dataset.variant, note)))
    return replace(dataset, samples=Samples(**columns, extra=extra), variant=variant)


def _identical(dataset: Dataset, contents: np.ndarray) -> dict[str, int]:
    """Warn of images that leak between domains or splits or that contradict each other, and count them."""
    samples = dataset.samples
    _, first, picture = np.unique(contents, return_index=True, return_inverse=True)
    checks: list[tuple[str, str, list[Any] | None]] = [
        ("domains", "in two domains, which flatters a test on either", samples.domain),
        ("labels", "under two labels", samples.label),
        ("splits", "in two splits", samples.split if dataset.protocol == "given" else None),
    ]
    counts = {}
    for key, where, column in checks:
        values = np.asarray(column or [0] * len(samples))
        copies = np.flatnonzero(values != values[first[picture]])
        copies = np.sort(copies[np.unique(picture[copies], return_index=True)[1]])
        counts[key] = len(copies)
        if len(copies):
            pairs = "; ".join(f"{samples.path[first[picture[i]]]} = {samples.path[i]}" for i in copies[:_EXAMPLES])
            warn(f"Found {counted(len(copies), 'identical image')} {where}. For example: {pairs}")
    return counts
