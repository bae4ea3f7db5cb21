"""The JSON that `explain` returns and stores."""

from typing import NotRequired, TypedDict, cast

from dgcli.inference.predict import Guess


class Place(TypedDict):
    """A point, in fractions of the original image's width and height."""

    x: float
    y: float


class Claim(Place):
    """A phrase that is said to hold at one place of the image."""

    phrase: str
    confidence: float
    reason: bool | None
    """Whether the occlusion test found it decisive, or None if it was not tested."""


class Region(Place):
    """A region that the occlusion test hid."""

    phrase: str | None
    fall: float
    """The drop in margin when this region is hidden."""
    elsewhere: float
    """The mean drop in margin for the other regions."""
    reason: bool


class Together(TypedDict):
    """Regions that are a reason only when all are hidden at once."""

    regions: list[int]
    """Their positions in `Because.regions`."""
    fall: float
    elsewhere: float
    """The drop in margin for as many other regions."""


class Because(TypedDict):
    """The occlusion test of one image: the runner-up (`rival`), the margin (`lead`), and the regions by their drop."""

    rival: str
    lead: float
    regions: list[Region]
    together: Together | None


class Description(TypedDict):
    """One image's prediction and its explanation."""

    path: str
    label: str | None
    prediction: str
    top: list[Guess]
    sentence: str | None
    claims: list[Claim]
    because: Because | None
    explanation: str


class Quality(TypedDict):
    """The caption metrics of the sentences, and of the baselines that they should beat."""

    scores: dict[str, float | None] | None
    class_baseline: dict[str, float | None] | None
    swapped: dict[str, float | None] | None
    constant_sentence: str | None
    constant_baseline: dict[str, float | None] | None
    distinct: float | None
    sentence_accuracy: float | None
    human_accuracy: float | None


UNSCORED = cast(Quality, dict.fromkeys(Quality.__annotations__))
"""The quality where there are no sentences, or no references for them."""


class Shortcut(TypedDict):
    """Something outside the middle of the image, from which the model reads the class."""

    kind: str
    """`region`, `border` or `background`."""
    share: float
    """How far the answer follows it, when it is copied from an image of another class: 1 is all the way."""
    sources: list[str]
    point: list[float] | None
    """A region's x and y, in fractions of what the model sees."""


class Reliance(TypedDict):
    """What the model relies on in its sources."""

    pairs: int
    grid: list[list[float]]
    """The share of each of 4 x 4 windows."""
    shortcuts: list[Shortcut]
    summary: str


class Summary(Quality):
    """What was explained, and how well. `split`, `limit`, `accuracy` and `decoding` are absent for given files."""

    images: int
    domains: list[str]
    split: NotRequired[str]
    limit: NotRequired[int | None]
    accuracy: NotRequired[float]
    sentences: NotRequired[str | None]
    decoding: NotRequired[dict[str, float | None]]
    reliance: NotRequired[Reliance | None]


class OutputPaths(TypedDict):
    """The run's folder, its `gallery.html` and its `captions.json`."""

    run: str
    gallery: str
    results: str


class Explanation(OutputPaths, Summary):
    """What `dgcli explain --json` prints."""

    explanations: list[Description]
    unreadable: NotRequired[list[str]]
    """The given files that were left out."""
