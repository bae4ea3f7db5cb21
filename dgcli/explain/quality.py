"""How good the sentences are. Caption metrics reward a bland sentence, so each score comes with checks."""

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
from dgcli.explain.results import Quality
from dgcli.scoring.metrics import score_sentences

_SHORTEST_REFERENCE = 6
_MOST_JUDGE_WEIGHTS = 4_000_000

UNSCORED = Quality(
    scores=None,
    class_baseline=None,
    swapped=None,
    constant_sentence=None,
    constant_baseline=None,
    distinct=None,
    sentence_accuracy=None,
    human_accuracy=None,
)


class Judge:
    """Names the class from a sentence alone. It is fitted on training captions, and takes no part in training."""

    def __init__(self, corpus: Corpus, labels: np.ndarray) -> None:
        pairs = sorted(
            {(number, int(labels[index])) for index, numbers in corpus.choices.items() for number in numbers}
        )
        classes = [label for _, label in pairs]
        self.words = TfidfVectorizer(
            tokenizer=words_of,
            token_pattern=None,
            ngram_range=(1, 2),
            min_df=2 if len(pairs) > 2000 else 1,
            max_features=max(2000, _MOST_JUDGE_WEIGHTS // len(set(classes))),
            dtype=np.float32,
        )
        features = self.words.fit_transform([corpus.sentences[number] for number, _ in pairs])
        self.model = LogisticRegression(C=3, max_iter=300).fit(features, classes) if len(set(classes)) > 1 else None

    def accuracy(self, sentences: Sequence[str], labels: Sequence[int]) -> float | None:
        return self.model and float(self.model.score(self.words.transform(sentences), labels))


def commonest_sentence(corpus: Corpus) -> str:
    counts: Counter[str] = Counter()
    for number, uses in sorted(corpus.uses.items()):
        counts[" ".join(corpus.words[number])] += uses
    return counts.most_common(1)[0][0]


def class_captions(corpus: Corpus, labels: np.ndarray) -> dict[int, str]:
    """For each class, the training caption with the highest mean CIDEr-D against its others."""
    captions = {index: [corpus.sentences[number] for number in numbers] for index, numbers in corpus.choices.items()}
    consensus = Consensus([[tokens_of(caption) for caption in own] for own in captions.values()])
    classes, every = labels[list(captions)][consensus.image_of], list(chain(*captions.values()))
    return {c: every[consensus.most_central(np.flatnonzero(classes == c))].lower() for c in np.unique(classes).tolist()}


def swapped_rows(rows: Sequence[int], predicted: Sequence[int]) -> dict[int, int]:
    """For each row, another with the same predicted class, if there is one."""
    alike: dict[int, list[int]] = defaultdict(list)
    for row in seeded_rng(0, "swapped").permutation(rows).tolist():
        alike[predicted[row]].append(row)
    return {row: group[position - 1] for group in alike.values() for position, row in enumerate(group)}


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
    """The four sequences have one entry per image; those without references are left out."""
    rows = [row for row, captions in enumerate(references) if captions]
    if not rows:
        return UNSCORED
    constant, of_class = commonest_sentence(corpus), class_captions(corpus, dataset_labels)
    other, judge = swapped_rows(rows, predicted), Judge(corpus, dataset_labels)
    ours, by_class, swapped, baseline = score_sentences(
        [
            {str(row): sentences[row] for row in rows},
            {str(row): of_class.get(predicted[row], constant) for row in rows},
            {str(row): sentences[other[row]] for row in rows},
            {str(row): constant for row in rows},
        ],
        {str(row): _as_the_authors_keep(references[row]) for row in rows},
        meteor=meteor,
    )
    human = [(caption, labels[row]) for row in rows for caption in references[row]]
    return {
        "scores": ours,
        "class_baseline": by_class,
        "swapped": swapped,
        "constant_sentence": constant,
        "constant_baseline": baseline,
        "distinct": len({sentences[row] for row in rows}) / len(rows),
        "sentence_accuracy": judge.accuracy([sentences[row] for row in rows], [labels[row] for row in rows]),
        "human_accuracy": judge.accuracy([caption for caption, _ in human], [label for _, label in human]),
    }


def _as_the_authors_keep(captions: Sequence[str]) -> list[str]:
    """Lower-case, and without those of five words or fewer, unless that would leave none."""
    return [caption.lower() for caption in [c for c in captions if len(c.split()) >= _SHORTEST_REFERENCE] or captions]
