"""The model search's frozen candidates: which backbone, where the head starts, and how firmly it is held there."""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from dgcli.auto import candidates
from dgcli.auto.probes import cross_validated_logits
from dgcli.auto.scoreboard import Score, Scoreboard
from dgcli.auto.tunables import forward_gmacs
from dgcli.config.run_config import AUTO
from dgcli.core.errors import UserError
from dgcli.data.transforms import Preprocessing
from dgcli.models.backbone_names import JOIN
from dgcli.models.backbones import identity_of
from dgcli.models.backbones.joined import part_specs
from dgcli.models.class_names import are_words, has_text_tower, name_directions
from dgcli.models.frozen import FeatureExtractor
from dgcli.models.hub import Unloadable

ENOUGH = 0.97
"""At this accuracy on left-out sources, nothing dearer is tried."""

_L2_SP_STRENGTHS = (10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_SCREENING_IMAGES = 240
_SCREENING_IMAGES_PER_CLASS = 8
_FEWEST_IMAGES_PER_CLASS = 3
_FEWEST_IMAGES = 60
_SCREENING_SHARE = 0.12
"""Of the budget, for each backbone."""
_EXTRACTION_SHARE = 0.7
"""Of the minutes that the user gave, for the features of all the images."""
_LOADING_SECONDS_PER_GMAC = 0.8
_SECOND_LOOK_LEAD = 0.02


def screen(board: Scoreboard, baseline: Score | None) -> list[Score]:
    """Scores frozen backbones on a part of the sample, the cheapest first, for as long as a dearer one is promising.

    Args:
        baseline: The best probe on a small network that could be fine-tuned. If there is one, this may try nothing.
    """
    config = board.config
    if config.backbone != AUTO:
        if baseline and not _is_affordable(board, config.backbone):
            return []
        count = _screening_images(board, config.backbone) if baseline else len(board.sample.rows)
        return [_score(board, config.backbone, count)]

    scores: list[Score] = []
    for names in (*candidates.FROZEN, *(candidates.FROZEN_ON_A_GPU if board.device.type == "cuda" else ())):
        score = _score_first_usable(board, [name for name in names if _is_affordable(board, name)])
        if score is None:
            continue
        scores.append(score)
        # Where a large web model is behind a small network's patches, the images are unlike the web's.
        if score.accuracy >= ENOUGH or (baseline and board.is_clearly_better(baseline, than=score)):
            return scores
    if len(scores) > 1 and config.augmentation != "rxrx1":
        pair = [scores[0], scores[-1]]
        name = JOIN.join(score.candidate.backbone for score in pair)
        if _is_affordable(board, name):
            scores.append(_score(board, name, min(score.candidate.images for score in pair), is_paid=True))
    if not scores and not baseline:
        scores = list(filter(None, [_score_first_usable(board, [candidates.FROZEN[-1][-1]])]))
    return scores


def choose(board: Scoreboard, screened: list[Score]) -> Score:
    """Scores the leading backbones on the whole sample, and returns the cheapest that ties with the best.

    Joining two more than doubles the time of every prediction, so it must win clearly.
    """
    cheapest = board.first_that_ties(screened)
    best = max(screened, key=lambda score: score.accuracy)
    finalists = [cheapest, best] if best.accuracy > cheapest.accuracy + _SECOND_LOOK_LEAD else [cheapest]
    count = len(board.sample.rows)
    scores = [
        score if score.candidate.images == count else _score(board, score.candidate.backbone, count)
        for score in finalists
    ]
    return board.first_that_ties(scores)


def _score_first_usable(board: Scoreboard, names: list[str]) -> Score | None:
    for name in names:
        if name in board.unloadable:
            continue
        try:
            return _score(board, name, _screening_images(board, name))
        except Unloadable as error:
            board.note_unloadable(name, error)
    return None


def _gmacs(board: Scoreboard, name: str) -> float:
    try:
        return forward_gmacs(name, board.config.image_size)
    except UserError:  # scoring it says why
        return 0


def _screening_images(board: Scoreboard, name: str) -> int:
    classes = len(board.sample.classes)
    wanted = max(_SCREENING_IMAGES, _SCREENING_IMAGES_PER_CLASS * classes)
    fewest = max(_FEWEST_IMAGES, _FEWEST_IMAGES_PER_CLASS * classes)
    affordable = board.budget.images_within(_SCREENING_SHARE, _gmacs(board, name))
    return min(len(board.sample.rows), wanted, max(affordable, fewest))


def _is_affordable(board: Scoreboard, name: str) -> bool:
    """Returns whether the backbone's features of all the images fit into the minutes that the user gave, if any."""
    if board.config.minutes is None:
        return True
    images = board.sample.source_images + board.sample.expected_target_images
    return images <= board.budget.images_within(_EXTRACTION_SHARE, _gmacs(board, name))


def _score(board: Scoreboard, name: str, count: int, *, is_paid: bool = False) -> Score:
    """Returns the score of the backbone's best head on the first `count` images. `is_paid`: its parts have run."""
    config = board.config
    dataset = config.dataset
    preprocessing = Preprocessing(config.image_size, config.augmentation, (), (), dataset.scale)
    try:
        extractor = FeatureExtractor.named(name, config.image_size, config.pretrained, board.device, config.precision)
    except UserError as error:
        raise Unloadable(str(error)) from error.__cause__
    directions = _name_directions(board, extractor)

    def compute() -> Score:
        extractor.choose_runtimes(config.runtime, dataset)
        rows = board.sample.rows[:count]
        # `explain` reads the patches of the backbone with the finest grid, which the first is not.
        keep_patches = bool(dataset.captions) and name not in candidates.FROZEN[0]
        features = extractor.features(dataset, preprocessing, rows, board.workers, keep_patches=keep_patches)
        return _best_head(board, name, features.load(rows).cpu(), directions)

    if not is_paid:
        gmacs = _gmacs(board, name)
        board.budget.spent += board.budget.of_images(count, gmacs) + _LOADING_SECONDS_PER_GMAC * gmacs
    head = [config.head_init, config.l2_sp, directions is not None, config.prompts, dataset.class_texts]
    key = [name, identity_of(name), extractor.digest, count, asdict(preprocessing), config.runtime, head]
    return board.record(board.measure(key, Score, compute))


def _name_directions(board: Scoreboard, extractor: FeatureExtractor) -> Tensor | None:
    """Returns the text embeddings of the sample's classes, if the head may start from them."""
    config = board.config
    classes = config.dataset.classes
    can_read = config.pretrained and any(map(has_text_tower, part_specs(extractor.spec)))
    is_required = config.head_init == "class-names"
    is_wanted = is_required or (config.head_init == AUTO and (bool(config.prompts) or are_words(classes)))
    if config.prompts and config.backbone != AUTO and not can_read:
        board.warnings.append(f"prompts has no effect, since {config.backbone} has no pretrained text tower.")
    if not (can_read and is_wanted):
        return None
    try:
        directions = name_directions(extractor.spec, config.dataset, config.prompts, extractor.device)
    except UserError as error:
        if is_required:
            raise
        board.warnings.append(f"The class names are not used, since the text tower cannot be loaded: {error}")
        return None
    return directions[[classes.index(name) for name in board.sample.classes]]


def _best_head(board: Scoreboard, backbone: str, features: Tensor, directions: Tensor | None) -> Score:
    """Returns the head with the lowest held-out loss, which tells heads apart even where few images are wrong.

    The strongest L2-SP wins a tie.
    """
    config = board.config
    sample = board.sample
    positions = np.arange(len(features))
    strengths = _L2_SP_STRENGTHS if config.l2_sp is None else (config.l2_sp,)
    starts = {}
    if directions is None or config.head_init != "class-names":
        starts[False] = torch.zeros(len(sample.classes), features.shape[1])
    if directions is not None:
        starts[True] = directions

    scores = []
    for from_names, start in starts.items():
        all_logits = cross_validated_logits(
            features, sample.labels[positions], sample.folds[positions], start, strengths, config.is_balanced
        )
        for strength, logits in zip(strengths, all_logits, strict=True):
            scores.append(board.score(logits, positions, backbone=backbone, class_names=from_names, l2_sp=strength))
    return board.first_that_ties(scores, by_loss=True)
