"""Turning a user's text file into text."""

from pathlib import Path

import charset_normalizer

from dgcli.core.errors import UserError
from dgcli.core.log import warn

# What editors and spreadsheets write. Short texts fit many rarer code pages just as well, and come out garbled.
_ENCODINGS = [
    "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32",
    "cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp949",
]  # fmt: skip


def read_text(path: Path) -> str:
    """The text of a file in any usual encoding, without its byte-order mark. Line ends stay as they are."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False)
    match = min(matches, key=_doubt, default=None)
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not a text file. Save it as UTF-8 text; from a spreadsheet, choose CSV UTF-8.")
    if not match.encoding.startswith("utf"):
        warn(f"{path} is not UTF-8 and was read as {match.encoding}. If its letters look wrong, save it as UTF-8.")
    return str(match).lstrip("\ufeff")


def _doubt(match: charset_normalizer.CharsetMatch) -> tuple[bool, float, bool, float]:
    """Valid UTF-8 is no accident. Among equally clean readings, Western European is the likeliest."""
    names = match.could_be_from_charset
    return "utf_8" not in names or "\0" in str(match), round(match.chaos, 1), "cp1252" not in names, -match.coherence
