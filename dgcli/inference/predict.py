"""A model that stays loaded, and classifies images."""

import threading
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from dgcli.core.devices import restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.paths import StrPath
from dgcli.core.progress import progress
from dgcli.dataset.images import Unreadable
from dgcli.inference.calibration import Calibration, thresholds_of
from dgcli.inference.images import GivenImage, Images, Pixels, given_images, warn_of_unreadable
from dgcli.inference.model import TrainedModel
from dgcli.inference.outputs import forward_batches
from dgcli.inference.shift import Shift, judge_batch
from dgcli.models.confidence import Thresholds
from dgcli.runs.folder import find_run


class Guess(TypedDict):
    label: str
    probability: float


class Prediction(Guess):
    path: str
    confidence: float
    abstain: bool
    top: list[Guess]


class SomeUnreadable(UserError):
    def __init__(self, message: str, predictions: Sequence[Prediction] = ()) -> None:
        super().__init__(message)
        self.predictions = list(predictions)


def top_guesses(model: TrainedModel, logits: Tensor, count: int) -> list[list[Guess]]:
    """For each row of `logits`, the likeliest classes in order."""
    classes = model.spec.classes
    best = model.predictor.probabilities(logits).topk(min(count, len(classes)))
    return [
        [{"label": classes[label], "probability": probability} for label, probability in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


class Model:
    """A run's model, in memory. It reads nothing more of the run, and threads may share it."""

    def __init__(self, trained: TrainedModel) -> None:
        self.classes = list(trained.spec.classes)
        self._trained, self._lock = trained, threading.Lock()
        self._calibration, self._predictor = Calibration.of(trained), trained.predictor

    def predict(
        self,
        images: Images | Sequence[GivenImage],
        *,
        top: int = 1,
        skip_bad: bool = False,
        abstain_rate: float | None = None,
        min_confidence: float = 0.0,
    ) -> list[Prediction]:
        """Classify one image or many: files, folders, PIL images, arrays or bytes. Returns a row for each.

        The model abstains on images less familiar than `abstain_rate` of its validation images were, and on those
        below `min_confidence`. Each image that cannot be read is named in a warning, and the rest are classified.
        Unless `skip_bad`, a `UserError` is then raised, whose `predictions` holds their rows.
        """
        if top < 1:
            raise UserError(f"--top must be at least 1, not {top}.")
        thresholds = thresholds_of(self._calibration, abstain_rate, min_confidence)
        return self._predict(given_images(images), top, skip_bad, thresholds)

    __call__ = predict

    def shift(self, images: Images | Sequence[GivenImage], *, strangest: int = 10, skip_bad: bool = False) -> Shift:
        """Judge a batch of unlabelled images against the sources. Returns what `dgcli shift --json` prints."""
        if strangest < 0:
            raise UserError(f"--strangest cannot be negative, as {strangest} is.")
        if (calibration := self._calibration) is None:
            raise UserError(f"{self._trained.run.path} has no record of its sources. Use it once beside its dataset.")
        if not (given := given_images(images)):
            raise UserError("There are no images to judge. Give some.")
        thresholds, paths, batches = thresholds_of(calibration, None, 0), [], []
        unreadable: list[Unreadable] = []
        with self._lock, restoring_torch_state():
            for rows, features, logits in self._forward(given, unreadable):
                paths += [str(given[row].path) for row in rows]
                judged = (own.cpu() for own in (logits.argmax(1), *thresholds.judge(logits)))
                batches.append((*judged, calibration.strangeness_of(features.cpu())))
        if unreadable and not skip_bad:
            raise UserError(f"{_count(unreadable, given)}. Add --skip-bad to judge the rest.")
        predicted, confidence, abstain, strangeness = map(torch.cat, zip(*batches, strict=True))
        labels = [self.classes[label] for label in predicted.tolist()]
        return judge_batch(calibration, paths, labels, confidence, abstain, strangeness, strangest)

    def _predict(self, given: list[GivenImage], top: int, skip_bad: bool, thresholds: Thresholds) -> list[Prediction]:
        predictions: dict[int, Prediction] = {}
        unreadable: list[Unreadable] = []
        with self._lock, restoring_torch_state():
            for rows, _, logits in self._forward(given, unreadable):
                confidences, abstentions = (values.tolist() for values in thresholds.judge(logits))
                guesses = top_guesses(self._trained, logits, top)
                for row, ranked, sure, abstain in zip(rows, guesses, confidences, abstentions, strict=True):
                    path = str(given[row].path)
                    predictions[row] = {
                        "path": path,
                        **ranked[0],
                        "confidence": sure,
                        "abstain": abstain,
                        "top": ranked,
                    }
        answered = [predictions[row] for row in sorted(predictions)]
        if unreadable and not skip_bad:
            message = f"{_count(unreadable, given)}; the rest were classified. With --skip-bad, this is no error."
            raise SomeUnreadable(message, answered)
        return answered

    def _forward(
        self, given: list[GivenImage], unreadable: list[Unreadable]
    ) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        trained, everything = self._trained, np.arange(len(given))
        pixels = Pixels(given, trained.spec.preprocessing, trained.device)
        batches = forward_batches(self._predictor, pixels, everything, unreadable=unreadable)
        if len(given) <= pixels.batch_size:  # a progress bar would take longer than one image does
            yield from batches
        else:
            with progress("Predicting", len(given)) as meter:
                for batch in batches:
                    yield batch
                    meter.advance(len(batch[0]))
        warn_of_unreadable(unreadable, len(given))


def _count(unreadable: Sequence[Unreadable], given: Sequence[GivenImage]) -> str:
    first = f"{unreadable[0].path}{', ...' * (len(unreadable) > 1)}"
    return f"{len(unreadable):,} of {len(given):,} images could not be read ({first})"


@restoring_torch_state()
def load(run: StrPath | None = None, *, device: str = "auto", precision: str | None = None) -> Model:
    """A run's model, loaded once for many calls. `precision="float32"` overrides a run's half precision."""
    trained = TrainedModel(find_run(run), device, precision)
    if trained.spec.architecture.support:
        say("This model is transductive: each prediction depends on the other images given with it.")
    return Model(trained)


def predict(
    run: StrPath | None,
    paths: Images,
    *,
    top: int = 1,
    device: str = "auto",
    skip_bad: bool = False,
    abstain_rate: float | None = None,
    min_confidence: float = 0.0,
    precision: str | None = None,
) -> list[Prediction]:
    """Classify image files, or folders of them: `load`, then the model's `predict`. Returns what `--json` prints."""
    given = given_images(paths)  # a mistyped path is refused before the model is loaded
    model = load(run, device=device, precision=precision)
    return model.predict(given, top=top, skip_bad=skip_bad, abstain_rate=abstain_rate, min_confidence=min_confidence)
