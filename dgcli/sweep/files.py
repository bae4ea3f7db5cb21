"""Sweep files: the user's own, and the ones that come with dgcli."""

import tomllib
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.names import choose
from dgcli.core.text import read_text
from dgcli.sweep.spec import Spec, parse_spec

_SHIPPED = Path(__file__).with_name("shipped")


def shipped() -> dict[str, str]:
    """Each ready sweep's description, by name."""
    return {path.stem: read_spec(path).description for path in sorted(_SHIPPED.glob("*.toml"))}


def locate_file(name: str) -> Path:
    """The file at this path, or else the ready sweep of this name."""
    if Path(name).is_file():
        return Path(name)
    files = {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}
    try:
        return files[choose(name, files, "sweep")]
    except UserError as error:
        raise UserError(f"There is no file {name}. {error}") from None


def read_spec(path: Path, encoding: str | None = None) -> Spec:
    try:
        content = tomllib.loads(read_text(path, encoding))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f'{path} is not valid TOML: {error}. A line looks like algo = ["erm", "ridg"].') from None
    if not content:
        raise UserError(f'{path} is empty. A sweep file has lines like algo = ["erm", "ridg"].')
    return parse_spec(content, str(path))
