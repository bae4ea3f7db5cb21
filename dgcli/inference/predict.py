"""`dgcli.load` and `dgcli.predict`: classifying images with a run's model."""

import threading
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from dgcli.core.devices import explaining_memory_errors, restoring_torch_state
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.paths import StrPath
from dgcli.core.progress import progress
from dgcli.dataset.images import Unreadable
from dgcli.inference.calibration import Calibration, thresholds_of
from dgcli.inference.images import GivenImage, Images, Pixels, given_images, warn_of_unreadable
from dgcli.inference.loading import load_model
from dgcli.inference.operating_point import OperatingPoint, Recall, announce, at_recall, check_recall
from dgcli.inference.outputs import all_outputs, forward_batches
from dgcli.inference.shift import Shift, judge_batch
from dgcli.models.confidence import Thresholds, familiarity
from dgcli.models.model import Model
from dgcli.runs.folder import RunFolder, find_run


class Guess(TypedDict):
    """A class and its softmax probability."""

    label: str
    probability: float


class Prediction(Guess):
    """The likeliest class of one image, with its calibrated confidence and the `top` classes in order."""

    path: str
    confidence: float
    abstain: bool
    familiarity: float
    """The score behind `abstain`: the largest logit less the mean."""
    top: list[Guess]


class UnreadableImages(UserError):
    """Some images could not be read. `predictions` holds the rows of the others."""

    def __init__(self, message: str, predictions: Sequence[Prediction] = ()) -> None:
        super().__init__(message)
        self.predictions = list(predictions)


def top_guesses(classes: Sequence[str], logits: Tensor, count: int) -> list[list[Guess]]:
    """Returns the likeliest classes, in order, for each row of `logits`."""
    best = logits.softmax(1).topk(min(count, len(classes)))
    return [
        [{"label": classes[label], "probability": probability} for label, probability in zip(*row, strict=True)]
        for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


class Classifier:
    """What `dgcli.load` returns: a run's model and calibration in memory, for images in any form. Threads may share it.

    Attributes:
        classes: The names of the classes.
        module: The model as a plain `nn.Module`, from N x size x size x RGB bytes to probabilities.
    """

    def __init__(self, run: RunFolder, model: Model) -> None:
        self.classes = list(model.classes)
        self.module = model.load_backbone()
        self._run = run
        self._calibration = Calibration.of(run, model)
        self._lock = threading.Lock()
        self._announced: OperatingPoint | None = None

    def predict(
        self,
        images: Images | Sequence[GivenImage],
        *,
        top: int = 1,
        skip_bad: bool = False,
        abstain_rate: float | None = None,
        min_confidence: float = 0.0,
        recall: Recall | None = None,
    ) -> list[Prediction]:
        """Classifies one image or many: files, folders, PIL images, arrays or bytes. Returns a row for each.

        The model abstains on images less familiar than `abstain_rate` of its validation images were, and on those
        below `min_confidence`. Each image that cannot be read is named in a warning, and the rest are classified.
        Unless `skip_bad`, a `UserError` is then raised, whose `predictions` holds their rows.

        `recall={"fox": 0.95}` moves that class's threshold, so that this share of its images is found.
        """
        if top < 1:
            raise UserError(f"--top must be at least 1, not {top}.")
        thresholds = thresholds_of(self._calibration, abstain_rate, min_confidence)
        if recall:
            thresholds = self._at_recall(thresholds, recall)
        given = given_images(images)
        by_row: dict[int, Prediction] = {}
        unreadable: list[Unreadable] = []
        with self._lock, restoring_torch_state(), explaining_memory_errors():
            for rows, _, logits in self._forward(given, unreadable):
                confidences, abstentions = (values.tolist() for values in thresholds.judge(logits))
                guesses = top_guesses(self.classes, thresholds.decide(logits), top)
                familiarities = familiarity(logits).tolist()
                for position, (row, ranked) in enumerate(zip(rows, guesses, strict=True)):
                    by_row[row] = {
                        "path": str(given[row].path),
                        **ranked[0],
                        "confidence": confidences[position],
                        "abstain": abstentions[position],
                        "familiarity": familiarities[position],
                        "top": ranked,
                    }
        predictions = [by_row[row] for row in sorted(by_row)]  # a transductive model's batches are shuffled
        if unreadable and not skip_bad:
            problem = _describe_unreadable(unreadable, len(given))
            message = f"{problem}; the rest were classified. With --skip-bad, this is no error."
            raise UnreadableImages(message, predictions)
        return predictions

    __call__ = predict

    def _at_recall(self, thresholds: Thresholds, recall: Recall) -> Thresholds:
        check_recall(recall, self.classes)
        with self._lock, restoring_torch_state():
            self._calibration = self._calibration and self._calibration.with_logits(self._run, self.module)
        thresholds, point = at_recall(thresholds, self._calibration, self.classes, recall)
        if point != self._announced:  # a server asks for the same one with every image
            self._announced = point
            announce(point)
        return thresholds

    def features(self, images: Images | Sequence[GivenImage]) -> Tensor:
        """Returns what the head sees of each image: N x features, on the CPU."""
        return self._outputs(images)[0]

    def logits(self, images: Images | Sequence[GivenImage]) -> Tensor:
        """Returns the logits of each image, before calibration: N x classes, on the CPU."""
        return self._outputs(images)[1]

    def shift(self, images: Images | Sequence[GivenImage], *, strangest: int = 10, skip_bad: bool = False) -> Shift:
        """Tests unlabelled images for a shift from the sources. Returns what `dgcli shift --json` prints.

        Args:
            strangest: How many of the images with the highest outlier scores to list.
        """
        if strangest < 0:
            raise UserError(f"--strangest cannot be negative, as {strangest} is.")
        calibration = self._calibration
        if calibration is None:
            raise UserError(f"{self._run.path} has no record of its sources. Use it once beside its dataset.")
        given = given_images(images)
        if not given:
            raise UserError("There are no images to judge. Give some.")
        thresholds = thresholds_of(calibration, abstain_rate=None, min_confidence=0)
        paths = []
        batches = []
        unreadable: list[Unreadable] = []
        with self._lock, restoring_torch_state(), explaining_memory_errors():
            for rows, features, logits in self._forward(given, unreadable):
                paths += [str(given[row].path) for row in rows]
                confidence, abstain = thresholds.judge(logits)
                outlier_scores = calibration.outlier_scores_of(features.cpu())
                batches.append((logits.argmax(1).cpu(), confidence.cpu(), abstain.cpu(), outlier_scores))
        if unreadable and not skip_bad:
            raise UserError(f"{_describe_unreadable(unreadable, len(given))}. Add --skip-bad to judge the rest.")
        predicted, confidence, abstain, outlier_scores = map(torch.cat, zip(*batches, strict=True))
        return judge_batch(calibration, paths, self.classes, predicted, confidence, abstain, outlier_scores, strangest)

    def _outputs(self, images: Images | Sequence[GivenImage]) -> tuple[Tensor, Tensor]:
        given = given_images(images)
        pixels = Pixels(given, self.module.preprocessing, self.module.device)
        with self._lock, restoring_torch_state(), explaining_memory_errors():
            return all_outputs(self.module, pixels, np.arange(len(given)), domains=None)

    def _forward(
        self, given: list[GivenImage], unreadable: list[Unreadable]
    ) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Yields the rows, features and logits of each batch, and then warns of the unreadable images."""
        pixels = Pixels(given, self.module.preprocessing, self.module.device)
        batches = forward_batches(self.module, pixels, np.arange(len(given)), unreadable=unreadable)
        if len(given) <= pixels.batch_size:  # a progress bar would take longer than one image does
            yield from batches
        else:
            with progress("Predicting", len(given)) as meter:
                for rows, features, logits in batches:
                    yield rows, features, logits
                    meter.advance(len(rows))
        warn_of_unreadable(unreadable, len(given))


def _describe_unreadable(unreadable: Sequence[Unreadable], total: int) -> str:
    more = ", ..." if len(unreadable) > 1 else ""
    return f"{len(unreadable):,} of {total:,} images could not be read ({unreadable[0].path}{more})"


@restoring_torch_state()
@explaining_memory_errors()
def load(run: StrPath | None = None, *, device: str = "auto", precision: str | None = None) -> Classifier:
    """Loads a run's model once, for many calls. `precision="float32"` overrides a run's half precision."""
    folder = find_run(run)
    model = load_model(folder, device, precision)
    if model.architecture.support:
        say("This model is transductive: each prediction depends on the other images given with it.")
    return Classifier(folder, model)


def predict(
    run: StrPath | None,
    paths: Images,
    *,
    top: int = 1,
    device: str = "auto",
    skip_bad: bool = False,
    abstain_rate: float | None = None,
    min_confidence: float = 0.0,
    recall: Recall | None = None,
    precision: str | None = None,
) -> list[Prediction]:
    """Loads a run's model and classifies images, as `Classifier.predict` does. Returns what `--json` prints."""
    given = given_images(paths)  # a mistyped path is refused before the model is loaded
    model = load(run, device=device, precision=precision)
    return model.predict(
        given, top=top, skip_bad=skip_bad, abstain_rate=abstain_rate, min_confidence=min_confidence, recall=recall
    )
