"""Each dataset's official rules, from a row of metadata to an image, its label, training group and split."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from builders.wilds.metadata import WildsImage, read_rows

SPLITS = ("train", "val", "test", "id_val", "id_test")


class Entry(NamedTuple):
    path: str
    label: int
    group: int | str
    split: str
    extra: str = ""


def _iwildcam(root: Path, classes: list[str]) -> Iterator[Entry]:
    for row in read_rows(root / "metadata.csv", "split", "filename", "y", "location_remapped"):
        path = f"train/{row.name('filename')}"  # the images of every split lie there
        yield Entry(path, row.number("y", len(classes)), row.number("location_remapped"), row.one_of("split", SPLITS))


def _camelyon17(root: Path, classes: list[str]) -> Iterator[Entry]:
    columns = ("patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split")
    for row in read_rows(root / "metadata.csv", *columns):
        slide = f"patient_{row.number('patient'):03}_node_{row.number('node')}"
        path = f"patches/{slide}/patch_{slide}_x_{row.number('x_coord')}_y_{row.number('y_coord')}.png"
        hospital = row.number("center", 5)
        split = {1: "val", 2: "test"}.get(hospital) or ("train", "id_val")[row.number("split", 2)]
        yield Entry(path, row.number("tumor", len(classes)), hospital, split, str(row.number("slide")))


def _rxrx1(root: Path, classes: list[str]) -> Iterator[Entry]:
    columns = ("dataset", "experiment", "plate", "well", "site", "cell_type", "sirna_id")
    for row in read_rows(root / "metadata.csv", *columns):
        experiment, site = row.name("experiment"), row.one_of("site", ("1", "2"))
        path = f"images/{experiment}/Plate{row.number('plate')}/{row.name('well')}_s{site}.png"
        split = row.one_of("dataset", ("train", "val", "test"))
        split = "id_test" if (split, site) == ("train", "2") else split
        yield Entry(path, row.number("sirna_id", len(classes)), experiment, split, row.name("cell_type"))


def _fmow(root: Path, classes: list[str]) -> Iterator[Entry]:
    countries = read_rows(root / "country_code_mapping.csv", "alpha-3", "region")
    regions = {row.cells["alpha-3"]: row.cells["region"] for row in countries}
    labels = {name: label for label, name in enumerate(classes)}
    # An image is named after its row, counted before any is dropped.
    for number, row in enumerate(
        read_rows(root / "rgb_metadata.csv", "split", "category", "timestamp", "country_code")
    ):
        marked = row.one_of("split", ("train", "val", "test", "seq"))
        if marked == "seq" or not (split := _fmow_split(marked, year := _year(row))):
            continue
        if row.cells["category"] not in labels:
            raise row.wrong("category", "one of FMoW's classes")
        region = regions.get(row.cells["country_code"]) or "Other"
        yield Entry(f"images/rgb_img_{number}.png", labels[row.cells["category"]], year, split, region)


def _fmow_split(marked: str, year: int) -> str | None:
    if year < 2013:
        return {"train": "train", "val": "id_val", "test": "id_test"}[marked]
    return marked if marked == ("val" if year < 2016 else "test") else None


def _year(row: WildsImage) -> int:
    try:
        moment = datetime.fromisoformat(row.cells["timestamp"])
        return (moment.astimezone(UTC) if moment.tzinfo else moment).year
    except (ValueError, OverflowError):
        raise row.wrong("timestamp", "a time like 2016-02-07T14:25:00Z") from None


@dataclass(frozen=True)
class Reader:
    entries: Callable[[Path, list[str]], Iterator[Entry]]
    layout: tuple[str, str]
    """The metadata file and the image folder, by which a copy is recognised."""
    group_prefix: str = ""
    extra: str | None = None
    class_prefix: str = ""
    """For classes that are only numbered."""


READERS = {
    "iwildcam": Reader(_iwildcam, ("metadata.csv", "train"), "location_", class_prefix="species_"),
    "camelyon17": Reader(_camelyon17, ("metadata.csv", "patches"), "hospital_", "slide"),
    "rxrx1": Reader(_rxrx1, ("metadata.csv", "images"), extra="cell_type", class_prefix="sirna_"),
    "fmow": Reader(_fmow, ("rgb_metadata.csv", "images"), extra="region"),
}
