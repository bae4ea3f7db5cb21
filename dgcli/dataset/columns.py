"""What the columns of a table hold: by --columns, by their names, or failing that by their cells."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from dgcli.core.errors import UserError
from dgcli.core.messages import first_few
from dgcli.core.names import choose, fold
from dgcli.dataset.image_names import names_image
from dgcli.dataset.labels import split_named, whole_number

# Where a table has two names for one column, the earlier wins.
_NAMES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file",
             "imagefile", "imagename", "image", "img", "imageid"),
    "label": ("label", "class", "classname", "labelname", "category", "labels"),
    "domain": ("domain", "domainname", "env", "environment"),
    "caption": ("caption", "captions", "text", "texts", "sentence", "sentences", "description", "definition"),
    "split": ("split", "subset", "partition", "set"),
    "group": ("group", "groupid"),
    "id": ("imageid", "cocoid", "imgid", "imgname", "idcode", "id"),
}  # fmt: skip
_LIKELY_LABELS = ("classid", "labelid", "categoryid", "classes", "target", "diagnosis", "dx", "species", "breed")
_FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}

Wanted = Literal["label", "caption"]
Meanings = dict[str, list[int]]
"""The positions of the columns that we know. Captions can take several, as in caption1, caption2; so can one-hot
labels."""


class Reading:
    """What --encoding, --columns and --literal say about the files of one command."""

    def __init__(self, encoding: str | None = None, columns: Iterable[str] = (), literal: Iterable[str] = ()) -> None:
        self.encoding, self.literal = encoding, set(literal)
        self.columns: dict[str, str] = {}
        for pair in (pair for given in columns for pair in re.split(r",(?=[^,=]*=)", given)):
            role, equals, name = (part.strip() for part in pair.partition("="))
            if not equals:
                raise UserError(f"--columns {pair!r} is not of the form ROLE=COLUMN. For example: path=id,label=breed")
            if self.columns.setdefault(choose(role, _NAMES, "role in --columns"), name) != name:
                raise UserError(f"--columns gives {role} twice. Keep one.")
        self._unused = {role for role, name in self.columns.items() if name}

    def chosen(self, header: Sequence[str]) -> Meanings:
        """The columns of this header that --columns names. `a+b` is several, and an empty name is none."""
        names, found = list(map(_plain, header)), Meanings()
        for role, name in self.columns.items():
            several = role in ("label", "caption") and _plain(name) not in names
            parts = list(map(_plain, name.split("+") if several else [name]))
            if not name or set(parts) <= set(names):
                found[role] = [names.index(part) for part in parts if part]
        return found

    def note_use(self, header: Sequence[str]) -> None:
        self._unused -= self.chosen(header).keys()

    def check_used(self) -> None:
        if unused := [f"{role}={self.columns[role]}" for role in sorted(self._unused)]:
            raise UserError(
                f"--columns {first_few(unused)} names no column of a table that was read. Use the names in its "
                "header, or numbers from 1 if it has none."
            )


def _plain(name: str) -> str:
    return fold("".join(name.split()).strip("#\"'\ufeff\u200b"))


def by_names(header: Sequence[str], reading: Reading, origin: object) -> Meanings:
    found = reading.chosen(header)
    taken = {position for positions in found.values() for position in positions}
    names = ["" if position in taken else _plain(name) for position, name in enumerate(header)]
    repeated = []
    for role, aliases in _NAMES.items():
        plain = [name.rstrip("0123456789") for name in names] if role == "caption" else names
        if role not in found and (alias := next((alias for alias in aliases if alias in plain), None)):
            positions = [position for position, name in enumerate(plain) if name == alias]
            found[role] = sorted(positions, key=lambda position: (len(names[position]), names[position]))
            repeated += [alias] if len(positions) > 1 and role not in ("caption", "id") else []
    if repeated and len(found) > 1:
        raise UserError(f"{origin} has two columns called {repeated[0]!r}. Remove or rename one.")
    return {role: positions for role, positions in found.items() if positions}


def is_set(cell: str) -> bool | None:
    """The value of a cell in a one-hot column; None if it cannot be one."""
    return _FLAGS.get(whole_number(cell).lower())


def by_cells(header: Sequence[str], rows: Sequence[Sequence[str]], known: Meanings, wanted: Wanted) -> Meanings:
    """The path and the wanted column, where the names leave them open and the first rows show only one candidate."""
    cells = {i: [row[i] for row in rows if i < len(row) and row[i]] for i, name in enumerate(header) if _plain(name)}
    taken = {position for role, positions in known.items() if role != "id" for position in positions}
    found = Meanings()
    if "path" not in known:
        paths = [i for i, column in cells.items() if i not in taken and column and all(map(names_image, column))]
        if len(paths) == 1 or (wanted == "label" and "id" in known):
            found["path"] = paths if len(paths) == 1 else known["id"][:1]
        elif "caption" in known and len(cells) == 2 and known.keys() == {"caption"}:
            found |= {"path": others} if (others := [i for i in cells if i not in taken]) else {}
    keys = (known | found).get("path") or known.get("id") or known.get("label", [])
    free = {i: column for i, column in cells.items() if i not in taken and i not in keys}
    splits = [i for i, column in free.items() if column and all(map(split_named, column))]
    if wanted == "label" and "label" in known and "split" not in known and len(splits) == 1:
        found["split"] = splits
    if wanted not in known and keys:
        free_of_ids = {i: column for i, column in free.items() if i not in known.get("id", ())}
        if wanted == "caption":
            positions = _sentences(header, free_of_ids)
        else:
            positions = _one_hot(free_of_ids, rows) or _labels(header, free, alone=len(cells) == 2)
        found |= {wanted: positions} if positions else {}
    return found


def _sentences(header: Sequence[str], free: dict[int, list[str]]) -> list[int]:
    wordy = [i for i, column in free.items() if 3 * sum(" " in cell for cell in column) > len(column)]
    return wordy if len({_plain(header[i]).rstrip("0123456789") for i in wordy}) == 1 else []


def _one_hot(free: dict[int, list[str]], rows: Sequence[Sequence[str]]) -> list[int]:
    flags = [i for i, column in free.items() if all(is_set(cell) is not None for cell in column)]
    counts = [sum(bool(is_set(row[i])) for i in flags if i < len(row)) for row in rows]
    return flags if len(flags) > 1 and 2 * counts.count(1) > len(counts) else []


def _labels(header: Sequence[str], free: dict[int, list[str]], *, alone: bool) -> list[int]:
    likely = [i for i in free if _plain(header[i]) in _LIKELY_LABELS]
    repeating = [i for i, column in free.items() if alone and len(set(column)) < len(column)]
    return likely if len(likely) == 1 else repeating
