"""What a user asks `sweep` for. Flags and sweep files both give a `Spec`; whatever is left out is None or empty."""

from collections import Counter
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, ValidationError

from dgcli.config.request import SETTING_FLAGS
from dgcli.core.errors import UserError
from dgcli.core.names import choose, find, fold


def _as_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _as_names(value: Any) -> Any:
    """Domains can be years or angles, which a file gives as numbers."""
    names = [value] if type(value) is int else _as_list(value)
    return [str(name) if type(name) is int else name for name in names] if isinstance(names, list) else names


def _join_dotted_keys(table: Any) -> Any:
    """TOML reads the key `dann.lambda` as a table inside a table."""
    if not isinstance(table, dict):
        return table
    nested = {key: value for key, value in table.items() if isinstance(value, dict)}
    flat = {key: value for key, value in table.items() if key not in nested}
    joined = {f"{method}.{key}": value for method, inner in nested.items() for key, value in inner.items()}
    for key in flat.keys() & joined.keys():
        raise UserError(f"{key} is given twice, with and without quotes. Keep one.")
    return flat | joined


Names = Annotated[list[str], BeforeValidator(_as_names)]
Count = Annotated[StrictInt, Field(ge=1)]
Value = StrictBool | StrictInt | float | str | list[StrictInt | float | str]
Values = Annotated[list[Value], BeforeValidator(_as_list), Field(min_length=1)]


class Variant(BaseModel):
    """Every combination of these methods, datasets, held-out domains, grid values, draws and trials is a job."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    algo: Names = []
    dataset: Names = []
    target: Names = []
    source: Names = []
    single_source: StrictBool | None = None
    preset: str | None = None
    backbone: str | list[str] | None = None
    frozen: StrictBool | None = None
    steps: Count | None = None
    image_size: Count | None = None
    batch_size: Count | None = None
    minutes: StrictFloat | StrictInt | None = None
    augment: str | None = None
    seed: StrictInt | None = None
    draws: Count | None = None
    trials: Count | None = None
    set: Annotated[dict[str, Value], BeforeValidator(_join_dotted_keys)] = {}
    grid: Annotated[dict[str, Values], BeforeValidator(_join_dotted_keys)] = {}

    def given(self) -> dict[str, Any]:
        """Returns the keys that were not left out, with their values."""
        return {key: value for key, value in self if value is not None and value != [] and value != {}}

    def choices(self) -> dict[str, list[Any]]:
        """Returns the values to try for each setting or hyper-parameter: one if it is fixed, several for a grid."""
        entries = []
        for key, value in self.given().items():
            if key in SETTING_FLAGS:
                entries.append((key, value if isinstance(value, list) else [value]))
        entries += [(key, [value]) for key, value in self.set.items()]
        entries += self.grid.items()
        for key, count in Counter(fold(key) for key, _ in entries).items():
            if count > 1:
                typed = next(typed for typed, _ in entries if fold(typed) == key)
                raise UserError(f"{typed} is given twice. Give it one value, or one grid.")
        return dict(entries)


class Spec(Variant):
    """A sweep, with the keys of a sweep file."""

    description: str = ""
    selection: str | None = None
    keep: str | None = None
    explain: StrictBool | None = None
    adapt: Names = []
    log: Names = []
    variant: list[Variant] = []
    """If there are any, these are run. Each takes from above what it does not say itself."""


def parse_spec(content: dict[str, Any], origin: str) -> Spec:
    """Checks the keys and values that came from `origin`, a file or the command line."""
    try:
        content = _normalize_keys(content, Spec)
        tables = content.get("variant")
        if isinstance(tables, list):
            content["variant"] = [_normalize_keys(item, Variant) if isinstance(item, dict) else item for item in tables]
        return Spec(**content)
    except UserError as error:
        raise UserError(f"In {origin}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        raise UserError(f"In {origin}: {where} cannot be {first['input']!r}. {first['msg']}.") from None


def _normalize_keys(content: dict[str, Any], model: type[Variant]) -> dict[str, Any]:
    normalized = {choose(key, model.model_fields, "key"): value for key, value in content.items()}
    if len(normalized) < len(content):
        raise UserError(f"One of the keys {', '.join(content)} is given twice, in two spellings. Keep one.")
    return normalized


def merge_layers(*layers: Variant) -> Variant:
    """Merges variants key by key, and the later one wins. All settings end up in `grid`."""
    merged: dict[str, Any] = {}
    choices: dict[str, list[Any]] = {}
    for layer in layers:
        merged |= layer.given()
        for key, values in layer.choices().items():
            choices[find(key, choices) or key] = values
    other_keys = Variant.model_fields.keys() - {*SETTING_FLAGS, "set", "grid"}
    return Variant(**{key: value for key, value in merged.items() if key in other_keys}, grid=choices)
