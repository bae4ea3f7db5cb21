"""Finding methods by name, and deciding which combine."""

import importlib
import pkgutil
import re
import typing
from functools import cache
from importlib.metadata import entry_points
from itertools import permutations

from dgcli.algorithms import method_files, methods
from dgcli.algorithms.base import Algorithm, Role
from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.names import choose, shown_label

ENTRY_POINTS = "dgcli.algorithms"

_METHOD = re.compile(
    r"""\s*(
        erm\+\+ (?=\s*(?:\+|$))                                # the one name with a + in it
        | (?:[./~\\]|[a-z]:) .*? \.py (?::\w+)? (?=\s*(?:\+|$))  # a path, which may also hold a +
        | [^+]+
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_FILE = re.compile(r"(?i).*\.py(:\w+)?")

_WHY_EXCLUSIVE = {
    "update": "each replaces the whole update",
    "risk": "each decides how the classification loss is weighted",
    "network": "each changes the forward pass",
    "prediction": "each changes how predictions are made",
    "average": "each keeps its own average of the weights",
}


@cache
def algorithms() -> dict[str, type[Algorithm]]:
    """Returns the installed methods by name: those in `methods/`, and those that other packages offer."""
    found: dict[str, type[Algorithm]] = {}
    for module in pkgutil.iter_modules(methods.__path__):
        for value in vars(importlib.import_module(f"{methods.__name__}.{module.name}")).values():
            if isinstance(value, type) and issubclass(value, Algorithm) and "name" in vars(value):
                found[value.name] = value
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            plugin = entry.load()
            if not issubclass(plugin, Algorithm) or not plugin.label or plugin.name in found:
                raise TypeError("it is not an Algorithm with a label and a name of its own")
        except Exception as error:  # somebody else's package must not take every command down
            warn(f"The method {entry.value} was not loaded: {error}")
        else:
            found[plugin.name] = plugin
    return dict(sorted(found.items()))


def split(text: str) -> list[str]:
    """Splits a combination such as `ridg+./mine.py+erm++` into its names and paths."""
    return [part.strip() for part in _METHOD.findall(text)] or [text]


def is_file(part: str) -> bool:
    """Returns whether a part of a combination is FILE.py or FILE.py:CLASS."""
    return bool(_FILE.fullmatch(part))


def _find(part: str) -> type[Algorithm]:
    if is_file(part):
        return method_files.load(part)
    return algorithms()[choose(part.replace(" ", ""), algorithms(), "algorithm")]


def parse(text: str) -> list[type[Algorithm]]:
    """Returns the methods of a combination such as `ridg+./mine.py+swad`, in one order however they were typed.

    Raises:
        UserError: A method is unknown, or two cannot be combined.
    """
    chosen = list(dict.fromkeys(map(_find, split(text))))
    if len(chosen) > 1:
        chosen = [method for method in chosen if method is not algorithms()["erm"]]
    for first, second in permutations(chosen, 2):
        reason = _conflict(first, second)
        if reason:
            problem = f"{first.label} and {second.label} cannot be combined: {reason}."
            raise UserError(f"{shown_label(problem)} Choose one of them.")
    roles = typing.get_args(Role)
    for method in chosen:
        if method.role not in roles:
            raise UserError(f"{method.label} has the unknown role {method.role!r}. Choose from: {', '.join(roles)}.")
    return sorted(chosen, key=lambda method: (roles.index(method.role), method.needs.texts, method.name))


def _conflict(first: type[Algorithm], second: type[Algorithm]) -> str | None:
    """Returns why two methods cannot be combined, or None. It must be asked in both orders."""
    if first.name == second.name:
        return f"both have the name {first.name}"
    if first.role == second.role and first.role in _WHY_EXCLUSIVE:
        return _WHY_EXCLUSIVE[first.role]
    if first.makes_optimizer() and second.makes_optimizer():
        return "each makes the shared optimizer"
    if first.predicts() and (second.predicts() or second.role == "average" or second.transductive):
        return f"{first.label} has a predict of its own, which {second.label} would change"
    if first.transductive and second.transductive:
        return "each has its own way of looking at the other test images"
    if first.role == "update":
        if second.role in ("risk", "penalty", "network") and not first.takes_losses:
            return f"{first.label} has an update of its own, with no shared forward pass for {second.label} to join"
        if second.swaps_optimizer:
            return f"{first.label} has an update of its own, and {second.label} needs to switch the optimizer"
    return None
