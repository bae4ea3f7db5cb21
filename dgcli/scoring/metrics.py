"""The caption metrics of the COCO evaluation."""

import itertools
from collections.abc import Mapping, Sequence

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.scoring.java import HOW_TO_GET_JAVA, JavaFailed
from dgcli.scoring.meteor import meteor_running
from dgcli.scoring.overlap import overlap_scores
from dgcli.scoring.tokens import simple_tokens, stanford_tokens

METRICS = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr-D")


def score_sentences(
    candidate_sets: Sequence[Mapping[str, str]], references: Mapping[str, Sequence[str]], *, meteor: bool = True
) -> list[dict[str, float | None]]:
    """Score each set of candidates, times 100. METEOR is None if it was not asked for or Java does not work.

    All sets describe the same images. References of other images take no part, not even in CIDEr-D's word weights.
    """
    if not candidate_sets:
        return []
    images = _images(candidate_sets, references)
    groups = [*(references[image] for image in images), *([found[i] for i in images] for found in candidate_sets)]
    sentences = list(itertools.chain(*groups))
    try:
        tokens = iter(stanford_tokens(sentences))
    except JavaFailed as error:
        left_out = "METEOR is left out, and a" if meteor else "A"
        warn(
            f"{error}. {left_out} simple tokeniser stands in for Stanford's, so scores can differ slightly from "
            f"published ones. {HOW_TO_GET_JAVA} to get both."
        )
        tokens, meteor = iter(simple_tokens(sentences)), False
    tokenised = [list(itertools.islice(tokens, len(group))) for group in groups]
    scores = _all_scores(tokenised[len(images) :], tokenised[: len(images)], meteor)
    return [{name: 100 * row[name] if name in row else None for name in METRICS} for row in scores]


def _images(candidate_sets: Sequence[Mapping[str, str]], references: Mapping[str, Sequence[str]]) -> list[str]:
    images = list(candidate_sets[0])
    if not images:
        raise UserError("There are no sentences to score.")
    if any(found.keys() != candidate_sets[0].keys() for found in candidate_sets):
        raise UserError("Sets of candidates that are scored together must describe the same images.")
    if lacking := [image for image in images if not references.get(image)]:
        raise UserError(
            f"{len(lacking):,} of the {len(images):,} candidates have no reference sentence, such as {lacking[0]!r}. "
            "Check that both sides use the same image ids."
        )
    return images


def _all_scores(candidate_sets: list[list[str]], references: list[list[str]], meteor: bool) -> list[dict[str, float]]:
    scores = None
    if meteor:
        try:
            with meteor_running(candidate_sets, references) as wait_for_meteor:
                scores = overlap_scores(candidate_sets, references)
                return [{**row, "METEOR": value} for row, value in zip(scores, wait_for_meteor(), strict=True)]
        except JavaFailed as error:
            warn(f"{error}. METEOR is left out. {HOW_TO_GET_JAVA} and check that `java -version` works.")
    return scores or overlap_scores(candidate_sets, references)
