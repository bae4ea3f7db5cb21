"""What `explain` returns and stores."""

from typing import NotRequired, TypedDict

from dgcli.inference.predict import Guess


class Description(TypedDict):
    path: str
    label: str | None
    prediction: str
    top: list[Guess]
    sentence: str | None
    explanation: str


class Quality(TypedDict):
    """All None where there are no sentences, or no references for them."""

    scores: dict[str, float | None] | None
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
    decoding: NotRequired[dict[str, float]]


class Locations(TypedDict):
    run: str
    gallery: str
    results: str


class Explanation(Locations, Summary):
    explanations: list[Description]
    unreadable: NotRequired[list[str]]
    """Of the files given, those that were left out."""
