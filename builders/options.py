"""What `dgcli prepare` was asked for."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from dgcli.core.names import as_names
from dgcli.dataset.columns import Reading

_FLAGS = {"source": "--from", "urls": "--url", "tables": "--table", "verify": "--no-verify"}


@dataclass(frozen=True)
class Options:
    """One field for each flag of `dgcli prepare`. A path can be given as a string."""

    source: Path | None = None
    name: str | None = None
    captions: Path | None = None
    class_texts: Path | None = None
    urls: tuple[str, ...] = ()
    verify: bool = True
    skip_bad: bool = False
    weights: Path | None = None
    art: str | None = None
    paint: str | None = None
    cartoon: str | None = None
    art_style: Path | None = None
    paint_style: Path | None = None
    cartoon_style: Path | None = None
    size: int | None = None
    classes: int | None = None
    release: bool = False
    device: str = "auto"
    replace: bool = False
    tables: tuple[Path, ...] = ()
    columns: tuple[str, ...] = ()
    literal: tuple[str, ...] = ()
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name in ("urls", "columns", "literal"):
            vars(self)[name] = as_names(getattr(self, name))
        tables = [self.tables] if isinstance(self.tables, str | Path) else self.tables
        vars(self)["tables"] = tuple(map(Path, tables))
        for field in fields(self):
            if field.type == Path | None and (path := getattr(self, field.name)) is not None:
                vars(self)[field.name] = Path(path)

    @cached_property
    def reading(self) -> Reading:
        return Reading(self.encoding, self.columns, self.literal)

    def given(self) -> dict[str, object]:
        """The fields that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


def flag(field: str) -> str:
    return _FLAGS.get(field, "--" + field.replace("_", "-"))
