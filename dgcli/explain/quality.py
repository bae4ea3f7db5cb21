"""How good the sentences are. Caption metrics reward a bland sentence, so each score comes with three checks."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from dgcli.data.texts import Corpus, words_of
from dgcli.explain.results import Quality
from dgcli.scoring.metrics import score_sentences

_SHORTEST_REFERENCE = 6
_MOST_JUDGE_WEIGHTS = 4_000_000

UNSCORED = Quality(
    scores=None,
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


def measure(
    sentences: Sequence[str],
    references: Sequence[Sequence[str]],
    labels: Sequence[int],
    corpus: Corpus,
    judge: Judge,
    *,
    meteor: bool = True,
) -> Quality:
    """The three sequences have one entry per image; those without references are left out."""
    rows = [row for row, captions in enumerate(references) if captions]
    if not rows:
        return UNSCORED
    constant = commonest_sentence(corpus)
    ours, baseline = score_sentences(
        [{str(row): sentences[row] for row in rows}, {str(row): constant for row in rows}],
        {str(row): _as_the_authors_keep(references[row]) for row in rows},
        meteor=meteor,
    )
    human = [(caption, labels[row]) for row in rows for caption in references[row]]
    return {
        "scores": ours,
        "constant_sentence": constant,
        "constant_baseline": baseline,
        "distinct": len({sentences[row] for row in rows}) / len(rows),
        "sentence_accuracy": judge.accuracy([sentences[row] for row in rows], [labels[row] for row in rows]),
        "human_accuracy": judge.accuracy([caption for caption, _ in human], [label for _, label in human]),
    }


def _as_the_authors_keep(captions: Sequence[str]) -> list[str]:
    """Lower-case, and without those of five words or fewer, unless that would leave none."""
    return [caption.lower() for caption in [c for c in captions if len(c.split()) >= _SHORTEST_REFERENCE] or captions]
