"""DomainNet: one zip for each domain, and the official lists that leave out the duplicates."""

from pathlib import Path

from builders.domainbed.benchmark import Benchmark
from builders.fetch.archives import unpack
from dgcli.core.errors import UserError
from dgcli.core.messages import first_few
from dgcli.core.text import read_text


def list_names(benchmark: Benchmark) -> list[str]:
    return [f"{domain}_{part}.txt" for domain in benchmark.domains for part in ("train", "test")]


def listed_images(benchmark: Benchmark, files: dict[str, Path]) -> set[str] | None:
    """The domain/class/image paths of the official lists, or None if `files` has no list."""
    names = list_names(benchmark)
    missing = [name for name in names if name not in files]
    if missing == names:
        return None
    if missing:
        raise UserError(f"Some of DomainNet's lists are missing: {first_few(missing)}. Put them beside the others.")
    return {image for name in names for image in _read_list(files[name], name.partition("_")[0])}


def _read_list(path: Path, domain: str) -> list[str]:
    images = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.strip().rsplit(None, 1)):
            continue
        image = cells[0].replace("\\", "/")
        # The label is not used: the official indices follow another class order than DomainBed's.
        if len(cells) != 2 or not cells[1].isdecimal() or not image.startswith(f"{domain}/"):
            raise UserError(
                f"{path}, line {number}: {line[:80]!r} is not {domain}/CLASS/IMAGE LABEL. Get the list again."
            )
        images.append(image)
    if not images:
        raise UserError(f"{path} is empty. Get the list again.")
    return images


def assemble(benchmark: Benchmark, files: dict[str, Path], listed: set[str] | None, destination: Path) -> Path:
    for domain in benchmark.domains:

        def keep(name: str, domain: str = domain) -> bool:
            return listed is None or f"{domain}/{name}" in listed

        unpack(files[f"{domain}.zip"], destination / domain, keep, strip=domain)
    return destination
