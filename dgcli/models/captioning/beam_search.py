"""Choosing the sentence to show: beam search, of which greedy decoding is the width-1 case."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dgcli.data.texts import END, UNKNOWN
from dgcli.models.captioning.explainer import MAX_WORDS, Explainer, Sentences

_BATCH = 64
_PLAUSIBLE_SHARE = 0.1


@dataclass(frozen=True)
class BeamOptions:
    beam: int = 1
    block_repeats: bool = False
    """No word again within two places (as in "red and red"), and no three words in a row twice."""
    rerank: float = 0.0
    """The weight of the sentence classifier's log-probability of the class, beside the mean one of the words."""
    guidance: float = 0.0
    """How much to prefer words that are likelier for this image than for a blank one (Ho and Salimans, 2022)."""


@torch.no_grad()
def decode(explainer: Explainer, features: Tensor, labels: Tensor, decoding: BeamOptions) -> list[str]:
    sentences = []
    for batch_features, batch_labels in zip(features.split(_BATCH), labels.split(_BATCH), strict=True):
        condition = explainer.condition(explainer.projection(batch_features), batch_labels)
        candidates, totals = _beam_search(explainer, condition, decoding)
        merit = totals / candidates.lengths
        if decoding.rerank:
            wanted = batch_labels.repeat_interleave(decoding.beam)[:, None]
            merit += decoding.rerank * explainer.sentence_classifier(candidates).log_softmax(1).gather(1, wanted)[:, 0]
        best = merit.view(-1, decoding.beam).argmax(1) + decoding.beam * torch.arange(
            len(condition), device=merit.device
        )
        sentences += [explainer.vocabulary.decode(tokens) for tokens in candidates.tokens[best].tolist()]
    return sentences


def _beam_search(explainer: Explainer, condition: Tensor, decoding: BeamOptions) -> tuple[Sentences, Tensor]:
    """`beam` sentences for each row of `condition`, one after another, with their log-probabilities."""
    count, beam = len(condition), decoding.beam
    condition = condition.repeat_interleave(beam, 0)
    copies = 2 if decoding.guidance else 1
    condition = torch.cat([condition, torch.zeros_like(condition)][:copies])
    word, state = explainer.start(condition)
    word = word[: count * beam]
    totals = condition.new_full((count, beam), -torch.inf)
    totals[:, 0] = 0
    tokens = word.new_zeros(count * beam, 0)
    ended = torch.zeros_like(word, dtype=torch.bool)
    first_rows = torch.arange(count, device=word.device)[:, None] * beam
    for position in range(MAX_WORDS):
        logits, state = explainer.next_word(word.repeat(copies), condition, state)
        scores = logits.log_softmax(1)
        if decoding.guidance:
            scores = _guided(scores, tokens, decoding.guidance)
        scores[:, UNKNOWN] = -torch.inf
        if position == 0:
            scores[:, END] = -torch.inf
        if decoding.block_repeats and position:
            _block_repeats(scores, tokens)
        scores[ended] = -torch.inf
        scores[ended, END] = 0
        totals, chosen = (totals.view(-1, 1) + scores).view(count, -1).topk(beam)
        parents, word = (chosen // scores.shape[1] + first_rows).flatten(), (chosen % scores.shape[1]).flatten()
        word = word.masked_fill(totals.flatten().isinf(), END)  # a small vocabulary may not fill the beam
        rows = torch.cat([parents, parents + len(parents)][:copies])
        state = (state[0][rows], state[1][rows], state[2][rows], state[3][rows])
        tokens = torch.cat([tokens[parents], word[:, None]], 1)
        ended = word == END
        if ended.all():
            break
    return Sentences(tokens, ((tokens != END).sum(1) + 1).clamp(max=tokens.shape[1])), totals.flatten()


def _guided(scores: Tensor, tokens: Tensor, guidance: float) -> Tensor:
    """`scores` are those given the image, then those given a blank. Only new and plausible words are favoured:
    otherwise the rarest word about the class wins, again and again.
    """
    scores, blank = scores.chunk(2)
    favoured = (scores >= scores.amax(1, keepdim=True) + math.log(_PLAUSIBLE_SHARE)).scatter_(1, tokens, False)
    gain = scores - blank
    return (scores + guidance * torch.where(favoured, gain, gain.clamp(max=0))).log_softmax(1)


def _block_repeats(scores: Tensor, tokens: Tensor) -> None:
    scores.scatter_(1, tokens[:, -2:], -torch.inf)
    if tokens.shape[1] > 2:
        seen = (tokens[:, :-2] == tokens[:, -2:-1]) & (tokens[:, 1:-1] == tokens[:, -1:])
        scores.scatter_(1, tokens[:, 2:].masked_fill(~seen, UNKNOWN), -torch.inf)
