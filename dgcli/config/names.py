"""The names of a run's settings. A method's hyper-parameter is `dann.lambda`, or `lambda` where no other has that."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dgcli.algorithms.base import Algorithm
from dgcli.algorithms.hparams import Common, Field, fields_of
from dgcli.config.settings import Execution, Settings
from dgcli.core.errors import UserError
from dgcli.core.names import choose


@dataclass(frozen=True)
class SettingNames:
    algorithm: str
    fields: dict[str, Field]
    """By the name that is stored, which is the short one wherever that is unambiguous."""
    meanings: dict[str, list[str]]
    """The stored names that each name a user may type could stand for."""
    owners: dict[str, str]
    """The method of each stored name that belongs to one."""

    @classmethod
    def of(cls, methods: Sequence[type[Algorithm]]) -> "SettingNames":
        general = {**fields_of(Settings), **fields_of(Execution), **fields_of(Common)}
        uses = Counter([*general, *(name for method in methods for name in fields_of(method.Hparams))])
        fields, meanings, owners = dict(general), {name: [name] for name in general}, {}
        for method in methods:
            for name, field in fields_of(method.Hparams).items():
                stored = name if uses[name] == 1 else f"{method.name}.{name}"
                fields[stored], meanings[f"{method.name}.{name}"], owners[stored] = field, [stored], method.name
                if name not in general:
                    meanings.setdefault(name, []).append(stored)
        return cls("+".join(method.name for method in methods), fields, meanings, owners)

    @property
    def hparams(self) -> list[str]:
        return [*fields_of(Common), *self.owners]

    def completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A stored run's values under today's names. A setting that came later has its default: the old behaviour.

        Runs of dgcli 0.1 hold a single `lambda` for `dann.lambda` and `fishr.lambda`.
        """
        return {
            name: stored.get(name, stored.get(name.rpartition(".")[2], field.default))
            for name, field in self.fields.items()
            if name not in fields_of(Execution)
        }

    def typed(self, name: str) -> list[str]:
        if "." not in name:  # the short names alone make a readable list of choices
            short = [known for known in self.meanings if "." not in known]
            return self.meanings[choose(name, short, f"setting for {self.algorithm}:")]
        return self.meanings[choose(name, self.meanings, f"setting for {self.algorithm}:")]

    def only_meaning(self, name: str) -> str:
        first, *others = self.typed(name)
        if others:
            raise UserError(f"In {self.algorithm}, {name} could be {' or '.join([first, *others])}. Give one of these.")
        return first

    def seen_from(self, method: str | None, name: str) -> str:
        """The stored name of what a method, or a preset's section for it, calls `name`."""
        return self.meanings.get(f"{method}.{name}", [name])[0]
