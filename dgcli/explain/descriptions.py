"""Runs Grad-CAM and the occlusion test on the gallery's images, and builds every image's `Description`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.core.progress import progress
from dgcli.data.batching import in_batches
from dgcli.data.transforms import Box
from dgcli.explain import wording
from dgcli.explain.because import JointOcclusion, Occlusion, OcclusionTest, choose_points, distinct_reasons
from dgcli.explain.heatmaps import GradCam
from dgcli.explain.narrator import Narration, PlacedPhrase
from dgcli.explain.results import Because, Claim, Description, Place, Region, Reliance, Together
from dgcli.explain.subjects import Subjects
from dgcli.inference.predict import top_guesses
from dgcli.models.model import Model
from dgcli.models.patch_grid import SIDE

_TOP_CLASSES = 3
_BATCH_SIZE = 8
_MAX_REASONS = 2


@dataclass(frozen=True)
class Examination:
    """What Grad-CAM and the occlusion test found in one image."""

    runner_up: int
    margin: float
    heat: Tensor | None
    occlusions: list[Occlusion]
    """The claims' regions come first. Empty for a model that cannot be tested."""
    together: JointOcclusion | None


def examine(
    model: Model,
    occlusion_test: OcclusionTest | None,
    subjects: Subjects,
    narration: Narration,
    rows: np.ndarray,
    *,
    against: int | None,
    reliance: Reliance | None,
) -> dict[int, Examination]:
    """Examines the images in `rows`. The class `against` replaces the runner-up wherever it is not the prediction."""
    predicted = subjects.predicted
    runners_up = subjects.logits.topk(2).indices[:, 1]
    if against is not None:
        runners_up = torch.where(predicted == against, runners_up, against)
    margins = subjects.logits.amax(1) - subjects.logits.gather(1, runners_up[:, None])[:, 0]
    grad_cam = GradCam(model)
    shortcuts = [shortcut["point"] for shortcut in reliance["shortcuts"] if shortcut["point"]] if reliance else []

    examinations = {}
    with progress("Testing the reasons", len(rows)) as meter:
        for batch in in_batches(rows, _BATCH_SIZE):
            pixels = subjects.pixels(batch)
            maps = grad_cam.heat_maps(pixels, predicted[batch], runners_up[batch])
            if maps:
                heat, contrast = (F.adaptive_avg_pool2d(values.cpu(), SIDE).flatten(1) for values in maps)
            else:
                heat = contrast = torch.zeros(len(batch), SIDE**2)
            for index, row in enumerate(batch.tolist()):
                runner_up = int(runners_up[row])
                occlusions = []
                together = None
                if occlusion_test:
                    given = torch.tensor([*(claim.point for claim in narration.claims(row)), *shortcuts]).view(-1, 2)
                    points = choose_points(given, contrast[index], heat[index] + narration.part_coverage(row))
                    occlusions = occlusion_test(pixels[index], points, int(predicted[row]), runner_up)
                    if not any(occlusion.decisive for occlusion in occlusions):
                        together = occlusion_test.together(pixels[index], occlusions, int(predicted[row]), runner_up)
                heat_map = maps[0][index].cpu() if maps else None
                examinations[row] = Examination(runner_up, float(margins[row]), heat_map, occlusions, together)
                meter.advance()
    return examinations


def describe(
    model: Model, subjects: Subjects, narration: Narration, examinations: dict[int, Examination], *, as_in_gvrt: bool
) -> list[Description]:
    """Returns a description of every image. `as_in_gvrt` words the explanations as that paper does."""
    descriptions = []
    for row, guesses in enumerate(top_guesses(model.classes, subjects.logits, _TOP_CLASSES)):
        prediction = guesses[0]["label"]
        sentence = narration.sentences[row] if narration.sentences else None
        claims = narration.claims(row)
        occlusions = examinations[row].occlusions if row in examinations else []
        window = subjects.window(row) if claims or occlusions else (0, 0, 1, 1)  # finding it can mean reading the file
        description = Description(
            path=subjects.names[row],
            label=None if subjects.labels is None else model.classes[subjects.labels[row]],
            prediction=prediction,
            top=guesses,
            sentence=sentence,
            claims=[_claim(claim, window) for claim in claims],
            because=None,
            explanation=wording.untested(prediction, sentence),
        )
        if occlusions:
            phrases: list[str | None] = [claim.phrase for claim in claims]
            phrases += [narration.phrase_at(row, occlusion.point) for occlusion in occlusions[len(claims) :]]
            regions = [_region(*pair, window) for pair in zip(phrases, occlusions, strict=True)]
            _add_reasons(description, regions, examinations[row], model.classes)
        if as_in_gvrt and sentence:
            description["explanation"] = wording.as_in_gvrt(prediction, sentence)
        descriptions.append(description)
    return descriptions


def _add_reasons(description: Description, regions: list[Region], examination: Examination, classes: list[str]) -> None:
    """Enters the results of the occlusion test, which `regions` has in the order of the examination."""
    claims = description["claims"]
    alone = distinct_reasons(examination.occlusions, len(claims))[:_MAX_REASONS]
    for index in alone:
        regions[index]["reason"] = True
    for claim, region in zip(claims, regions, strict=False):
        claim["reason"] = region["reason"]

    by_drop = sorted(range(len(regions)), key=lambda index: -regions[index]["fall"])
    joint = examination.together
    together = None
    if joint:
        positions = [by_drop.index(index) for index in joint.regions]
        together = Together(regions=positions, fall=joint.drop, elsewhere=joint.drop_elsewhere)
    runner_up = classes[examination.runner_up]
    ranked = [regions[index] for index in by_drop]
    description["because"] = Because(rival=runner_up, lead=examination.margin, regions=ranked, together=together)
    reasons = [regions[index] for index in (joint.regions if joint else alone)]
    description["explanation"] = wording.tested(
        description["prediction"], runner_up, reasons, description["sentence"], together=bool(joint)
    )


def _place(point: tuple[float, float], window: Box) -> Place:
    """Converts a point in what the model sees to one in the whole image."""
    x, y = point
    left, top, right, bottom = window
    return {"x": round(left + x * (right - left), 4), "y": round(top + y * (bottom - top), 4)}


def _claim(placed: PlacedPhrase, window: Box) -> Claim:
    place = _place(placed.point, window)
    return {"phrase": placed.phrase, **place, "confidence": round(placed.confidence, 4), "reason": None}


def _region(phrase: str | None, occlusion: Occlusion, window: Box) -> Region:
    return {
        "phrase": phrase,
        **_place(occlusion.point, window),
        "fall": occlusion.drop,
        "elsewhere": occlusion.drop_elsewhere,
        "reason": False,
    }
