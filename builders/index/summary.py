"""Summarises a prepared dataset for the terminal or as JSON."""

from collections import Counter
from dataclasses import dataclass
from statistics import median_low
from typing import Any

from dgcli.core.messages import counted, first_few
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of

_MAX_COLUMNS = 8
_MAX_ROWS = 30
_ROWS_AT_EACH_END = 10
_MAX_GAP_WARNINGS = 5
_UNEVEN = 2
"""Classes are uneven if the largest is this many times the smallest."""

Grid = tuple[list[str], list[list[str]]]
"""A table's header and rows."""


@dataclass(frozen=True)
class Summary:
    """A dataset's image counts, in forms that stay short whatever its size."""

    dataset: Dataset
    counts: dict[str, Counter[int]]
    """For each domain, the number of images with each label."""

    @classmethod
    def of(cls, dataset: Dataset) -> "Summary":
        """Counts a dataset's images."""
        counts: dict[str, Counter[int]] = {name: Counter() for name in dataset.domains}
        pairs = Counter(zip(dataset.samples.domain, dataset.samples.label, strict=True))
        for (domain, label), count in pairs.items():
            if domain >= 0 and label >= 0:
                counts[dataset.domains[domain]][label] = count
        return cls(dataset, counts)

    def as_json(self) -> dict[str, Any]:
        """Returns what `dgcli prepare --json` prints."""
        dataset = self.dataset
        return {
            **{key: getattr(dataset, key) for key in ("name", "kind", "classes", "protocol", "variant", "fingerprint")},
            "folder": str(dataset.folder),
            "root": str(dataset.root),
            "images": len(dataset.samples),
            "domains": {domain: counts.total() for domain, counts in self.counts.items()},
            "counts": {domain: self._by_class_name(counts) for domain, counts in self.counts.items()},
            "splits": self._split_sizes(),
            "captioned_images": self._captioned_images(),
            "uneven_classes": bool(self._uneven_classes()),
            "class_texts": dataset.class_texts is not None,
            **{key: dataset.provenance.get(key) for key in ("verified", "skipped", "truncated", "identical")},
        }

    def headline(self) -> str:
        """Returns the table's title: the numbers of images, classes and domains."""
        images = counted(len(self.dataset.samples), "image")
        classes = counted(len(self.dataset.classes), "class")
        domains = counted(len(self.dataset.domains), "domain")
        return f"{self.dataset.name}: {images}, {classes}, {domains}"

    def notes(self) -> list[str]:
        """Returns the lines below the table, on splits, texts, uneven classes and the variant."""
        notes = []
        splits = self._split_sizes()
        if splits:
            notes.append("Splits: " + ", ".join(f"{name} {count:,}" for name, count in splits.items()))
        captioned = self._captioned_images()
        if captioned:
            notes.append(f"Images with captions: {captioned:,}")
        if self.dataset.class_texts is not None:
            notes.append("Class texts: one for each class")
        notes += self._uneven_classes()
        if self.dataset.variant:
            notes.append(f"Differs from the published dataset: {self.dataset.variant}")
        return notes

    def gaps(self) -> list[str]:
        """Returns a warning for each of the first few domains that lack a class."""
        if not protocol_of(self.dataset).chooses_domains:
            return []  # gaps are expected in WILDS: not every camera has seen every species
        classes = self.dataset.classes
        incomplete = [domain for domain, counts in self.counts.items() if len(counts) < len(classes)]
        warnings = []
        for domain in incomplete[:_MAX_GAP_WARNINGS]:
            missing = [name for label, name in enumerate(classes) if label not in self.counts[domain]]
            warnings.append(f"The domain {domain} is missing {counted(len(missing), 'class')}: {first_few(missing)}")
        not_shown = len(incomplete) - _MAX_GAP_WARNINGS
        if not_shown > 0:
            warnings.append(f"Classes are missing from {counted(not_shown, 'more domain')}; see --json")
        return warnings

    def grid(self) -> Grid:
        """Returns a table of classes by domains if that fits a screen, and otherwise one with a row per domain."""
        if len(self.dataset.domains) > _MAX_COLUMNS or len(self.dataset.classes) > _MAX_ROWS:
            return self._domain_grid()
        rows = []
        for label, name in enumerate(self.dataset.classes):
            sizes = [counts[label] for counts in self.counts.values()]
            rows.append(_format_row(name, [*sizes, sum(sizes)]))
        totals = [counts.total() for counts in self.counts.values()]
        rows.append(_format_row("total", [*totals, sum(totals)]))
        return ["class", *self.dataset.domains, "total"], rows

    def _domain_grid(self) -> Grid:
        """Returns a row for each domain or, if they are too many, for the largest and the smallest."""
        header = ["domain", "images", "classes", "smallest class", "median", "largest"]
        domains = self.dataset.domains
        too_many = len(domains) > _MAX_ROWS
        if too_many:
            domains = sorted(domains, key=lambda domain: -self.counts[domain].total())
        rows = [_domain_row(domain, self.counts[domain]) for domain in domains]
        if too_many:
            hidden = len(rows) - 2 * _ROWS_AT_EACH_END
            ellipsis = [f"({hidden:,} more)"] + ["..."] * (len(header) - 1)
            rows = [*rows[:_ROWS_AT_EACH_END], ellipsis, *rows[-_ROWS_AT_EACH_END:]]
        totals = Counter(label for label in self.dataset.samples.label if label >= 0)
        return header, [*rows, _domain_row("total", totals)]

    def _uneven_classes(self) -> list[str]:
        sizes = sum(self.counts.values(), Counter[int]()).most_common()
        if not sizes or sizes[0][1] < _UNEVEN * sizes[-1][1]:
            return []
        total = sum(count for _, count in sizes)
        largest, smallest = (
            f"{self.dataset.classes[label]} has {counted(count, 'image')} ({count / total:.0%})"
            for label, count in (sizes[0], sizes[-1])
        )
        return [
            f"The classes are uneven: {largest}, and {smallest}. Accuracy can hide a missed class, so go by balanced "
            "accuracy."
        ]

    def _by_class_name(self, counts: Counter[int]) -> dict[str, int]:
        return {self.dataset.classes[label]: counts[label] for label in sorted(counts)}

    def _split_sizes(self) -> dict[str, int]:
        return dict(sorted(Counter(self.dataset.samples.split or []).items()))

    def _captioned_images(self) -> int:
        return sum(position >= 0 for position in self.dataset.samples.captions or [])


def _domain_row(name: str, counts: Counter[int]) -> list[str]:
    class_sizes = list(counts.values()) or [0]
    return _format_row(name, [counts.total(), len(counts), min(class_sizes), median_low(class_sizes), max(class_sizes)])


def _format_row(name: str, numbers: list[int]) -> list[str]:
    return [name, *(f"{number:,}" for number in numbers)]
