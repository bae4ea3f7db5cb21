"""`dgcli prepare pacs`, `vlcs`, `office-home`, `terra-incognita` and `domain-net`."""

from collections import Counter
from pathlib import Path

from builders.domainbed.benchmark import Benchmark, benchmark_of
from builders.domainbed.obtain import Copy, obtain
from builders.fetch.download import origin
from builders.fetch.published import compare_counts, remove_other_copies
from builders.index.scan import scan
from builders.options import Options
from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.messages import first_few
from dgcli.core.names import find
from dgcli.dataset.manifest import Dataset, Samples
from dgcli.dataset.walk import entries

_MIRROR_VARIANT = "mirror with another file order"
_UNCLEANED = "If it still has its duplicates, put the official lists (clipart_train.txt and so on) beside the domains."


def build(kind: str, options: Options, folder: Path) -> Dataset:
    benchmark = benchmark_of(kind)
    copy = obtain(benchmark, options, folder)
    samples = _samples(benchmark, copy)
    counts = {benchmark.domains[domain]: count for domain, count in Counter(samples.domain).items()}
    advice = _UNCLEANED if kind == "domain-net" and copy.listed is None and not copy.from_mirror else ""
    differences = [compare_counts(benchmark.label, counts, benchmark.counts, advice)]
    if copy.from_mirror:
        warn("A Parquet mirror loses the order of the files, so the seeded splits differ from DomainBed's.")
        differences.append(_MIRROR_VARIANT)
    return Dataset(
        name=folder.name,
        kind=kind,
        folder=folder,
        root=copy.root.absolute(),
        classes=benchmark.classes,
        domains=benchmark.domains,
        samples=samples,
        protocol="random",
        decoding="domainbed",
        class_texts=list(benchmark.definitions.values()),
        variant="; ".join(filter(None, differences)),
        provenance={
            "credit": benchmark.credit,
            "sources": [origin(path) for path in copy.origins],
            "file_order": "mirror" if copy.from_mirror else "domainbed",
            "published_counts": benchmark.counts,
            **({} if copy.listed is None else {"cleaned_by": "official lists"}),
            **({} if options.class_texts else {"class_texts": "model-written"}),
        },
    )


def clean_up(dataset: Dataset) -> None:
    remove_other_copies(dataset)


def _samples(benchmark: Benchmark, copy: Copy) -> Samples:
    """Numbered by the published names, so a missing class or a stray folder shifts nothing."""
    root = copy.root
    domain_of = benchmark.domain_folders(root)
    if strays := [name for name in entries(root)[0] if name not in domain_of]:
        warn(f"Not using these folders of {root}, which are not domains of {benchmark.label}: {first_few(strays)}")
    listing = scan(root, exact=True, leave_out=[root / name for name in strays])
    class_of = {name: find(name, benchmark.classes) or "" for name in listing.classes}
    if unknown := [name for name, published in class_of.items() if not published]:
        raise UserError(
            f"{root} has class folders that {benchmark.label} does not: {first_few(unknown)}. Move them away, or use "
            "`dgcli prepare folder` for this copy."
        )
    domains = [benchmark.domains.index(domain_of[name]) for name in listing.domains]
    labels = [benchmark.classes.index(class_of[name]) for name in listing.classes]
    found = listing.samples
    rows = [i for i, path in enumerate(found.path) if copy.listed is None or path in copy.listed]
    # The sort is stable, and changes the order only where a copy spells a folder in its own way.
    rows.sort(key=lambda i: domains[found.domain[i]] * len(benchmark.definitions) + labels[found.label[i]])
    return Samples(
        path=[found.path[i] for i in rows],
        label=[labels[found.label[i]] for i in rows],
        domain=[domains[found.domain[i]] for i in rows],
    )
