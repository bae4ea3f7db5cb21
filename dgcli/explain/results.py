"""What `explain` returns and stores."""

from typing import NotRequired, TypedDict

from dgcli.inference.predict import Guess


class Place(TypedDict):
    """In fractions of the original image's width and height."""

    x: float
    y: float


class Claim(Place):
    phrase: str
    confidence: float
    reason: bool | None
    """Whether it carried the decision; None where that was not tested."""


class Region(Place):
    phrase: str | None
    fall: float
    """Of the lead, when this region is hidden."""
    elsewhere: float
    """The mean fall for the other regions."""
    reason: bool


class Because(TypedDict):
    rival: str
    lead: float
    regions: list[Region]
    """All that were hidden, the largest fall first."""


class Description(TypedDict):
    path: str
    label: str | None
    prediction: str
    top: list[Guess]
    sentence: str | None
    claims: list[Claim]
    because: Because | None
    explanation: str


class Quality(TypedDict):
    """All None where there are no sentences, or no references for them."""

    scores: dict[str, float | None] | None
    class_baseline: dict[str, float | None] | None
    swapped: dict[str, float | None] | None
    constant_sentence: str | None
    constant_baseline: dict[str, float | None] | None
    distinct: float | None
    sentence_accuracy: float | None
    human_accuracy: float | None


class Summary(Quality):
    """The keys that are not required describe a run's own split."""

    images: int
    domains: list[str]
    split: NotRequired[str]
    limit: NotRequired[int | None]
    accuracy: NotRequired[float]
    sentences: NotRequired[str | None]
    decoding: NotRequired[dict[str, float | None]]


class Locations(TypedDict):
    run: str
    gallery: str
    results: str


class Explanation(Locations, Summary):
    explanations: list[Description]
    unreadable: NotRequired[list[str]]
    """Of the files given, those that were left out."""
