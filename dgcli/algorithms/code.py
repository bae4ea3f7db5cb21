"""A digest of a method's code, which is part of a run's identity.

Files as dgcli ships them are left out, so that a run resumes after an upgrade. `python -m dgcli.algorithms.code` lists
them again after a change to `methods/`.
"""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from dgcli.algorithms import methods
from dgcli.algorithms.base import Algorithm
from dgcli.core.files import digest_of, write_text

SHIPPED = Path(__file__).with_name("shipped.txt")


def code_digest(method: type[Algorithm]) -> str | None:
    """Covers the method's file, and the author's files that it imports. None if all are as shipped."""
    return _as_loaded(tuple(method.__mro__))


@cache
def _as_loaded(ancestors: tuple[type, ...]) -> str | None:
    files: set[Path] = set()
    for ancestor in ancestors:
        file = getattr(sys.modules.get(ancestor.__module__), "__file__", None)
        if file and issubclass(ancestor, Algorithm):
            _follow(ancestor.__module__, Path(file), files)
    changed = {_digest(file) for file in files} - set(SHIPPED.read_text(encoding="utf-8").split())
    return digest_of(sorted(changed))[:12] if changed else None


def files_imported(module: str, file: Path) -> set[Path]:
    """The file itself, and the author's files that it imports."""
    found: set[Path] = set()
    _follow(module, file, found)
    return found


def shipped_listing() -> str:
    return "".join(f"{_digest(file)} {file.name}\n" for file in sorted(Path(methods.__path__[0]).glob("*.py")))


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _follow(module: str, file: Path, found: set[Path]) -> None:
    top = module.partition(".")[0]
    framework = top == "dgcli" and not module.startswith(methods.__name__)
    if file in found or framework:
        return
    found.add(file)
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    root = file.parents[len(package.split(".")) if package else 0]
    among_libraries = root.name in ("site-packages", "dist-packages")
    for name in _imported(file, package):
        if name.partition(".")[0] == top or not among_libraries:
            stem = root.joinpath(*name.split("."))
            for candidate in filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py")):
                _follow(name, candidate, found)


def _imported(file: Path, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    except (SyntaxError, ValueError):  # running the file reports that, with its line
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


if __name__ == "__main__":
    write_text(SHIPPED, shipped_listing())
