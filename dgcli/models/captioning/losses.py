"""The three losses that train an explainer, for GVRT and for a generator fitted afterwards."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgcli.data.augment import upload
from dgcli.models.captioning.explainer import Explainer, Sentences


class TokenTable:
    """Training sentences as tokens, handed out in batches no longer than their longest."""

    def __init__(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        self.tokens, self.lengths = tokens, lengths

    def batch(self, numbers: np.ndarray, device: torch.device) -> Sentences:
        lengths = self.lengths[numbers]
        return Sentences(upload(self.tokens[numbers, : lengths.max()], device), upload(lengths, device))


def word_loss(explainer: Explainer, captions: Sentences, condition: Tensor) -> Tensor:
    log_probabilities, _ = explainer.read(captions, condition)
    return -log_probabilities.sum() / captions.lengths.sum()


def sentence_class_loss(explainer: Explainer, captions: Sentences, labels: Tensor) -> Tensor:
    return F.cross_entropy(explainer.sentence_classifier(captions), labels)


@dataclass(frozen=True)
class Reinforced:
    loss: Tensor
    reward: Tensor
    last_state: Tensor


def reinforce(
    explainer: Explainer, sampled: Sentences, condition: Tensor, labels: Tensor, baseline: bool
) -> Reinforced:
    """A loss whose gradient estimates that of minus the expected reward.

    The baseline is the mean reward of the other sentences, which lowers the variance and adds no bias.
    """
    log_probabilities, last_state = explainer.read(sampled, condition)
    with torch.no_grad():
        reward = explainer.sentence_classifier(sampled).softmax(1).gather(1, labels[:, None])[:, 0]
    advantage = reward - (reward.sum() - reward) / (len(reward) - 1) if baseline and len(reward) > 1 else reward
    return Reinforced(-(advantage * log_probabilities.sum(1)).mean(), reward.mean(), last_state)
