"""What a backbone's name means. Nothing here loads weights or imports torch."""

import os
from pathlib import Path

JOIN = "+"


def backbone_parts(name: str) -> list[str]:
    """The backbones that `A+B` joins, in order; for any other name, that name. A `+` in a path that exists is kept."""
    pieces, parts = name.split(JOIN), []
    while pieces:
        count = next((n for n in range(len(pieces), 1, -1) if local_path(JOIN.join(pieces[:n]))), 1)
        parts.append(JOIN.join(pieces[:count]))
        pieces = pieces[count:]
    return parts


def local_path(name: str) -> Path | None:
    """The file or folder that a single backbone's name holds, if there is one."""
    bare = name.removeprefix("hf:").removeprefix("open_clip:")
    candidates = [bare, bare.partition("/")[2]] if name.startswith("open_clip:") else [bare]
    return next((Path(path) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110 (it never raises)
