"""From a download or a user's path to a folder of domain/class/image files."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from builders.domainbed import domain_net, terra
from builders.domainbed.benchmark import Benchmark
from builders.fetch.archives import unpack
from builders.fetch.download import Source, fetch, is_cached, with_urls
from builders.fetch.published import find_folder, images_folder, local_copy
from builders.options import Options
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import first_few
from dgcli.dataset.walk import entries

_USUAL_SUBFOLDERS = ("", "groundtruth", "txt", "domainnet/txt", "data")


@dataclass(frozen=True)
class Copy:
    root: Path
    origins: list[Path]
    listed: set[str] | None = None
    """The only images that count, where official lists say so."""
    from_mirror: bool = False


def obtain(benchmark: Benchmark, options: Options, folder: Path) -> Copy:
    given = local_copy(options, benchmark.folder, benchmark.is_root)
    if given is None:
        return _assemble(benchmark, _download(benchmark, options), folder)
    if given.is_dir():
        return _from_folder(benchmark, given, folder)
    parts = {_short(source) for source in benchmark.files}
    if len(parts) > 1 and given.name in parts:
        say(f"{benchmark.label} has several files; taking the others from {given.parent}")
        return _assemble(benchmark, _files_in(benchmark, given.parent), folder)
    return _from_one_file(benchmark, given, folder)


def _short(source: Source) -> str:
    return PurePosixPath(source.name).name


def _download(benchmark: Benchmark, options: Options) -> dict[str, Path]:
    def fetch_all(sources: list[Source]) -> dict[str, Path]:
        return {_short(source): fetch(source) for source in sources}

    if options.urls or not benchmark.mirror:
        return fetch_all(with_urls(benchmark.files, options.urls))
    if all(map(is_cached, benchmark.mirror)) and not all(map(is_cached, benchmark.files)):
        say("Using the mirror that was downloaded before, so that the splits stay as they were")
        return fetch_all(benchmark.mirror)
    try:
        return fetch_all(benchmark.files)
    except UserError:  # a full disk or a wrong setting, which a mirror would not fix
        raise
    except DgcliError as error:
        warn(f"{error}\nTrying a mirror.")
    return fetch_all(benchmark.mirror)


def _from_folder(benchmark: Benchmark, given: Path, folder: Path) -> Copy:
    if root := find_folder(given, benchmark.is_root, benchmark.folder):
        files = {**_files_in(benchmark, given), **_files_in(benchmark, root)}
        return _in_place(benchmark, root, [root], files)
    if files := _files_in(benchmark, given) or _files_in(benchmark, given / benchmark.folder):
        return _assemble(benchmark, files, folder)
    raise _not_this_dataset(benchmark, given, given)


def _in_place(benchmark: Benchmark, root: Path, origins: list[Path], files: dict[str, Path]) -> Copy:
    listed = domain_net.listed_images(benchmark, files) if benchmark.kind == "domain-net" else None
    return Copy(root, origins, listed)


def _files_in(benchmark: Benchmark, top: Path) -> dict[str, Path]:
    """The publisher's files that lie in `top`, or else its Parquet files."""
    searched = [top / name for name in _USUAL_SUBFOLDERS if (top / name).is_dir()]
    found = {}
    for name in map(_short, benchmark.files):
        for path in (subfolder / spelt for subfolder in searched for spelt in (name, terra.UNPACKED.get(name, name))):
            if path.exists():
                found[name] = path
    return found or {path.name: path for subfolder in searched for path in sorted(subfolder.glob("*.parquet"))}


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix == ".parquet"


def _assemble(benchmark: Benchmark, files: dict[str, Path], folder: Path) -> Copy:
    origins = list(files.values())
    if origins and all(map(_is_parquet, origins)):
        return _from_mirror(benchmark, origins, folder)
    needed = [name for name in map(_short, benchmark.files) if not name.endswith(".txt")]
    if missing := [name for name in needed if name not in files]:
        raise UserError(
            f"{benchmark.label} also needs {first_few(missing, 6)}. Give --from a folder with all its files."
        )
    if benchmark.kind == "terra-incognita":
        annotations, images = (files[name] for name in terra.UNPACKED)
        return Copy(terra.assemble(benchmark, annotations, images, images_folder(folder, origins)), origins)
    if benchmark.kind == "domain-net":
        listed = domain_net.listed_images(benchmark, files)
        destination = images_folder(folder, [files[name] for name in needed])
        return Copy(domain_net.assemble(benchmark, files, listed, destination), origins, listed)
    return _from_one_file(benchmark, origins[0], folder)


def _from_mirror(benchmark: Benchmark, files: list[Path], folder: Path) -> Copy:
    from builders.domainbed import parquet

    root = parquet.assemble(benchmark, files, images_folder(folder, files))
    if missing := [domain for domain in benchmark.domains if not (root / domain).is_dir()]:
        raise UserError(
            f"{first_few([str(path) for path in files])} has no images of {first_few(missing)}. "
            "Put all of the mirror's Parquet files in one folder, and give that to --from."
        )
    return Copy(root, files, from_mirror=True)


def _from_one_file(benchmark: Benchmark, path: Path, folder: Path) -> Copy:
    if _is_parquet(path):
        return _from_mirror(benchmark, [path], folder)
    top = unpack(path, images_folder(folder, [path]))
    if root := find_folder(top, benchmark.is_root):
        return _in_place(benchmark, root, [path], _files_in(benchmark, root))
    raise _not_this_dataset(benchmark, path, top)


def _not_this_dataset(benchmark: Benchmark, given: Path, top: Path) -> UserError:
    while len(names := entries(top)[0]) == 1 and not (top / names[0]).is_symlink():
        top /= names[0]
    return UserError(
        f"{given} does not hold {benchmark.label}: no folder in it has all of {', '.join(benchmark.domains)} "
        f"(found: {first_few(names, 8) or 'no folders'}). Give --from DomainBed's folder {benchmark.folder}, or "
        f"{first_few([_short(source) for source in reversed(benchmark.files)], 2)}. "
        "For another packaging, use `dgcli prepare folder`."
    )
