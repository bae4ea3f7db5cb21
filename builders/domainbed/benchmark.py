"""The facts about each dataset, read from the data files beside this module."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from builders.catalogue import BUILDERS
from builders.fetch.download import Source
from builders.fetch.published import source_from
from dgcli.core.names import find
from dgcli.dataset.walk import entries


@dataclass(frozen=True)
class Benchmark:
    kind: str
    label: str
    folder: str
    credit: str
    counts: dict[str, int]
    definitions: dict[str, str]
    files: list[Source]
    mirror: list[Source]

    @property
    def domains(self) -> list[str]:
        return list(self.counts)

    @property
    def classes(self) -> list[str]:
        return list(self.definitions)

    def domain_folders(self, root: Path) -> dict[str, str]:
        """The folders of `root` that are domains, with their published names: `Real_World` is `Real World`."""
        names = entries(root)[0]
        return {found: domain for domain in self.domains if (found := find(domain, names))}

    def is_root(self, folder: Path) -> bool:
        return len(self.domain_folders(folder)) == len(self.counts)


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files("builders.domainbed").joinpath(name).read_text(encoding="utf-8"))


def benchmark_of(kind: str) -> Benchmark:
    facts = _read("sources.toml")[kind]
    facts |= {key: [source_from(table) for table in facts.get(key, [])] for key in ("files", "mirror")}
    return Benchmark(kind, BUILDERS[kind].label, definitions=_read(f"definitions/{kind}.toml"), **facts)
