"""A method in a file of the user's, as in `--algo ./method.py`."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from dgcli.algorithms import code
from dgcli.algorithms.base import Algorithm
from dgcli.algorithms.hparams import fields_of
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.files import digest_of, replacing
from dgcli.core.names import choose


class MethodError(UserError):
    """The user's code failed, at the line that the message names."""


@dataclass(frozen=True)
class MethodFile:
    path: Path
    sources: dict[Path, bytes]
    """The file and the user's modules that it imports, as they were when they were loaded."""
    methods: dict[str, type[Algorithm]]

    @property
    def is_edited(self) -> bool:
        return any(not file.is_file() or file.read_bytes() != source for file, source in self.sources.items())

    def copy_to(self, folder: Path) -> None:
        for file, source in self.sources.items():
            with replacing(folder / file.relative_to(self.path.parent)) as scratch:
                scratch.write_bytes(source)

    def remove_from(self, folder: Path) -> None:
        for file in self.sources:
            (folder / file.relative_to(self.path.parent)).unlink()

    def argument(self, method: type[Algorithm]) -> str:
        """What `--algo` takes in the file's folder."""
        return f"{self.path.name}:{method.__name__}" if len(self.methods) > 1 else self.path.name


_LOADED: dict[Path, MethodFile] = {}
_FILES: dict[type[Algorithm], MethodFile] = {}
_SHOWN_AS: dict[str, str] = {}
"""Each file of the user's, named from its method's folder: a sweep runs a copy, which is not the one to edit."""


def load(argument: str) -> type[Algorithm]:
    """`argument` is FILE.py, or FILE.py:CLASS."""
    name, _, wanted = (argument, "", "") if argument.lower().endswith(".py") else argument.rpartition(":")
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give the path of the method's file, or a name from `dgcli list`.")
    if path not in _LOADED or _LOADED[path].is_edited:
        with pointing_at_method_files():
            _LOADED[path] = file = _run(path)
        _FILES.update(dict.fromkeys(file.methods.values(), file))
    found = _LOADED[path].methods
    if not found:
        raise UserError(
            f"{name} defines no method. It needs a subclass of Penalty, Risk or Update from dgcli.algorithms."
        )
    if not wanted and len(found) > 1:
        raise UserError(f"{name} defines {' and '.join(found)}. Name one, as in --algo {name}:{[*found][-1]}")
    return found[choose(wanted, found, f"method in {name}:")] if wanted else next(iter(found.values()))


def files_of(methods: Sequence[type[Algorithm]]) -> dict[type[Algorithm], MethodFile]:
    return {method: _FILES[method] for method in methods if method in _FILES}


def _run(path: Path) -> MethodFile:
    module = ModuleType(f"dgcli_method_{digest_of(str(path))[:12]}")
    module.__file__ = str(path)
    sources = {file: file.read_bytes() for file in code.files_imported(module.__name__, path)}
    _SHOWN_AS.update({str(file): file.relative_to(path.parent).as_posix() for file in sources})
    sys.modules[module.__name__] = module
    with _importing_from(path.parent, sources.keys() - {path}):
        exec(compile(sources[path], path, "exec"), vars(module))
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        defined = [c for c in classes if issubclass(c, Algorithm) and c.__module__ == module.__name__]
        methods = [c for c in defined if "name" in vars(c) or not any(c in other.__mro__[1:] for other in defined)]
        for method in methods:
            _complete(method, path)
    return MethodFile(path, sources, {method.__name__: method for method in methods})


@contextmanager
def _importing_from(folder: Path, files: set[Path]) -> Iterator[None]:
    """These very files are imported, whatever else has their names, and are then forgotten with no bytecode left."""
    tops = {file.relative_to(folder).parts[0].removesuffix(".py") for file in files} - sys.stdlib_module_names

    def taken_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] in tops}

    namesakes, writes_none = taken_out(), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.path_importer_cache.pop(str(folder), None)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes_none
        taken_out()
        sys.modules.update(namesakes)


def _complete(method: type[Algorithm], path: Path) -> None:
    """A class is named after itself unless it says otherwise, and what needs its modules is worked out now."""
    if "name" not in vars(method):
        method.name = method.__name__.lower()
    if "label" not in vars(method):
        method.label = method.__name__
    if lacking := sorted(getattr(method, "__abstractmethods__", ())):
        raise MethodError(f"{method.__name__} in {path.name} must define {' and '.join(lacking)}.")
    try:
        fields_of(method.Hparams)
    except (TypeError, NameError) as error:
        raise MethodError(
            f"{method.__name__}.Hparams in {path.name} must be a @dataclass(frozen=True) of fields such as "
            f'weight: float = hparam(0.1, "What it is."), and is not: {error}'
        ) from None
    code.code_digest(method)


@contextmanager
def pointing_at_method_files() -> Iterator[None]:
    """An exception that passed through a user's file becomes a message with those lines alone."""
    try:
        yield
    except DgcliError:
        raise
    except Exception as error:
        if "out of memory" in str(error):  # whichever line happens to ask for it is not at fault
            raise
        frames = traceback.extract_tb(error.__traceback__)
        places = [(f.filename, f"{f.lineno}, in {f.name}", f.line) for f in frames]
        if isinstance(error, SyntaxError):
            places.append((str(error.filename), str(error.lineno), error.text))
        lines = [f"{_SHOWN_AS[f]}, line {at}:\n    {(text or '').strip()}" for f, at, text in places if f in _SHOWN_AS]
        if not lines:
            raise
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise MethodError("\n".join([*lines, f"{type(error).__name__}: {reason}"])) from error


def wrong_return(function: object, wanted: str) -> MethodError:
    """For a mistake that shows only after the user's function has returned."""
    where = getattr(function, "__code__", None)
    place = f"{_SHOWN_AS.get(where.co_filename, where.co_filename)}, line {where.co_firstlineno}: " if where else ""
    return MethodError(f"{place}{getattr(function, '__qualname__', function)} must return {wanted}.")
