"""Turning a user's text file into text."""

import re
from pathlib import Path

import chardet

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.messages import first_few

_REMEDY = "Save it as UTF-8 text, or name its encoding with --encoding."


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a file, without its byte-order mark. `encoding` is --encoding. Line ends stay as they are."""
    try:
        data = path.read_bytes()
        used = encoding or _detect(data)
        text = data.decode(used).lstrip("\ufeff")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except LookupError:
        raise UserError(f"Unknown --encoding {used!r}. Use a name such as utf-8, cp1250, shift_jis or gbk.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{path} is not a text file in {used}: line {line} has a bad byte. {_REMEDY}") from None
    if "\0" in text:
        raise UserError(f"{path} is not a text file in {used}. {_REMEDY}")
    if not (encoding or text.isascii() or used.lower().startswith("utf")):
        words = dict.fromkeys(word for word in re.findall(r'[^\s,;|/\\"]+', text) if not word.isascii())
        warn(f"{path} is not valid UTF-8 and was read as {used}. Do these look wrong: {first_few(words)}? {_REMEDY}")
    elif encoding and not text.isascii() and _detect(data) == "utf-8" and text != data.decode("utf-8-sig", "replace"):
        warn(f"{path} looks like UTF-8, but --encoding has it read as {encoding}. Save all your files alike.")
    return text


def _detect(data: bytes) -> str:
    if len(beyond_ascii := re.sub("[\0-\x7f]+", "", data.decode(errors="replace"))) > 4 * beyond_ascii.count("\ufffd"):
        return "utf-8"  # even with a few bad bytes, which are then reported and not read as another encoding
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect_all(data, ignore_threshold=True, encoding_era=era, max_bytes=len(data) + 1)
    # A few accents fit several code pages about as well: `naïve` must not become `naďve`.
    close = [guess["encoding"] for guess in found if guess["confidence"] >= 0.6 * found[0]["confidence"]]
    return "Windows-1252" if "Windows-1252" in close else close[0] or "utf-8"
