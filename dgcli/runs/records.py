"""What a run stores. docs/formats.md describes each field, and `migrate` reads the older versions."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from dgcli.config.request import Request
from dgcli.config.run_config import RunConfig
from dgcli.core.documents import Format, RecordFormat
from dgcli.core.names import shown_label
from dgcli.dataset.manifest import Dataset, ProtocolName
from dgcli.runs import migrate

Purpose = Literal["result", "leave-one-out"]
"""Whether a run gives a figure of its own, or only helps the leave-one-out rule to select another."""


class Record(BaseModel):
    # Before 2.10, pydantic would warn of the field `model_search`.
    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


class DatasetInfo(TypedDict):
    """What a run records of its dataset."""

    name: str
    kind: str
    protocol: ProtocolName
    variant: str
    fingerprint: str
    classes: list[str]
    domains: list[str]


class InitialWeights(TypedDict):
    """What a run started from: its backbone's name and digest, and the digest of its new head."""

    name: str
    digest: str
    head: NotRequired[str]


class Merged(TypedDict):
    """For a merged run: a digest of all the runs that were given, and the folders of those that were kept."""

    digest: str
    kept: list[str]


class SiteFiles(Record):
    """The images that `adapt` was given, as typed, and how to read them."""

    paths: list[str] = []
    labelled: str | None = None
    skip_bad: bool = False
    columns: list[str] = []
    encoding: str | None = None

    @property
    def are_the_target(self) -> bool:
        """Whether none were given, so that the site is the run's own target."""
        return not self.paths and not self.labelled


class ExpectedAccuracy(TypedDict):
    """The balanced accuracy to expect at a site, and its 95% interval."""

    balanced_accuracy: float
    low: float
    high: float


class Adapted(Record):
    """For an adapted run: the run that it came from, the site's images, and what was done."""

    run: str
    files: SiteFiles
    digest: str
    """Of that run's model, the method, and the images' contents and labels."""
    asked: str
    """The value of `--method`."""
    method: str
    reason: str
    changed: float
    """The share of the site's answers that changed."""
    images: int
    labelled: int
    class_shares: dict[str, float]
    expected: ExpectedAccuracy | None


@with_config(ConfigDict(extra="allow"))  # a breakdown, accuracy_by_COLUMN, for each extra column of the dataset
class Scores(TypedDict):
    """A model's scores on one domain. `confusion` has rows of the true class, the predicted class and a count."""

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    n: int
    confusion: list[list[int]]
    majority_baseline: float
    """The share of the commonest class, which is the accuracy of always answering it."""
    recall: dict[str, float]
    auroc: NotRequired[float]
    """For two classes, if both are present."""
    worst_region_accuracy: NotRequired[float]


class NewSource(TypedDict):
    """The accuracy to expect on a source that the model has not seen."""

    accuracy: float
    left_out: dict[str, float]
    """Each source's accuracy for the same config trained without it."""
    balanced_accuracy: NotRequired[float]


class Candidate(Record):
    """A recipe that the model search tried, and its scores on held-out source images, in the selection metric."""

    backbone: str
    class_names: bool = False
    l2_sp: float = 0.0
    accuracy: float
    loss: float
    kind: Literal["frozen", "probe", "trial"] = "frozen"
    """A head on a frozen backbone; a head on a network that could be fine-tuned; or a short fine-tuning of that."""
    settings: dict[str, Any] = {}
    """For a network to fine-tune, its recipe."""
    images: int = 0
    """How many held-out images it was scored on."""


class LabelCheck(Record):
    """The balanced accuracy of a probe that learnt from plain images, and of one that learnt from augmented ones."""

    plain: float
    augmented: float
    keeps_label: bool | None
    """None if the probe cannot read the label even without the augmentation."""


class ModelSearch(Record):
    """What the model search tried on the source images, and what it chose."""

    chosen: Candidate
    reason: str
    images: int
    candidates: list[Candidate]
    augmentations: dict[str, LabelCheck] = {}
    warnings: list[str] = []


class RunRecord(Record):
    """`run.json`: the run's `RunConfig` and its provenance, written once when the run starts."""

    request: Request
    algorithm: str
    algorithm_label: str
    preset: str
    trial: int
    draw: int
    seed: int
    sources: list[str]
    targets: list[str]
    settings: dict[str, Any]
    hparams: dict[str, Any]
    overrides: dict[str, Any]
    transductive: bool
    dataset: DatasetInfo
    command: str
    weights: InitialWeights
    environment: dict[str, Any]
    merged: Merged | None = None
    adapted: Adapted | None = None
    saw_target: bool = False
    """Whether the model learnt from its target's test images, without their labels."""
    purpose: Purpose = "result"
    code: dict[str, str] = {}
    """A digest for each method that is not as dgcli ships it, and for each model from the user's disk."""
    code_recorded: bool = True
    method_files: dict[str, str] = {}
    """For each method from a file, what `--algo` takes inside the run's copy of it."""
    model_search: ModelSearch | None = None
    replaced: dict[str, Any] = {}
    """For each setting and hyper-parameter that the model search changed, the value that the run had before."""

    @property
    def label(self) -> str:
        return shown_label(self.algorithm_label)

    def matches_code(self, code: dict[str, str]) -> bool:
        """Returns whether the run has these digests of its code, or recorded none that could contradict them."""
        return self.code == code or not self.code_recorded

    def before_search(self) -> "RunRecord":
        """Returns the record with the values that its request resolved to, in place of the model search's.

        Runs are found, compared and put in a table's rows by these.
        """
        replaced = self.replaced
        if not replaced:
            return self
        settings = {name: replaced.get(name, value) for name, value in self.settings.items()}
        hparams = {name: replaced.get(name, value) for name, value in self.hparams.items()}
        return self.model_copy(update={"settings": settings, "hparams": hparams})

    def config(self, dataset: Dataset) -> RunConfig:
        """Returns the config that the run began with, before its model search. It loads the code of its methods."""
        return RunConfig.from_dict(dict(self.before_search()), dataset)


class Validation(Record):
    """A model's scores on the sources' validation images."""

    validation: dict[str, float]
    validation_score: float
    validation_loss: float
    centres: dict[str, float]


class LogLine(Validation):
    """One evaluation during training: a line of `log.jsonl`."""

    step: int
    losses: dict[str, float]
    seconds: float
    test: dict[str, float] = {}
    test_holdout: dict[str, float] = {}


class Result(Record):
    """`result.json` of a run that finished."""

    status: Literal["done"]
    selected_step: int | None
    validation_accuracy: float
    validation_score: float
    test_accuracy: float | None
    test_balanced_accuracy: float | None
    majority_baseline: float | None
    test: dict[str, Scores]
    selection_metric: str
    """What `validation_score` is."""
    collapsed: bool
    seconds: float
    warnings: list[str] = []
    """Whatever shrank a test set, or kept a method or a setting from acting, and the `weaknesses`."""
    weaknesses: list[str] = []
    """Where the model misses a class, or is little better than the majority baseline."""
    final_average: bool = False
    """The model is a mean of weights that no log line describes, so every selection rule must use this record."""
    test_holdout: dict[str, float] = {}
    """That model's accuracy on the part of each target that the oracle rule selects on."""
    new_source: NewSource | None = None
    devices: int = 1
    micro_batch_size: int = 0
    """How the last steps were carried out; 0 is the whole batch at once."""


class Failure(Record):
    """`result.json` of a run that diverged."""

    status: Literal["failed"]
    error: str
    seconds: float = 0.0


_REMEDY = "Restore it from a copy, or delete the run's folder and train again."
RUN_FORMAT = RecordFormat[RunRecord](Format("dgcli-run", 3, _REMEDY, migrate.run), RunRecord)
LOG_FORMAT = RecordFormat[LogLine](Format("dgcli-log", 1, _REMEDY), LogLine)
RESULT_FORMAT = RecordFormat[Result | Failure](
    Format("dgcli-result", 3, _REMEDY, migrate.result), Annotated[Result | Failure, Field(discriminator="status")]
)
EXPLANATION_FORMAT = Format("dgcli-explanation", 2, "Run `dgcli explain` again.", migrate.explanation)
