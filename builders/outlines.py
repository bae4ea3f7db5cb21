"""What is known of a published dataset before it is prepared: enough to check and count a sweep's jobs."""

from dataclasses import replace
from pathlib import Path

from builders.catalogue import BUILDERS
from builders.cub import birds
from builders.domainbed.benchmark import benchmark_of
from builders.mnist import domains as mnist
from builders.wilds.build import facts_of
from dgcli.core.names import find
from dgcli.dataset.manifest import Dataset, Samples


def outline(name: str) -> Dataset | None:
    """A dataset without images or classes. None for one that only the user's files define."""
    if (kind := find(name, BUILDERS)) is None:
        return None
    empty = Dataset(kind, kind, Path(), Path(), [], [], Samples([], [], []))
    match BUILDERS[kind].module.split(".")[1]:
        case "cub":
            return replace(empty, domains=[*birds.DOMAINS], protocol="cub-dg", captions=[[]])
        case "domainbed":
            benchmark = benchmark_of(kind)
            return replace(empty, domains=benchmark.domains, class_texts=[*benchmark.definitions.values()])
        case "mnist":
            return replace(empty, domains=[domain.name for domain in mnist.DOMAINS[kind]])
        case "wilds":  # an epoch's length gives the number of steps
            return replace(
                empty, protocol="wilds", samples=Samples([], [], [], ["train"] * facts_of(kind)["counts"]["train"])
            )
    return None
