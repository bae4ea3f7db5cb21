"""Refuses the members of a plug-in method that dgcli would ignore, such as `loss` for `losses`."""

import ast
import difflib
import re
from collections.abc import Iterable
from functools import cache
from inspect import isfunction, isroutine
from pathlib import Path
from typing import Any

from dgcli.algorithms import code, syntax
from dgcli.algorithms.base import Algorithm, Needs
from dgcli.algorithms.method_files import MethodError
from dgcli.algorithms.roles import Average, Risk, Update
from dgcli.core.log import warn

_BASE_BY_ROLE: dict[str, type[Algorithm]] = {"update": Update, "risk": Risk, "average": Average}

_HOOK_LIKE = re.compile(
    r"""(?:^|_) (?:
        (?:on|pre|post|end|lr|fit|init|test) (?:_|$)
        | before | after | begin | start | finish | final | conclude | setup | teardown | reset | configure | initiali
        | hook | callback | step | epoch | batch | train | valid | eval | infer | predict | forward | backward | update
        | loss | penal | regulari | objective | criteri | optimi | schedul | grad | param | state | augment | transform
    )""",
    re.VERBOSE,
)
"""The words from which training libraries name their hooks and settings."""


@cache
def check_members(method: type[Algorithm]) -> None:
    """Raises `MethodError` for a member that looks like a hook, and that neither dgcli nor the method's code uses."""
    members = _authors_members(method)
    base = _BASE_BY_ROLE.get(method.role, Algorithm)
    for name in sorted(getattr(base, "__abstractmethods__", ())):
        if not hasattr(method, name):
            raise MethodError(f"{method.__name__} has the role {method.role}, so it must define {name}.")

    inherited = [cls for cls in method.__mro__ if not _is_authors(cls, method)]
    known = {name for cls in (base, *inherited) for name in dir(cls)} | {"name", "label"}
    aliased = [members[name] for name in known & members.keys() if isroutine(members[name])]
    uses = _Uses(code.sources_of(method).values())
    for name, value in members.items():
        if name not in known and name not in uses.on_self and not any(value is hook for hook in aliased):
            _check_unknown(method, name, value, known, uses)

    if "losses" in members:
        check_takes_losses(method, f"{method.__name__}.losses")


def check_takes_losses(method: type[Algorithm], losses: str) -> None:
    """Raises `MethodError` if the method is an `Update` whose code never asks for the losses, which are named so."""
    if method.role == "update" and {"losses", "objective"}.isdisjoint(_Uses(code.sources_of(method).values()).anywhere):
        raise MethodError(
            f"{losses} would be ignored, since {method.__name__}.step replaces the whole update. In step, minimize "
            "the loss from self.learner.objective(self.learner.forward(batch))."
        )


class _Uses:
    """The attributes that some source files read.

    Attributes:
        on_self: Those read from `self`, `cls` or `super()`.
        anywhere: Those read from any object.
        is_dynamic: Whether `getattr(self, ...)` may read others.
    """

    def __init__(self, sources: Iterable[bytes]) -> None:
        self.on_self: set[str] = set()
        self.anywhere: set[str] = set()
        self.is_dynamic = False
        for tree in filter(None, map(syntax.parse, sources)):
            for node in ast.walk(tree):
                if isinstance(node, ast.Attribute):
                    self.anywhere.add(node.attr)
                    if _is_self(node.value):
                        self.on_self.add(node.attr)
                elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "getattr":
                    self.is_dynamic |= any(map(_is_self, node.args[:1]))


def _is_self(node: ast.expr) -> bool:
    name = node.func if isinstance(node, ast.Call) else node
    return getattr(name, "id", "") in ("self", "cls", "super", "type")


def _authors_members(method: type[Algorithm]) -> dict[str, Any]:
    classes = [cls for cls in reversed(method.__mro__) if _is_authors(cls, method)]
    return {name: value for cls in classes for name, value in vars(cls).items() if not name.startswith("_")}


def _is_authors(cls: type, method: type[Algorithm]) -> bool:
    """Returns whether a class is the method, or a base class or mixin of it that is neither dgcli's nor a library's."""
    if cls.__module__.startswith("dgcli."):
        return cls is method
    files = {Path(value.__code__.co_filename) for value in vars(cls).values() if isfunction(value)}
    return issubclass(cls, Algorithm) or not files.isdisjoint(code.sources_of(method))


def _check_unknown(method: type[Algorithm], name: str, value: Any, known: set[str], uses: _Uses) -> None:
    problem = f"{method.__name__}.{name} would be ignored"
    for base in _BASE_BY_ROLE.values():
        if hasattr(base, name):
            raise MethodError(f"{problem}: dgcli uses it only in a subclass of {base.__name__}. Derive from that.")

    problem += ": dgcli has no such member, and the method's code never uses it."
    by_lower_case = {member.lower(): member for member in known if not member.startswith("_")}
    nearest = difflib.get_close_matches("needs" if isinstance(value, Needs) else name.lower(), by_lower_case, 1, 0.8)
    if nearest:
        raise MethodError(f"{problem} Did you mean {by_lower_case[nearest[0]]}? If not, rename it _{name}.")
    if name in uses.anywhere or uses.is_dynamic:
        return
    remedy = f"Use a member from docs/methods.md, or rename it _{name} if it is a helper."
    if _HOOK_LIKE.search(name):
        raise MethodError(f"{problem} {remedy}")
    if isroutine(value):
        warn(f"{problem} {remedy}")
