"""A prepared dataset's counts, small enough to read whatever its size."""

from collections import Counter
from dataclasses import dataclass
from statistics import median_low
from typing import Any

from dgcli.core.messages import counted, first_few
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of

_MOST_COLUMNS = 8
_MOST_ROWS = 30
_GAPS_SHOWN = 5

Grid = tuple[list[str], list[list[str]]]


@dataclass(frozen=True)
class Summary:
    dataset: Dataset
    counts: list[Counter[int]]
    """For each domain, its images by label."""

    @classmethod
    def of(cls, dataset: Dataset) -> "Summary":
        counts: list[Counter[int]] = [Counter() for _ in dataset.domains]
        for (domain, label), number in Counter(zip(dataset.samples.domain, dataset.samples.label, strict=True)).items():
            if domain >= 0 and label >= 0:
                counts[domain][label] = number
        return cls(dataset, counts)

    def as_json(self) -> dict[str, Any]:
        dataset, samples = self.dataset, self.dataset.samples
        by_domain = dict(zip(dataset.domains, self.counts, strict=True))
        return {
            **{key: getattr(dataset, key) for key in ("name", "kind", "classes", "protocol", "variant", "fingerprint")},
            "folder": str(dataset.folder),
            "root": str(dataset.root),
            "images": len(samples),
            "domains": {name: counts.total() for name, counts in by_domain.items()},
            "counts": {name: {dataset.classes[i]: row[i] for i in sorted(row)} for name, row in by_domain.items()},
            "splits": dict(sorted(Counter(samples.split or []).items())),
            "captioned_images": sum(position >= 0 for position in samples.captions or []),
            "class_texts": dataset.class_texts is not None,
            **{key: dataset.provenance.get(key) for key in ("verified", "skipped", "truncated", "identical")},
        }

    def headline(self) -> str:
        dataset = self.dataset
        sizes = ((dataset.samples, "image"), (dataset.classes, "class"), (dataset.domains, "domain"))
        return f"{dataset.name}: " + ", ".join(counted(len(items), noun) for items, noun in sizes)

    def notes(self) -> list[str]:
        facts = self.as_json()
        notes = {
            "Splits": ", ".join(f"{name} {count:,}" for name, count in facts["splits"].items()),
            "Images with captions": f"{facts['captioned_images']:,}" if facts["captioned_images"] else "",
            "Class texts": "one for each class" if facts["class_texts"] else "",
            "Differs from the published dataset": facts["variant"],
        }
        return [f"{title}: {text}" for title, text in notes.items() if text]

    def gaps(self) -> list[str]:
        """One warning for each of the first few domains that lack a class."""
        classes, warnings = self.dataset.classes, []
        lacking = [
            (name, row) for name, row in zip(self.dataset.domains, self.counts, strict=True) if len(row) < len(classes)
        ]
        if not protocol_of(
            self.dataset
        ).chooses_domains:  # a camera that never saw a species is what these datasets are about
            return []
        for name, row in lacking[:_GAPS_SHOWN]:
            missing = [class_name for label, class_name in enumerate(classes) if label not in row]
            warnings.append(f"The domain {name} is missing {counted(len(missing), 'class')}: {first_few(missing)}")
        if len(lacking) > _GAPS_SHOWN:
            warnings.append(
                f"Classes are missing from {counted(len(lacking) - _GAPS_SHOWN, 'more domain')}; see --json"
            )
        return warnings

    def grid(self) -> Grid:
        """Classes by domains if that fits a screen, and otherwise a line about each domain."""
        classes, domains = self.dataset.classes, self.dataset.domains
        if len(domains) > _MOST_COLUMNS or len(classes) > _MOST_ROWS:
            return self._by_domain()
        lines = [(name, [row[label] for row in self.counts]) for label, name in enumerate(classes)]
        lines.append(("total", [row.total() for row in self.counts]))
        return ["class", *domains, "total"], [[name, *(f"{n:,}" for n in (*ns, sum(ns)))] for name, ns in lines]

    def _by_domain(self) -> Grid:
        def line(name: str, row: Counter[int]) -> list[str]:
            sizes = sorted(row.values()) or [0]
            return [name, *(f"{n:,}" for n in (row.total(), len(row), sizes[0], median_low(sizes), sizes[-1]))]

        named = list(zip(self.dataset.domains, self.counts, strict=True))
        rows = [line(name, row) for name, row in named]
        if len(named) > _MOST_ROWS:
            rows = [line(name, row) for name, row in sorted(named, key=lambda pair: -pair[1].total())]
            rows[10:-10] = [[f"({len(rows) - 20:,} more)", *["..."] * 5]]
        total = Counter(label for label in self.dataset.samples.label if label >= 0)
        return ["domain", "images", "classes", "smallest class", "median", "largest"], [*rows, line("total", total)]
