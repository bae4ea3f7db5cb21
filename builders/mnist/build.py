"""`dgcli prepare colored-mnist` and `rotated-mnist`."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from builders.fetch.download import origin
from builders.mnist.digits import Digits
from builders.mnist.domains import CLASSES, DOMAINS
from builders.mnist.obtain import obtain
from builders.options import Options
from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.progress import progress
from dgcli.core.space import locating_full_disk, require_space
from dgcli.dataset.manifest import Dataset, Samples

ALL_DIGITS = 70_000
PUBLISHED_DIGEST = "2a8703d440b4fe4e8397513d1e188f4d4f1106eb1ca7a905842d8897a3fdce2a"
"""Of MNIST's pooled digits."""

_SEED = 0
_COPY = "digits-" + "[0-9a-f]" * 12
_BYTES_ON_DISK = 4096


def build(kind: str, options: Options, folder: Path) -> Dataset:
    digits, origins = obtain(options, folder)
    if len(digits) < len(DOMAINS[kind]):
        raise UserError(f"{origins[0]} has {len(digits)} digits, too few for every domain. Give --from all of MNIST.")
    digest = digits.digest()
    variant = _variant(len(digits), digest)
    # Other digits get another folder, so the earlier images stay until these have passed.
    root = folder / f"digits-{digest[:12]}"
    if not root.exists():
        require_space(folder, len(digits) * _BYTES_ON_DISK, "The dataset")
    return Dataset(
        name=folder.name,
        kind=kind,
        folder=folder,
        root=root.absolute(),
        classes=CLASSES[kind],
        domains=[domain.name for domain in DOMAINS[kind]],
        samples=_deal(kind, digits, root),
        protocol="random",
        decoding="domainbed",
        variant=variant,
        provenance={
            "credit": "MNIST: LeCun, Cortes and Burges, 1998",
            "sources": [origin(path) for path in origins],
            "digits": digest,
            "seed": _SEED,
        },
    )


def clean_up(dataset: Dataset) -> None:
    """Remove the images made from other digits, but no file that was added beside them."""
    for old in set(dataset.folder.absolute().glob(_COPY)) - {dataset.root}:
        for image in old.glob("*/*/" + "[0-9]" * 6 + ".png"):
            image.unlink()
        for emptied in (*old.glob("*/*/"), *old.glob("*/"), old):
            with suppress(OSError):
                emptied.rmdir()


def _variant(count: int, digest: str) -> str:
    if digest == PUBLISHED_DIGEST:
        return ""
    variant = "other images than MNIST's" if count == ALL_DIGITS else f"{count:,} digits, not {ALL_DIGITS:,}"
    warn(
        f"This copy has {variant}. It is recorded as a variant, and its results are not comparable with published ones."
    )
    return variant


def _deal(kind: str, digits: Digits, root: Path) -> Samples:
    """Shuffle the digits, deal them to the domains in turn, and write each as its domain shows it."""
    domains, samples = DOMAINS[kind], Samples([], [], [])
    random = np.random.RandomState(_SEED)  # NumPy keeps this generator's numbers the same in every release
    order = random.permutation(len(digits))
    with progress("Writing images", len(digits)) as meter, locating_full_disk(root):
        for position, domain in enumerate(domains):
            for name in CLASSES[kind]:
                (root / domain.folder / name).mkdir(parents=True, exist_ok=True)
            for number, row in enumerate(order[position :: len(domains)]):
                image, label = domain.draw(digits.images[row], int(digits.labels[row]), random)
                samples.path.append(f"{domain.folder}/{CLASSES[kind][label]}/{number:06}.png")
                samples.label.append(label)
                samples.domain.append(position)
                _write_unless_there(image, root / samples.path[-1])
                meter.advance()
    return samples


def _write_unless_there(image: Image.Image, path: Path) -> None:
    """A file that a stop cut short differs, so the same command repairs it."""
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    if not path.is_file() or path.read_bytes() != encoded.getvalue():
        path.write_bytes(encoded.getvalue())
