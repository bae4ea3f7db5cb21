"""Scores the sentences. Caption metrics reward a bland sentence, so each score comes with baselines."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from dgcli.core.seeds import seeded_rng
from dgcli.data.texts import Corpus, words_of
from dgcli.explain.claims.consensus import Consensus
from dgcli.explain.claims.grammar import tokens_of
from dgcli.explain.results import UNSCORED, Quality
from dgcli.scoring.metrics import score_sentences

_MIN_REFERENCE_WORDS = 6
_MAX_CLASSIFIER_WEIGHTS = 4_000_000


def measure(
    sentences: Sequence[str],
    references: Sequence[Sequence[str]],
    labels: Sequence[int],
    predicted: Sequence[int],
    corpus: Corpus,
    dataset_labels: np.ndarray,
    *,
    meteor: bool = True,
) -> Quality:
    """Scores the sentences and three baselines, on the images that have references.

    Args:
        sentences: One for each image, as in `references`, `labels` and `predicted`.
        corpus: The training captions, from which the baselines are made.
        dataset_labels: The class of every image of the dataset, by the indices that `corpus` uses.
    """
    rows = [row for row, captions in enumerate(references) if captions]
    if not rows:
        return UNSCORED
    constant = _commonest_sentence(corpus)
    class_caption = class_captions(corpus, dataset_labels)
    partner = swapped_rows(rows, predicted)
    classifier = _SentenceClassifier(corpus, dataset_labels)
    scores, class_scores, swapped_scores, constant_scores = score_sentences(
        [
            {str(row): sentences[row] for row in rows},
            {str(row): class_caption.get(predicted[row], constant) for row in rows},
            {str(row): sentences[partner[row]] for row in rows},
            {str(row): constant for row in rows},
        ],
        {str(row): filter_references(references[row]) for row in rows},
        meteor=meteor,
    )
    human_captions = [caption for row in rows for caption in references[row]]
    human_labels = [labels[row] for row in rows for _ in references[row]]
    return {
        "scores": scores,
        "class_baseline": class_scores,
        "swapped": swapped_scores,
        "constant_sentence": constant,
        "constant_baseline": constant_scores,
        "distinct": len({sentences[row] for row in rows}) / len(rows),
        "sentence_accuracy": classifier.accuracy([sentences[row] for row in rows], [labels[row] for row in rows]),
        "human_accuracy": classifier.accuracy(human_captions, human_labels),
    }


def beats_constant(quality: Quality) -> bool:
    """Returns whether the sentences have a higher CIDEr-D than the commonest training caption."""
    scores, constant = quality["scores"], quality["constant_baseline"]
    assert scores and constant
    return (scores["CIDEr-D"] or 0) > (constant["CIDEr-D"] or 0)


def filter_references(captions: Sequence[str]) -> list[str]:
    """Lower-cases captions, and drops the short ones as GVRT's authors do, unless that would leave none."""
    long_enough = [caption for caption in captions if len(caption.split()) >= _MIN_REFERENCE_WORDS]
    return [caption.lower() for caption in long_enough or captions]


def class_captions(corpus: Corpus, labels: np.ndarray) -> dict[int, str]:
    """Returns each class's training caption with the highest mean CIDEr-D against its others."""
    by_image = [[corpus.sentences[number] for number in numbers] for numbers in corpus.choices.values()]
    consensus = Consensus([[tokens_of(caption) for caption in captions] for captions in by_image])
    all_captions = list(chain.from_iterable(by_image))
    classes = labels[list(corpus.choices)][consensus.image_of]
    return {
        label: all_captions[consensus.most_central(np.flatnonzero(classes == label))].lower()
        for label in np.unique(classes).tolist()
    }


def swapped_rows(rows: Sequence[int], predicted: Sequence[int]) -> dict[int, int]:
    """Pairs each row with another that has the same predicted class, or with itself if there is none."""
    by_class: dict[int, list[int]] = defaultdict(list)
    for row in seeded_rng(0, "swapped").permutation(rows).tolist():
        by_class[predicted[row]].append(row)
    return {row: group[index - 1] for group in by_class.values() for index, row in enumerate(group)}


def _commonest_sentence(corpus: Corpus) -> str:
    counts: Counter[str] = Counter()
    for number, uses in sorted(corpus.uses.items()):
        counts[" ".join(corpus.words[number])] += uses
    return counts.most_common(1)[0][0]


class _SentenceClassifier:
    """Predicts the class from a sentence alone. It is fitted on training captions, apart from any generator."""

    def __init__(self, corpus: Corpus, labels: np.ndarray) -> None:
        pairs = {(number, int(labels[index])) for index, numbers in corpus.choices.items() for number in numbers}
        numbers, classes = zip(*sorted(pairs), strict=True)
        self.vectorizer = TfidfVectorizer(
            tokenizer=words_of,
            token_pattern=None,
            ngram_range=(1, 2),
            min_df=2 if len(pairs) > 2000 else 1,
            max_features=max(2000, _MAX_CLASSIFIER_WEIGHTS // len(set(classes))),
            dtype=np.float32,
        )
        features = self.vectorizer.fit_transform([corpus.sentences[number] for number in numbers])
        self.model = LogisticRegression(C=3, max_iter=300).fit(features, classes) if len(set(classes)) > 1 else None

    def accuracy(self, sentences: Sequence[str], labels: Sequence[int]) -> float | None:
        """Returns None if the training captions are all of one class."""
        return None if self.model is None else float(self.model.score(self.vectorizer.transform(sentences), labels))
