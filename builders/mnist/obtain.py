"""From a download or a user's path to MNIST's digits."""

import shutil
from pathlib import Path

from builders.fetch.archives import is_archive, unpack
from builders.fetch.download import Source, fetch, with_urls
from builders.fetch.published import find_folder, local_copy
from builders.mnist.digits import Digits, pooled, read_idx, read_npz, read_parquet
from builders.options import Options
from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.core.messages import first_few

_MIRRORS = ("https://ossci-datasets.s3.amazonaws.com/mnist", "https://storage.googleapis.com/cvdf-datasets/mnist")
_PUBLISHED = {
    "train-images-idx3-ubyte": (9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
    "train-labels-idx1-ubyte": (28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
    "t10k-images-idx3-ubyte": (1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
    "t10k-labels-idx1-ubyte": (4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
}
SOURCES = [
    Source(f"{name}.gz", tuple(f"{mirror}/{name}.gz" for mirror in _MIRRORS), size, sha256)
    for name, (size, sha256) in _PUBLISHED.items()
]

_USUAL_FOLDER = "MNIST"
_FORMS = "the four IDX files (such as train-images-idx3-ubyte.gz), Keras's mnist.npz, or MNIST's Parquet files"


def obtain(options: Options, folder: Path) -> tuple[Digits, list[Path]]:
    """The digits, and the files or folder that they came from."""
    given = local_copy(options, _USUAL_FOLDER, lambda usual: find_folder(usual, _holds_digits) is not None)
    if given is None:
        files = [fetch(source) for source in with_urls(SOURCES, options.urls)]
        return pooled(_read_pairs(files)), files
    if given.is_file() and given.suffix == ".npz":
        return pooled(read_npz(given)), [given]
    if given.is_file() and given.suffix == ".parquet":
        return pooled([read_parquet(given)]), [given]
    if given.is_file() and any(given.name in _spellings(name) for name in _PUBLISHED):
        say(f"MNIST has four files; taking the others from {given.parent}")
        return pooled(_read_folder(given.parent, given.parent)), [given.parent]
    if not given.is_dir() and not is_archive(given):
        raise UserError(f"{given} is not in a form that dgcli reads MNIST in. Give --from {_FORMS}.")
    scratch = folder / ".unpacked"
    try:
        top = unpack(given, scratch / "mnist")
        # torchvision keeps Fashion-MNIST beside MNIST, under the same file names.
        top = top / _USUAL_FOLDER if (top / _USUAL_FOLDER).is_dir() and not _holds_digits(top) else top
        if (found := find_folder(top, _holds_digits)) is None:
            raise UserError(f"{given} does not hold MNIST. Give --from a folder or archive with {_FORMS}.")
        return pooled(_read_folder(found, given)), [given]
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _spellings(name: str) -> list[str]:
    """The published archives unpack to a name with a dot, and Kaggle puts each file in a folder of its name."""
    return [name, f"{name}.gz", name.replace("-idx", ".idx"), name.replace("-idx", ".idx") + ".gz", f"{name}/{name}"]


def _idx_files(folder: Path) -> dict[str, Path]:
    return {
        name: present[0]
        for name in _PUBLISHED
        if (present := [folder / spelt for spelt in _spellings(name) if (folder / spelt).is_file()])
    }


def _parquet_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("train*.parquet"), *folder.glob("test*.parquet")])


def _holds_digits(folder: Path) -> bool:
    return bool(_idx_files(folder) or (folder / "mnist.npz").is_file() or _parquet_files(folder))


def _read_folder(folder: Path, shown: Path) -> list[Digits]:
    if files := _idx_files(folder):
        if missing := [name for name in _PUBLISHED if name not in files]:
            raise UserError(f"{shown} lacks {first_few(missing)}. Put all four files in one folder, packed or not.")
        return _read_pairs(list(files.values()))
    if (folder / "mnist.npz").is_file():
        return read_npz(folder / "mnist.npz")
    return [read_parquet(path) for path in _parquet_files(folder)]


def _read_pairs(files: list[Path]) -> list[Digits]:
    return [read_idx(images, labels) for images, labels in zip(files[::2], files[1::2], strict=True)]
