"""Loads a method from a user's file, as in `--algo ./method.py`."""

import os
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
from dgcli.algorithms.syntax import syntax_digest
from dgcli.core.errors import DgcliError, UserError
from dgcli.core.files import digest_of, replacing
from dgcli.core.names import choose
from dgcli.core.shell import quote


class MethodError(UserError):
    """The user's code failed, at the line that the message names."""


@dataclass(frozen=True)
class MethodFile:
    """A user's file that has been run, with the methods that it defines by class name."""

    path: Path
    sources: dict[Path, bytes]
    """The file and the user's modules that it imports, as they were when they were loaded."""
    methods: dict[str, type[Algorithm]]
    module: ModuleType

    @property
    def is_edited(self) -> bool:
        return any(not file.is_file() or file.read_bytes() != source for file, source in self.sources.items())

    def copy_to(self, folder: Path) -> None:
        """Writes the code as it was loaded, whatever the files hold by then.

        A copy that differs only in comments or layout stays, as the record of the bytes that a run began with.
        """
        for file, source in self.sources.items():
            copy = folder / file.relative_to(self.path.parent)
            if not copy.is_file() or syntax_digest(copy.read_bytes()) != syntax_digest(source):
                with replacing(copy) as scratch:
                    scratch.write_bytes(source)

    def remove_from(self, folder: Path) -> None:
        """Deletes what `copy_to` wrote."""
        for file in self.sources:
            (folder / file.relative_to(self.path.parent)).unlink()

    def argument(self, method: type[Algorithm]) -> str:
        """Returns the value of `--algo` that selects this method, from the file's folder."""
        return f"{self.path.name}:{method.__name__}" if len(self.methods) > 1 else self.path.name


_FILE_BY_PATH: dict[Path, MethodFile] = {}
_FILE_BY_METHOD: dict[type[Algorithm], MethodFile] = {}
_SHORT_NAMES: dict[str, str] = {}
"""Each user file's path from its method's folder. Errors show that, since a sweep runs a copy of the original."""


def load(argument: str) -> type[Algorithm]:
    """Returns the method that FILE.py or FILE.py:CLASS names."""
    name = argument
    class_name = ""
    if not argument.lower().endswith(".py"):
        name, _, class_name = argument.rpartition(":")
    file = load_file(name, "Give the path of the method's file, or a name from `dgcli list`.")
    names = list(file.methods)
    if not names:
        raise UserError(
            f"{name} defines no method. It needs a subclass of Penalty, Risk or Update from dgcli.algorithms."
        )
    if class_name:
        return file.methods[choose(class_name, names, f"method in {name}:")]
    if len(names) > 1:
        example = quote(f"{name}:{names[-1]}")
        raise UserError(f"{name} defines {' and '.join(names)}. Name one, as in --algo {example}")
    return file.methods[names[0]]


def load_file(name: str, remedy: str) -> MethodFile:
    """Runs a user's file, unless it has been run and not edited since. `remedy` is said if there is no such file."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (pathlib raises for an unknown user)
    if not path.is_file():
        raise UserError(f"There is no file {path}. {remedy}")
    file = _FILE_BY_PATH.get(path)
    if file is None or file.is_edited:
        with pointing_at_method_files():
            file = _run_file(path)
        _FILE_BY_PATH[path] = file
        _FILE_BY_METHOD.update(dict.fromkeys(file.methods.values(), file))
    return file


def files_of(methods: Sequence[type[Algorithm]]) -> dict[type[Algorithm], MethodFile]:
    """Returns the file of each of these methods that came from a user's file."""
    return {method: _FILE_BY_METHOD[method] for method in methods if method in _FILE_BY_METHOD}


def loaded_methods() -> list[type[Algorithm]]:
    """Returns the methods of the users' files that this process has run, as each was last loaded."""
    return [method for file in _FILE_BY_PATH.values() for method in file.methods.values()]


def _run_file(path: Path) -> MethodFile:
    module = ModuleType(f"dgcli_method_{digest_of(str(path))[:12]}")
    module.__file__ = str(path)
    sources = {file: file.read_bytes() for file in code.files_imported(module.__name__, path)}
    _SHORT_NAMES.update({str(file): file.relative_to(path.parent).as_posix() for file in sources})
    sys.modules[module.__name__] = module
    with _importing_from(path.parent, sources.keys() - {path}):
        exec(compile(sources[path], path, "exec"), vars(module))
        methods = _methods_in(module)
        for method in methods:
            _prepare(method, path)
    return MethodFile(path, sources, {method.__name__: method for method in methods}, module)


def _methods_in(module: ModuleType) -> list[type[Algorithm]]:
    """Returns the methods that a module defines, except those without a `name` that only serve as a base class."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    defined = [cls for cls in classes if issubclass(cls, Algorithm) and cls.__module__ == module.__name__]
    bases = {base for cls in defined for base in cls.__mro__[1:]}
    return [cls for cls in defined if "name" in vars(cls) or cls not in bases]


@contextmanager
def _importing_from(folder: Path, files: set[Path]) -> Iterator[None]:
    """Makes imports find these files, even if modules of their names are loaded. Leaves no module or bytecode."""
    top_names = {file.relative_to(folder).parts[0].removesuffix(".py") for file in files} - sys.stdlib_module_names

    def pop_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in top_names}

    shadowed = pop_modules()
    dont_write_bytecode = sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.path_importer_cache.pop(str(folder), None)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = dont_write_bytecode
        pop_modules()
        sys.modules.update(shadowed)


def _prepare(method: type[Algorithm], path: Path) -> None:
    """Gives a method its default name and label, and checks it. Call it while the user's modules are loaded."""
    if "name" not in vars(method):
        method.name = method.__name__.lower()
    if "label" not in vars(method):
        method.label = method.__name__
    missing = sorted(getattr(method, "__abstractmethods__", ()))
    if missing:
        raise MethodError(f"{method.__name__} in {path.name} must define {' and '.join(missing)}.")
    try:
        fields_of(method.Hparams)
    except (TypeError, NameError) as error:
        raise MethodError(
            f"{method.__name__}.Hparams in {path.name} must be a @dataclass(frozen=True) of fields such as "
            f'weight: float = hparam(0.1, "What it is."), and is not: {error}'
        ) from None
    code.sources_of(method)  # cached here, like the fields, since both need those modules


@contextmanager
def pointing_at_method_files() -> Iterator[None]:
    """Turns an exception that passed through a user's file into a `MethodError` that shows only the user's lines."""
    try:
        yield
    except DgcliError:
        raise
    except Exception as error:
        from dgcli.core.devices import is_out_of_memory

        if is_out_of_memory(error):  # whichever line happens to ask for it is not at fault
            raise
        lines = _user_traceback(error)
        if not lines:
            raise
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise MethodError("\n".join([*lines, f"{type(error).__name__}: {reason}"])) from error


def _user_traceback(error: Exception) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, f"{frame.lineno}, in {frame.name}", frame.line) for frame in frames]
    if isinstance(error, SyntaxError):
        places.append((str(error.filename), str(error.lineno), error.text))
    return [
        f"{_SHORT_NAMES[file]}, line {line}:\n    {(source or '').strip()}"
        for file, line, source in places
        if file in _SHORT_NAMES
    ]


def return_value_error(function: object, expected: str) -> MethodError:
    """Returns the error for a function that returned the wrong thing. No traceback shows it, so this names its line."""
    message = f"{getattr(function, '__qualname__', function)} must return {expected}."
    compiled = getattr(function, "__code__", None)
    if compiled is None:
        return MethodError(message)
    file = _SHORT_NAMES.get(compiled.co_filename, compiled.co_filename)
    return MethodError(f"{file}, line {compiled.co_firstlineno}: {message}")
