"""The modules and losses of GVRT. They are apart from methods/gvrt.py, which must load without torch."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from dgcli.algorithms.base import Algorithm, Loss, Outputs
from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.data.texts import SELF_SUPERVISED, Corpus
from dgcli.models.captioning.explainer import WIDTH, Explainer
from dgcli.models.captioning.losses import TokenTable, reinforce, sentence_class_loss, word_loss
from dgcli.models.text_encoders import embed_sentences


class Grounding:
    """GVRT's joint embedder and explanation generator.

    The embedder aligns projected image features with a pivot: a sentence's embedding by a pretrained text encoder, or
    with `text_encoder=ste` the generator's state after a sentence of its own.
    """

    def __init__(self, method: Algorithm) -> None:
        self.hp: Any = method.hp
        self.learner = method.learner
        hp = self.hp
        learner = self.learner
        network = learner.network
        shape = network.architecture
        self.corpus = self._choose_corpus()
        self.pivots: Tensor | None = None
        if hp.lambda_align and hp.text_encoder != SELF_SUPERVISED:
            self.pivots = learner.tensor(embed_sentences(hp.text_encoder, self.corpus.sentences, learner.device))
        pivot_width = WIDTH if self.pivots is None else self.pivots.shape[1]
        embedder = {"text": nn.Linear(pivot_width, WIDTH), "classifier": nn.Linear(WIDTH, shape.classes)}
        self.explainer: Explainer | None = None
        if hp.lambda_expl:
            vocabulary = self.corpus.vocabulary(hp.min_word_count, own_start=bool(hp.padded_words))
            tokenize = self.corpus.padded_tokens if hp.padded_words else self.corpus.tokens
            self.table = TokenTable(*tokenize(vocabulary, hp.padded_words or hp.max_words))
            # Inside the network, so that it is selected, averaged and saved with the features that it describes.
            network.explainer = Explainer(vocabulary, shape.features, shape.classes, WIDTH)
            self.explainer = network.explainer.to(learner.device, learner.dtype)
        else:
            embedder["visual"] = nn.Linear(shape.features, WIDTH)
        self.embedder = method.keep("embedder", nn.ModuleDict(embedder))

    def _choose_corpus(self) -> Corpus:
        sources = self.learner.sources
        train = range(len(sources.labels))
        corpus = Corpus(dict(enumerate(sources.captions)))
        if self.hp.texts == "per-class" or (self.hp.texts == "auto" and not corpus.sentences):
            corpus = Corpus.per_class(sources.labels, train, sources.class_texts or self._central_captions(corpus))
        if not corpus.sentences:
            raise UserError(f"No training image of {sources.name} has a caption. Prepare it again with --captions.")
        without_text = len(train) - len(corpus.choices)
        if without_text:
            warn(f"{without_text} of {len(train)} training images have no text, and train only the classifier.")
        return corpus

    def _central_captions(self, corpus: Corpus) -> list[str]:
        """Returns each class's most typical caption, to stand in for a class text."""
        sources = self.learner.sources
        if not corpus.sentences:
            return [""] * len(sources.classes)
        if self.hp.text_encoder == SELF_SUPERVISED or not self.hp.lambda_align:  # no text model is in use
            from sklearn.feature_extraction.text import TfidfVectorizer

            embeddings = TfidfVectorizer(analyzer=list, max_features=1024).fit_transform(corpus.words).toarray()
        else:
            embeddings = embed_sentences(self.hp.text_encoder, corpus.sentences, self.learner.device)
        return corpus.central_sentences(sources.labels.tolist(), len(sources.classes), embeddings)

    def losses(self, out: Outputs) -> dict[str, Loss]:
        """Draws a sentence for each image that has any, and returns both modules' losses on those images."""
        hp = self.hp
        tensor = self.learner.tensor
        rng = out.batch.draws.rng
        rows, sentence_ids = self.corpus.draw(out.batch.indices, rng)
        if not len(rows):
            return {}
        project = self.explainer.projection if self.explainer else self.embedder["visual"]
        projected = project(out.features[tensor(rows)])
        labels = out.batch.y[tensor(rows)]

        losses: dict[str, Loss] = {}
        aligned = projected
        pivots = None if self.pivots is None else self.pivots[tensor(sentence_ids)]
        if self.explainer:
            subset = np.sort(rng.permutation(len(rows))[: hp.text_batch or None])
            losses, generated_pivots = self._generator_losses(
                self.explainer, projected[tensor(subset)], labels[tensor(subset)], sentence_ids[subset]
            )
            if pivots is None:
                aligned = projected[tensor(subset)]
                pivots = generated_pivots
        if hp.lambda_align:
            losses["align"] = Loss(F.mse_loss(aligned, self.embedder["text"](pivots)), hp.lambda_align)
            class_loss = F.cross_entropy(self.embedder["classifier"](projected), labels)
            losses["align_class"] = Loss(class_loss, hp.lambda_align)
        return losses

    def _generator_losses(
        self, explainer: Explainer, projected: Tensor, labels: Tensor, sentence_ids: np.ndarray
    ) -> tuple[dict[str, Loss], Tensor | None]:
        """Returns the generator's losses, and its first LSTM's last state on sampled sentences, if it sampled any."""
        hp = self.hp
        captions = self.table.batch(sentence_ids, labels.device)
        condition = explainer.condition(projected, labels)
        losses = {
            "words": Loss(word_loss(explainer, captions, condition), hp.lambda_expl),
            "sentence_class": Loss(sentence_class_loss(explainer, captions, labels)),
        }
        reward_weight = hp.reward_weight if self.learner.global_step >= hp.reward_start else 0
        needs_pivots = hp.lambda_align and self.pivots is None
        if not reward_weight and not needs_pivots:
            return losses, None
        sentences = explainer.sample(condition, hp.max_words)
        rewarded = reinforce(explainer, sentences, condition, labels, hp.reward_baseline)
        losses["reinforce"] = Loss(rewarded.loss, hp.lambda_expl * reward_weight)
        losses["reward"] = Loss(rewarded.reward, 0)
        return losses, rewarded.last_state
